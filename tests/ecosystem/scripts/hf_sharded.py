"""The Trainer with FSDP or DeepSpeed. Given `fsdp2`, it leaves the set-up to `accelerate launch`."""

import sys

import cpu_sharding
from common import ROWS, say, say_weights
from hf_common import ARGUMENTS, Progress, llama, rows
from transformers import Trainer, TrainingArguments


def zero(stage):
    # The default buckets take gigabytes.
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    settings = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **sizes}
    return {"deepspeed": {"zero_optimization": settings, "train_micro_batch_size_per_gpu": "auto"}}


kind = sys.argv[1]
sharding = {
    "fsdp2": {},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}},
    "zero2": zero(2),
    "zero3": zero(3),
}
arguments = TrainingArguments("out", optim="adamw_torch", **sharding[kind], **ARGUMENTS)
trainer = Trainer(llama(), arguments, train_dataset=rows(2 * ROWS), callbacks=[Progress()])
say("training")
trainer.train()
assert cpu_sharding.assert_sharded(trainer.model_wrapped) == kind
say_weights(trainer.accelerator.get_state_dict(trainer.model_wrapped) or {})

"""Scenarios for Accelerate with FSDP and DeepSpeed. Each leaves a run of its name in the store."""

import os
import sys
from pathlib import Path

import accelerate
import cpu_sharding
import pytest
import torch
import transformers
from accelerate.utils import DummyOptim, DummyScheduler
from sharded_support import RANK, assert_same, no_gathering, warnings

from tensorkeep import Mismatch
from tensorkeep.integrations.accelerate import checkpointer

SIZES = {"hidden_size": 12, "intermediate_size": 13, "num_hidden_layers": 2, "num_attention_heads": 2}
WRAPPING = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]}
IN_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}


def accelerator_for(run):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        os.environ.pop(name, None)
    options = {"gradient_accumulation_steps": 2, "mixed_precision": "bf16" if "bf16" in run else "no"}
    if run.startswith("fsdp"):
        more = {"use_orig_params": "original" in run} if run[4] == "1" else {}
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=int(run[4]), **WRAPPING, **more)
        return accelerate.Accelerator(fsdp_plugin=plugin, **options)
    zero = {"stage": int(run[4]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 50}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config | (IN_CONFIG if "dummy" in run else {}))
    return accelerate.Accelerator(deepspeed_plugin=plugin, **options)


class Loop:
    def __init__(self, run, seed):
        self.run, self.accelerator = run, accelerator_for(run)
        torch.manual_seed(seed)
        config = transformers.LlamaConfig(vocab_size=37, tie_word_embeddings=True, attention_dropout=0.2, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if "dummy" in run:
            optimizer = DummyOptim(model.parameters(), lr=0.01)
            scheduler = DummyScheduler(optimizer, warmup_num_steps=20)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        tokens = torch.randint(37, (48, 5), generator=torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(tokens, batch_size=2, shuffle=True)
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        if self.accelerator.num_processes > 1:
            assert cpu_sharding.assert_sharded(self.model) == run[:5]
        torch.manual_seed(100 * seed + RANK)

    def checkpointer(self):
        return checkpointer(self.accelerator, "store", self.run)

    def steps(self, count):
        """After each of the optimizer's steps, yields how many are left."""
        while True:
            for tokens in self.loader:
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward(self.model(input_ids=tokens, labels=tokens).loss)
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
                if self.accelerator.sync_gradients:
                    yield (count := count - 1)
                    if not count:
                        return

    def weights(self):
        """Gathered by the library."""
        if self.run.startswith("zero"):
            with sys.modules["deepspeed"].zero.GatheredParameters(list(self.model.parameters())):
                return {name: one.clone() for name, one in self.model.module.state_dict().items()}
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        whole = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))
        return {name: one.clone() for name, one in whole.items()}

    def moments(self):
        states = self.optimizer.optimizer.state
        return [states[one]["exp_avg"].full_tensor() for one in self.model.parameters()]


def resumes_exactly(run):
    """The save is within an epoch, and training goes on into the next."""
    with warnings() as logged:
        loop = Loop(run, seed=0)
        with loop.checkpointer() as ckpt:
            for left in loop.steps(8):
                if left == 5:
                    with no_gathering():
                        ckpt.save(3).result()
                    saved = {"weights": loop.weights(), "moments": loop.moments() if "fsdp2" in run else None}
        expected, resumed = loop.weights(), Loop(run, seed=1)
        with resumed.checkpointer() as ckpt:
            assert ckpt.restore().step == 3
            list(resumed.steps(5))
        assert_same(resumed.weights(), expected)
    assert not logged, logged
    if not RANK:
        torch.save(saved, f"{run}.pt")


def on_another_number_of_ranks(run):
    loop, saved = Loop(run, seed=1), torch.load(f"{run}.pt")
    with loop.checkpointer() as ckpt:
        if run.startswith("fsdp2"):
            ckpt.restore()
            assert_same(loop.moments(), saved["moments"])
        else:
            with pytest.raises(Mismatch, match="only on as many ranks as saved it"):
                ckpt.restore()
            ckpt.restore(strict=False)
        assert_same(loop.weights(), saved["weights"])
        list(loop.steps(1))


if __name__ == "__main__":
    scenario, *runs = sys.argv[1:]
    Path("passed").mkdir(exist_ok=True)
    for run in runs:
        globals()[scenario](run)
        Path("passed", f"{scenario}-{run}.{RANK}").touch()

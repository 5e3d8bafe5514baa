"""The ranks' side of `test_sharded_trainer.py`: python sharded_trainer.py KIND full|lora|other."""

import os
import signal
import sys

import cpu_sharding
import peft
import pytest
import torch
import transformers

import tensorkeep
from tensorkeep.integrations.transformers import attach

SCORES = {2: 5.0, 4: 2.0, 6: 4.0, 8: 3.0}


def make_model(lora):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=51, attention_dropout=0.1, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if lora else model


def sharding(kind):
    if kind.startswith("fsdp"):
        config = {"version": int(kind[4]), "sync_module_states": False, "use_orig_params": True}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config if kind == "fsdp1" else {"version": 2}}
    if kind.startswith("zero"):
        zero = {"stage": int(kind[4]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        return {"deepspeed": {"zero_optimization": zero, "gradient_clipping": "auto", **sizes}}
    return {}


def make_trainer(kind, name, lora=False, stops_at=None):
    class Script(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.steps_done.append(state.global_step)
            assert kind == "plain" or cpu_sharding.assert_sharded(trainer.model_wrapped) == kind
            if state.global_step == stops_at and args.process_index == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    settings = {"max_steps": 8, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "save_total_limit": 2}
    settings |= {"load_best_model_at_end": not lora, "metric_for_best_model": "score", "greater_is_better": False}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(f"out-{name}", **settings, **sharding(kind))
    data = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(24)]
    trainer = transformers.Trainer(
        make_model(lora),
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=[Script()],
    )
    trainer.steps_done = []
    attach(trainer, "store", name, on_signal=True)
    return trainer


def logits(trainer):
    trainer.model_wrapped.eval()
    with torch.no_grad():
        return trainer.model_wrapped(input_ids=torch.tensor([[1, 2, 3]])).logits


def stop_and_resume(kind, lora):
    whole = make_trainer(kind, "whole", lora)
    whole.train()
    expected = logits(whole)
    with pytest.raises(tensorkeep.Preempted):
        make_trainer(kind, "broken", lora, stops_at=4).train()
    resumed = make_trainer(kind, "broken", lora)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.steps_done == [5, 6, 7, 8] and torch.equal(logits(resumed), expected)
    if resumed.args.process_index == 0:
        torch.save(expected, "logits.pt")


def go_on_with_other_ranks(kind):
    trainer = make_trainer(kind, "other")
    trainer.train(resume_from_checkpoint="whole@4")
    step = next(iter(trainer.optimizer.state.values()))["step"]
    assert trainer.steps_done == [5, 6, 7, 8] and step == 8


if __name__ == "__main__":
    kind, job = sys.argv[1:]
    go_on_with_other_ranks(kind) if job == "other" else stop_and_resume(kind, lora=job == "lora")

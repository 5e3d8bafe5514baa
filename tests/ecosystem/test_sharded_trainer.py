"""An attached `Trainer` under FSDP and DeepSpeed, on CPU ranks."""

import subprocess
import sys
from pathlib import Path

import cpu_sharding
import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.ecosystem


def run(tmp_path, kind, job, ranks=2):
    start = cpu_sharding.torchrun(ranks) if ranks > 1 else [sys.executable]
    command = [*start, Path(__file__).with_name("sharded_trainer.py"), kind, job]
    done = subprocess.run(command, cwd=tmp_path, env=cpu_sharding.environment(tmp_path), capture_output=True, text=True)
    return done.returncode, "\n".join(line for line in done.stderr.splitlines() if "[rank0]" in line) or done.stderr


def check(tmp_path, *arguments):
    status, errors = run(tmp_path, *arguments)
    assert status == 0, errors


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[1, 2, 3]])).logits


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1", "zero1", "zero2", "zero3"])
def test_it_stops_on_a_signal_resumes_exactly_and_exports(tmp_path, kind):
    from transformers import AutoModelForCausalLM

    import tensorkeep.integrations.transformers

    check(tmp_path, kind, "full")
    store, best = tensorkeep.Store(tmp_path / "store"), torch.load(tmp_path / "logits.pt")
    assert [one.step for one in store.checkpoints("broken")] == [8, 4]
    for folder in store.export("broken@best", tmp_path / "best"), tmp_path / "out-broken/checkpoint-4":
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), best)
    if kind == "fsdp2":
        check(tmp_path, kind, "other", 3)
        check(tmp_path, "plain", "other", 1)
    elif kind in ("fsdp1", "zero3"):
        status, errors = run(tmp_path, *((kind, "other", 3) if kind == "zero3" else ("plain", "other", 1)))
        assert status and "Mismatch" in errors and "on 2 ranks" in errors


@pytest.mark.parametrize("kind", ["fsdp2", "zero3"])
def test_an_adapter_resumes_exactly_and_exports(tmp_path, kind):
    import peft
    from sharded_trainer import make_model

    check(tmp_path, kind, "lora")
    folder = tensorkeep.Store(tmp_path / "store").export("broken", tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(make_model(lora=False), folder)
    torch.testing.assert_close(logits(loaded), torch.load(tmp_path / "logits.pt"))

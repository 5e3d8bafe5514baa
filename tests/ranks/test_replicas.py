"""What can be tried of replicas and sharding libraries in one process."""

import sys
import types

import pytest
import torch
from torch import nn

from tensorkeep import Checkpointer, Unsupported
from tensorkeep.ranks.replicas import digest
from tensorkeep.state.torch_types import TorchArray

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_a_digest_shows_any_change_to_the_values_and_no_other(dtype, device):
    def same(one, other):
        return torch.equal(digest(TorchArray(one)), digest(TorchArray(other)))

    values = torch.randn(301, 77, generator=torch.Generator().manual_seed(0)).relu().to(device, dtype)
    assert same(values, values.T.contiguous().T)
    assert same(values[1:], values[1:].clone())
    assert same(values.conj(), values.conj().resolve_conj())
    last = values.clone()
    last[-1, -1] = not last[-1, -1]
    for changed in (last, values.roll(4, 1), values.flip(0), ~values if dtype is torch.bool else -values):
        assert not same(values, changed)


def test_deepspeed_is_refused_by_name(tmp_path, monkeypatch):
    """DeepSpeed is too large to install for this, and is known only by these names."""
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    engine = type("DeepSpeedEngine", (nn.Module,), {"__module__": "deepspeed.runtime.engine"})()
    for obj in (engine, {"inner": engine}, nn.Sequential(engine)):
        with pytest.raises(Unsupported, match=r"cannot save model.* a DeepSpeedEngine"):
            Checkpointer(tmp_path, "run", state={"model": obj})
    model = nn.Linear(2, 2)
    with Checkpointer(tmp_path, "run", state={"model": model}) as ckpt:
        model.weight.ds_id = 0
        with pytest.raises(Unsupported, match="ZeRO stage 3"):
            ckpt.save()

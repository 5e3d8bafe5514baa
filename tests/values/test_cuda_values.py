"""Tensors on a GPU."""

import pytest
import torch

from tensorkeep import Checkpointer
from tensorkeep.state.arrays import BLOCK_SIZE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
both_ways = pytest.mark.parametrize("background", [True, False], ids=["background", "blocking"])


def tensors():
    x = torch.randn(3001, 3000, device="cuda")
    assert x.nbytes > BLOCK_SIZE
    pair = torch.complex(x[0], x[1])
    small = [x[0, :3] > 0, x[0, 0], x[:0], x[0].bfloat16(), pair.conj(), pair.conj().imag, torch.arange(5)]
    return [*small, x, x.t(), x[::2, ::3]]


def assert_equal(loaded, saved):
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_load_onto_the_device(reload, device):
    saved = tensors()
    loaded = reload(saved, device=device)
    assert {tensor.device.type for tensor in loaded} == {device}
    assert_equal(loaded, saved)


def test_pinned_staging_is_reused_and_grows(store, caplog):
    state, expected = [], {}
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        for step in (1, 2, 3):
            state[:] = tensors() if step > 1 else [torch.ones(3, device="cuda")]
            expected[step] = [tensor.cpu().clone() for tensor in state]
            ckpt.save(step)
            state[-1].zero_()
    assert "cannot pin" not in caplog.text
    for step, saved in expected.items():
        assert_equal(store.load(f"run@{step}")["state"], saved)


@both_ways
def test_a_save_waits_for_other_streams(store, background):
    tensor = torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    with Checkpointer(store, "run", state={"x": tensor}, background=background) as ckpt:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            tensor.fill_(1)
        ckpt.save(1)
    assert store.load("run")["x"].all()


@both_ways
def test_restore_is_in_place_and_continues_the_random_stream(store, background):
    model = torch.nn.Conv2d(3, 8, 3).to("cuda", memory_format=torch.channels_last)
    weight, address = model.weight.detach().clone(), model.weight.data_ptr()
    with Checkpointer(store, "run", state={"model": model}, background=background) as ckpt:
        ckpt.save(1).result()
        drawn = torch.rand(5, device="cuda")
        model.reset_parameters()
        ckpt.restore()
    assert model.weight.data_ptr() == address
    assert_equal([model.weight.detach(), torch.rand(5, device="cuda")], [weight, drawn])

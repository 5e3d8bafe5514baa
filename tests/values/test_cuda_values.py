"""Tensors on a GPU."""

import pytest
import torch

from tensorkeep import Checkpointer
from tensorkeep.state.arrays import BLOCK_SIZE, ELEMENT_SIZES

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_gpu_path")]
both_ways = pytest.mark.parametrize("background", [True, False], ids=["background", "blocking"])


def tensors():
    x = torch.randn(3001, 3000, device="cuda")
    assert x.nbytes > BLOCK_SIZE
    pair = torch.complex(x[0], x[1])
    small = [x[0, :3] > 0, x[0, 0], x[:0], x[0].bfloat16(), pair.conj(), pair.conj().imag, torch.arange(5)]
    return [*small, x, x.t(), x[::2, ::3]]


def on_host(tensors):
    """`cpu` alone can lose a lazy sign."""
    return [tensor.resolve_conj().resolve_neg().cpu().clone() for tensor in tensors]


def assert_equal(loaded, saved):
    torch.testing.assert_close(on_host(loaded), on_host(saved), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_load_onto_the_device(reload, device):
    saved = tensors()
    loaded = reload(saved, device=device)
    assert {tensor.device.type for tensor in loaded} == {device}
    assert_equal(loaded, saved)


@both_ways
def test_every_dtype_keeps_its_bits(store, background):
    kinds = [kind for name, kind in vars(torch).items() if name in ELEMENT_SIZES and isinstance(kind, torch.dtype)]
    noise = torch.randint(256, (len(kinds), 4080), dtype=torch.uint8, device="cuda")
    state = [row.clone().view(kind) for row, kind in zip(noise, kinds, strict=True)]
    with Checkpointer(store, "run", state={"state": state}, background=background) as ckpt:
        ckpt.save(1)
        for tensor in state:
            tensor.view(torch.uint8).zero_()
        ckpt.restore()
    for found in (state, store.load("run", device="cuda")["state"]):
        assert [tensor.dtype for tensor in found] == kinds
        assert_equal(torch.stack([tensor.view(torch.uint8) for tensor in found]), noise)


@both_ways
def test_views_of_every_kind_are_restored(store, background):
    state = [tensor.clone(memory_format=torch.preserve_format) for tensor in tensors()] + tensors()[4:6]
    expected = on_host(state)
    with Checkpointer(store, "run", state={"state": state}, background=background) as ckpt:
        ckpt.save(1)
        for tensor in state:
            tensor.zero_()
        ckpt.restore()
    assert_equal(state, expected)
    assert_equal(store.load("run")["state"], expected)


def test_ties_and_sparse_tensors_load_onto_the_device(reload):
    dense = torch.eye(4, device="cuda")
    one, same, coo, csr = reload([dense, dense, dense.to_sparse(), dense.to_sparse_csr()], device="cuda")
    assert one is same and coo.is_cuda and csr.is_cuda
    assert_equal([one, coo.to_dense(), csr.to_dense()], [dense] * 3)


@both_ways
def test_saving_and_restoring_take_no_memory_on_the_gpu(store, background):
    state = {"x": torch.randn(50_000_000, device="cuda")}
    torch.cuda.reset_peak_memory_stats()
    with Checkpointer(store, "run", state=state, background=background) as ckpt:
        ckpt.save(1)
        ckpt.restore()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_pinned_staging_is_reused_and_grows(store, caplog):
    state, expected = [], {}
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        for step in (1, 2, 3):
            state[:] = tensors() if step > 1 else [torch.ones(3, device="cuda")]
            expected[step] = on_host(state)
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

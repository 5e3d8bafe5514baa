"""The installed libraries must load what is exported."""

import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from format_samples import (
    SAFETENSORS_DTYPES,
    TORCH_DTYPES,
    arrays,
    assert_same,
    layouts,
    other_values,
    random_bits,
    safe_values,
    views,
)

import tensorkeep


@pytest.fixture
def export(store, tmp_path):
    return lambda value, suffix: store.export(store.save(value, "run"), tmp_path / f"out{suffix}")


def every_dtype():
    return [random_bits(dtype) for dtype in (*TORCH_DTYPES, torch.int4, torch.uint1)]


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("sample", [views, layouts, safe_values, every_dtype])
def test_torch_loads_it_unchanged(export, caplog, sample, mmap):
    path = export(sample(), ".pt")
    assert_same(torch.load(path, mmap=mmap), sample())
    assert not caplog.messages
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_what_torch_would_refuse_is_converted_with_a_warning(export, caplog):
    extra = {"array": np.arange(3), "huge": 1 << 3000, "fp8": np.ones(2, ml_dtypes.float8_e3m4)}
    loaded = torch.load(export(other_values() | extra, ".pt"))
    assert_same(loaded["containers"], [{3}, [1, 2], {"a": 1}])
    assert_same(loaded["scalars"][:5], [float(np.float32(0.1)), 2.0, -3, 2**64 - 1, True])
    assert_same([loaded["array"], loaded["paths"][0], loaded["huge"]], [torch.arange(3), "/data/run 1", hex(1 << 3000)])
    assert all(path in caplog.text for path in ("array", "huge", "fp8", "paths/0", "containers/1", "moments/1"))


def test_converting_a_file_keeps_the_values_of_numpy_scalars(store, tmp_path):
    scalars = [np.float16(-0.1), np.float16(1e-7), np.float16("inf"), np.float32(0.1), np.int16(-2), np.uint8(200)]
    torch.save({"scalars": scalars}, tmp_path / "in.pt")
    converted = store.export(tmp_path / "in.pt", tmp_path / "out.pt", key="scalars")
    assert_same(torch.load(converted), [scalar.item() for scalar in scalars])


def test_a_checkpointers_state_is_written_as_its_contents(store, tmp_path):
    model = tied_model()
    optimizer = torch.optim.Adam(model.parameters())
    with tensorkeep.Checkpointer(tmp_path / "store", "run", state={"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
    loaded = torch.load(store.export("run", tmp_path / "out.pt"))
    assert_same(loaded["model"], model.state_dict())
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["1.weight"].data_ptr()
    optimizer.load_state_dict(loaded["optimizer"])


def test_tied_weights_pass_a_strict_load_from_safetensors(export):
    model, fresh = tied_model(), tied_model()
    path = export(model.state_dict(), ".safetensors")
    fresh.load_state_dict(safetensors.torch.load_file(path))
    assert_same(fresh.state_dict(), model.state_dict())
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_safetensors_joins_paths_and_warns_of_plain_values(export, caplog):
    tensors = [random_bits(dtype) for dtype in SAFETENSORS_DTYPES]
    loaded = safetensors.torch.load_file(export({"all": tensors, "epoch": 3}, ".safetensors"))
    assert_same([loaded[f"all.{index}"] for index in range(len(loaded))], tensors)
    assert "epoch" in caplog.text


def test_numpy_loads_npz(export):
    with np.load(export(arrays(), ".npz")) as loaded:
        assert_same(dict(loaded), arrays())


def test_bfloat16_is_widened_for_numpy(export, caplog):
    tensor = torch.randn(5, 3).bfloat16()
    assert_same(np.load(export(tensor, ".npy")), tensor.float().numpy())
    assert "float32" in caplog.text


@pytest.mark.parametrize(
    ("value", "suffix", "cause"),
    [
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, ".safetensors", "both be named"),
        ({"__metadata__": torch.ones(1)}, ".safetensors", "reserves"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, ".safetensors", "complex128"),
        ({"a": layouts()["coo"]}, ".safetensors", "sparse"),
        ({"a": layouts()["qint8"]}, ".npz", "quantized"),
        ({"a": random_bits(torch.float8_e5m2)}, ".npz", "NumPy lacks"),
        ([torch.ones(1), torch.ones(1)], ".npy", "one array"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(export, value, suffix, cause):
    with pytest.raises(tensorkeep.Unsupported, match=cause):
        export(value, suffix)


@pytest.mark.skipif(not os.environ.get("TENSORKEEP_LARGE_TESTS"), reason="writes 4 GiB: set TENSORKEEP_LARGE_TESTS=1")
def test_a_file_over_4_gib(store, tmp_path):
    row = torch.arange(1 << 20, dtype=torch.int32)
    torch.save({"large": row.expand(1025, -1), "after": row[:3].clone()}, tmp_path / "in.pt")
    try:
        with np.load(store.export(tmp_path / "in.pt", tmp_path / "out.npz")) as loaded:
            assert loaded["after"].tolist() == [0, 1, 2]
        path = store.export(tmp_path / "out.npz", tmp_path / "out.pt")
        loaded = torch.load(path, mmap=True)
        assert torch.equal(loaded["large"][-1], row)
        assert loaded["after"].tolist() == store.load(path, keys=["after"])["after"].tolist() == [0, 1, 2]
    finally:
        for large in tmp_path.glob("out.*"):
            large.unlink()

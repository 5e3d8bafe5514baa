"""Writing state for other libraries, and comparing it."""

import argparse
import enum
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorkeep

LOADERS = {".safetensors": load_file, ".pt": torch.load, ".pth": torch.load, ".npz": np.load}


@pytest.mark.parametrize("suffix", LOADERS)
def test_the_real_libraries_load_what_the_command_line_exports(store, cli, suffix):
    tied = torch.randn(700, 500)
    model = {"embed.weight": tied, "head.weight": tied, "count": torch.tensor(3)}
    store.save({"model": model, "other": torch.ones(2)}, "run")
    assert cli("export", "run", f"out{suffix}", "--key", "model")["size"] == os.path.getsize(f"out{suffix}")
    loaded = LOADERS[suffix](f"out{suffix}")
    assert sorted(loaded) == sorted(model)
    assert all(np.array_equal(loaded[name], tensor) for name, tensor in model.items())


@pytest.mark.parametrize(("name", "suffix"), [("a.pt", ".safetensors"), ("a.safetensors", ".pt"), ("a.pt", ".npz")])
def test_files_are_converted_where_the_suffix_names_another_format(store, write_weights, name, suffix):
    path = write_weights(name, 2)
    for source in (path, store.import_path(path, "run")[0]):
        assert LOADERS[suffix](store.export(source, f"out{suffix}"))["w"][0] == 2


def test_another_suffix_of_the_same_format_converts_nothing(store):
    torch.save({"w": torch.ones(2)}, "legacy.ckpt", _use_new_zipfile_serialization=False)
    store.import_path("legacy.ckpt", "run")
    for dest in ("out.pth", "out.backup", "folder/"):
        assert store.export("run", dest).read_bytes() == Path("legacy.ckpt").read_bytes()
    assert os.listdir("folder") == ["legacy.ckpt"]


def test_a_key_is_a_path_whose_steps_may_hold_slashes(store):
    store.save({"a": {"x": 1}, "a/b": [{"w": torch.ones(2)}]}, "run")
    assert list(load_file(store.export("run", "out.safetensors", key="a/b/0"))) == ["w"]
    with pytest.raises(tensorkeep.NotFound, match="a/c"):
        store.export("run", "out.safetensors", key="a/c")


def test_only_a_file_or_an_empty_directory_is_replaced(store, write_weights, contents):
    store.import_path(write_weights("model/model.safetensors", 1).parent, "run")
    Path("empty").mkdir()
    assert contents(store.export("run", "empty")) == contents(Path("model"))
    precious = write_weights("full/precious.pt", 2)
    os.mkfifo("pipe.safetensors")
    for dest in ("full", "pipe.safetensors"):
        with pytest.raises(tensorkeep.Conflict, match="exists"):
            store.export("run", dest)
    assert list(Path("full").iterdir()) == [Path("full", precious.name)]


@pytest.mark.parametrize("dest", ["out.safetensors", "out.pt"])
def test_a_failed_export_leaves_what_was_there(store, write_weights, dest):
    store.import_path(write_weights("a.pt", 1), "run")
    Path(dest).write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(tensorkeep.StorageError):
            store.export("run", dest)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (Path(dest).read_text(), sorted(os.listdir())) == ("earlier", ["a.pt", dest, "store"])


def test_distances_agree_with_torch_in_every_dtype(store, cli):
    floats = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "complex64")
    numbers = [torch.randn(2, 3000) * torch.logspace(-7, 1, 3000) for _ in range(2)]
    a, b = ({name: one.to(getattr(torch, name)) for name in (*floats, "int8", "int64")} for one in numbers)
    a["cast"], b["cast"] = numbers[0], numbers[0].bfloat16()
    a["long"] = torch.ones(2**21 + 5, dtype=torch.uint8)
    b["long"] = torch.cat([a["long"][:-1], torch.tensor([9], dtype=torch.uint8)])
    store.save(a, "a")
    store.save(b, "b")
    rows = cli("diff", "a", "b")["tensors"]
    assert [row["path"] for row in rows] == list(a)
    for row in rows:
        old, new = (state[row["path"]].to(torch.complex128) for state in (a, b))
        expected = {"differing": (old != new).sum().item(), "non_finite": 0, "max_abs": (new - old).abs().max().item()}
        expected["relative"] = ((new - old).norm() / old.norm()).item()
        assert row["distance"] == pytest.approx(expected, rel=1e-9), row["path"]


def test_a_diff_compares_checkpoints_and_files_of_any_format(store, cli, write_weights):
    store.save(store.load(write_weights("a.pt", 1)), "state")
    store.import_path(write_weights("a.safetensors", 1), "files")
    for pair in [("state", "files"), ("files", "a.pt"), ("files", "files")]:
        assert [row["verdict"] for row in cli("diff", *pair)["tensors"]] == ["identical"]


def test_a_diff_misses_no_difference_that_a_spelling_could_hide(store, cli):
    for run, number in [("a", 1), ("b", 2)]:
        sparse = torch.sparse_coo_tensor([[number]], [1.0], (4,), check_invariants=True)
        values = {"set": {number}, "same": float("nan"), 1: 0, "1": number, "big": torch.tensor(2**60 + number)}
        store.save(values | {"sparse": sparse}, run)
    diff = cli("diff", "a", "b")
    assert [row["path"] for row in diff["values"]] == ["set", "1#2"]
    changed = [(row["path"], row["distance"]["differing"]) for row in diff["tensors"] if row["verdict"] == "changed"]
    assert changed == [("big", 1), ("sparse#2", 1)]


class Stage(enum.Enum):
    WARM = 1


def test_objects_that_become_plain_values_are_named(store, caplog):
    settings = {"args": argparse.Namespace(lr=0.1), "stage": Stage.WARM, "loss": torch.nn.MSELoss}
    with tensorkeep.Checkpointer(store, "run", state={"settings": settings, "model": torch.nn.Linear(1, 1)}) as ckpt:
        ckpt.save(1)
    store.export("run", "model.pt", key="model")
    assert not caplog.text
    assert torch.load(store.export("run", "all.pt"))["settings"] == {"args": {"lr": 0.1}, "stage": 1, "loss": None}
    assert all(f"settings/{name}" in caplog.text for name in settings)


def test_a_conversion_names_what_only_the_file_held(store, caplog):
    weight = torch.ones(2)
    save_file({"w": weight}, "plain.safetensors", {"format": "pt"})
    save_file({"w": weight}, "lora.safetensors", {"format": "pt", "alpha": "16"})
    torch.save({"w": torch.nn.Buffer(weight)}, "plain.pt")
    for name in ("plain.safetensors", "plain.pt"):
        store.export(name, "out.npz")
    store.export("lora.safetensors", "copy.safetensors")
    assert not caplog.text
    store.export("lora.safetensors", "out.pt")
    assert "leaves out the safetensors metadata" in caplog.text
    for tensor in (torch.ones(2), torch.nn.Parameter(weight)):
        caplog.clear()
        tensor.scale = 0.5
        torch.save({"w": tensor}, "scaled.pt")
        store.export("scaled.pt", "out.npz")
        assert "leaves out the Python attributes" in caplog.text

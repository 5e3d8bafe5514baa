"""safetensors and NumPy."""

import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from numpy import save as early_save
from safetensors import safe_open

import tensorkeep

WEIGHTS = {"layer.weight": np.ones(2, "float32")}


@pytest.mark.parametrize(("flavour", "arrays"), [("torch", "torch"), ("numpy", "numpy"), ("flax", "jax.numpy")])
@pytest.mark.parametrize("path", ["a.safetensors", Path("a.safetensors")])
def test_safetensors(run, files_of, flavour, arrays, path):
    library = importlib.import_module(f"safetensors.{flavour}")
    library.save_file({"layer.weight": importlib.import_module(arrays).ones(2)}, path)
    loaded = library.load_file(filename=path)
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("safetensors", files_of(path))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


def test_safetensors_of_a_module(run):
    safetensors.torch.save_model(torch.nn.Linear(2, 2), "a.safetensors")
    safetensors.torch.load_model(net := torch.nn.Linear(2, 2), "a.safetensors")
    assert run.outputs == run.inputs == [tensorkeep.origin(net)]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_safe_open(run, by_keyword):
    safetensors.numpy.save_file(WEIGHTS, "a.safetensors")
    file = safe_open(filename="a.safetensors", framework="np") if by_keyword else safe_open("a.safetensors", "np")
    with file:
        assert file.get_tensor("layer.weight").tolist() == [1, 1]
    assert type(file) is safe_open is safetensors.safe_open
    assert [one.name for one in run.inputs] == ["a.safetensors"]
    assert run.inputs == run.outputs


def test_safe_open_is_as_before_during_and_after_tracking(track):
    safetensors.numpy.save_file(WEIGHTS, "a.safetensors")
    signature, attributes = inspect.signature(safe_open), dict(vars(safe_open))
    with track():
        assert inspect.signature(safe_open) == signature
        with pytest.raises(FileNotFoundError):
            safe_open("absent.safetensors", "np")
    assert dict(vars(safe_open)) == attributes
    assert safe_open("a.safetensors", "np").keys() == ["layer.weight"]


def test_safetensors_data_is_not_recorded(run):
    safetensors.numpy.save_file({"embeddings": np.ones(2)}, "a.safetensors")
    safetensors.numpy.load_file("a.safetensors")
    safe_open("a.safetensors", "np")
    assert run.outputs == run.inputs == []


def test_inputs_redirect_load_file_and_refuse_safe_open(track):
    track("first")
    safetensors.numpy.save_file({"layer.weight": np.zeros(2)}, "old.safetensors")
    safetensors.numpy.save_file(WEIGHTS, "new.safetensors")
    track("second", inputs={"old.safetensors": "first/new.safetensors"})
    assert safetensors.numpy.load_file("old.safetensors")["layer.weight"].tolist() == [1, 1]
    with pytest.raises(tensorkeep.Unsupported, match="safe_open"):
        safe_open("old.safetensors", "np")


def test_numpy_is_not_recorded_by_default(run):
    np.savez("model", **WEIGHTS)
    np.load("model.npz").close()
    assert run.outputs == run.inputs == []


@pytest.mark.parametrize("request_", [{"frameworks": ["numpy"]}, {"include": ["*.np[yz]"]}])
@pytest.mark.parametrize(
    ("save", "given", "name"),
    [
        (early_save, "a", "a.npy"),
        (early_save, Path("a.npy"), "a.npy"),
        (np.savez, Path("a.npy"), "a.npy.npz"),
        (np.savez_compressed, "a.npz", "a.npz"),
    ],
)
def test_numpy_on_request(track, files_of, request_, save, given, name):
    run = track(**request_)
    save(given, np.ones(3))
    loaded = np.load(name)
    [saved] = run.outputs
    assert (saved.name, saved.framework, files_of(saved)) == (name, "numpy", files_of(name))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


def test_numpy_adds_no_suffix_to_an_open_file(track):
    run = track(frameworks=["numpy"])
    with open("a", "wb") as file:
        np.save(file=file, arr=np.ones(3))
    assert [one.name for one in run.outputs] == ["a"]

"""Files that the installed NumPy and safetensors write."""

import numpy as np
import pytest
import safetensors.torch
import torch
from format_samples import SAFETENSORS_DTYPES, arrays, assert_same, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format")


@pytest.mark.parametrize("name", arrays())
def test_npy(store, tmp_path, name):
    np.save(tmp_path / "a.npy", arrays()[name])
    loaded = store.load(tmp_path / "a.npy")
    assert_same(loaded, arrays()[name])
    assert np.isfortran(loaded) == np.isfortran(arrays()[name])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("code", ["i2", "f4", "c16"])
def test_big_endian_numbers_come_back_native(store, tmp_path, version, code):
    array = np.arange(6).reshape(2, 3).T.astype(code)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array.astype(">" + code), version)
    assert_same(store.load(tmp_path / "a.npy"), array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(store, tmp_path, save):
    saved = arrays() | {"zeros": np.zeros(5_000_000, "f4"), "noise": np.random.default_rng(0).random((300, 400)).T}
    save(tmp_path / "a.npz", **saved)
    assert_same(store.load(tmp_path / "a.npz"), saved)


def test_an_array_of_objects_is_not_unpickled(store, tmp_path):
    np.savez(tmp_path / "a.npz", objects=np.array([{}, None]), numbers=np.arange(3))
    loaded = store.load(tmp_path / "a.npz")
    assert (loaded["objects"].name, loaded["objects"].args) == ("numpy.ndarray", ("|O", (2,)))
    assert_same(loaded["numbers"], np.arange(3))


def test_safetensors(store, tmp_path):
    saved = {str(dtype): random_bits(dtype) for dtype in SAFETENSORS_DTYPES}
    saved |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 2)}
    safetensors.torch.save_file(saved, tmp_path / "a.safetensors", {"note": "any"})
    loaded = store.load(tmp_path / "a.safetensors")
    assert_same(sorted(loaded.items()), sorted(saved.items()))

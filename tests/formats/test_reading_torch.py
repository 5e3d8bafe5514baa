"""Files that the installed torch writes."""

import argparse
import collections
import enum
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from format_samples import TORCH_DTYPES, arrays, assert_same, layouts, other_values, random_bits, safe_values, views

import tensorkeep

Pair = collections.namedtuple("Pair", "first second")
Stage = enum.Enum("Stage", "FIT TEST")


class Settings(dict):
    pass


class Marked(torch.Tensor):
    pass


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def reload(store, tmp_path):
    def reload(value, **options):
        torch.save(value, tmp_path / "file.pt", **options)
        return store.load(tmp_path / "file.pt")

    return reload


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("sample", [views, layouts, safe_values, other_values, arrays])
def test_values_keep_their_types_and_bits(reload, sample, protocol, is_zip):
    assert_same(reload(sample(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip), sample())


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_dtype(reload, dtype):
    assert_same(reload(random_bits(dtype)[1:]), random_bits(dtype)[1:])


def test_an_array_of_a_dtype_from_ml_dtypes(reload):
    array = np.arange(4).astype(ml_dtypes.bfloat16)
    assert_same(reload(array), array)


def test_identical_views_are_tied_and_keep_their_memory_format(reload):
    weight = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    first, second = reload([weight, weight.detach()])
    assert first is second
    assert first.stride() == weight.stride()


def test_a_large_transposed_tensor(reload):
    tensor = torch.arange(5_000_000, dtype=torch.int32).reshape(2000, 2500)[1:, 3:].t()
    assert torch.equal(reload(tensor), tensor)


def test_a_file_without_crcs(reload, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert_same(reload(views()), views())
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(tmp_path / "file.pt") as archive:
        assert {entry.CRC for entry in archive.infolist()} == {0}


def test_a_big_endian_file_that_was_zipped_again(store, tmp_path):
    values = np.array([1 + 2j, -3.5j], "c8")
    torch.save(torch.from_numpy(values), tmp_path / "a.pt")
    changed = {"a/byteorder": b"big", "a/data/0": values.byteswap().tobytes()}
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, changed.get(name) or old.read(name))
    assert_same(store.load(tmp_path / "b.pt"), torch.load(tmp_path / "b.pt"))
    assert store.load(tmp_path / "b.pt").tolist() == values.tolist()


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_tensors_in_unknown_objects_stay_reachable(reload, protocol):
    weight = torch.arange(3.0)
    saved = [argparse.Namespace(w=weight), Settings(w=weight), Pair(1, weight), weight.as_subclass(Marked)]
    namespace, settings, pair, marked = reload(saved, pickle_protocol=protocol)
    assert (namespace.name, settings.name) == ("argparse.Namespace", f"{__name__}.Settings")
    assert_same([namespace.contents["w"], marked.contents], [weight, weight])
    assert "tensor([0., 1., 2.])" in repr(settings.contents)
    assert "tensor([0., 1., 2.])" in repr(pair.contents)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_module(reload, is_zip):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3))
    loaded = reload(module, _use_new_zipfile_serialization=is_zip)
    assert loaded.name == "torch.nn.modules.container.Sequential"
    assert_same(loaded.contents["_modules"]["0"].contents["_parameters"]["weight"], module[0].weight)


def test_unknown_keys_stay_apart(reload):
    assert list(reload({Stage.FIT: 1, Stage.TEST: 2}).values()) == [1, 2]


def test_stored_code_is_never_run(reload, tmp_path):
    loaded = reload(MakesDirectory(str(tmp_path / "made")))
    assert loaded.name.endswith(".mkdir")
    assert not (tmp_path / "made").exists()


def test_a_web_of_objects_that_hold_each_other(reload):
    web = [argparse.Namespace() for _ in range(30)]
    for member in web:
        member.others = list(web)
    loaded = reload({"web": web, "weight": torch.ones(2)})
    assert loaded["web"][0].contents["others"][0].name == "cycle"
    assert_same(loaded["weight"], torch.ones(2))


def test_a_plain_pickle_is_named(store, tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"weight": list(range(20))}))
    with pytest.raises(tensorkeep.Unsupported, match="plain pickle"):
        store.load(tmp_path / "model.pt")

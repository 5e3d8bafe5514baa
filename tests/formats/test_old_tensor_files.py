"""Public files that other people's torch and NumPy wrote, in the directory that `$TENSORKEEP_OLD_FILES` names."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from format_samples import assert_same

import tensorkeep

DIRECTORY = os.environ.get("TENSORKEEP_OLD_FILES")
pytestmark = pytest.mark.skipif(not DIRECTORY, reason="TENSORKEEP_OLD_FILES names no directory of old files")


def each(pattern):
    paths = sorted(Path(DIRECTORY).glob(pattern)) if DIRECTORY else [Path(pattern)]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@each("gopickle/*.pt")
def test_every_protocol_and_dtype(store, path):
    dtype = getattr(torch, path.name.split("_")[1])
    special = {torch.uint8: [1, 10, 100, 255], torch.bool: [True, False, True, False]}
    values = special.get(dtype, [1.2, -3.4, 5.6, -7.8] if dtype.is_floating_point else [1, -2, 3, -4])
    assert_same(store.load(path), torch.tensor(values, dtype=dtype))


@each("burn/*.pt")
def test_views_and_nesting(store, path):
    # torch itself reads the legacy format only by unpickling.
    assert_same(store.load(path), torch.load(path, weights_only="legacy" not in path.name))


@each("burn/*.safetensors")
def test_safetensors(store, path):
    assert_same(sorted(store.load(path).items()), sorted(safetensors.torch.load_file(path).items()))


@each("joblib/*.npy")
def test_side_files_of_joblib(store, path):
    loaded = store.load(path)
    if b"'|O" in path.read_bytes()[:80]:
        assert isinstance(loaded, tensorkeep.Placeholder)
    else:
        assert_same(loaded, np.load(path))

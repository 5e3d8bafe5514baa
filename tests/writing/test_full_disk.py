"""A real small file system, which something else keeps filling."""

import contextlib
import itertools
import os
import shutil
import subprocess

import numpy as np
import pytest

import tensorkeep

COUNT = 14


def weights(step):
    return np.random.default_rng(step).integers(0, 256, 100_000, dtype=np.uint8)


@pytest.fixture
def disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=200", "small", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture(params=["bytes", "inodes"])
def fill(request, disk):
    names = itertools.count()

    def fill():
        with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096)) if request.param == "bytes" else (disk / str(next(names))).touch()

    return fill


@pytest.fixture
def store(disk):
    store = tensorkeep.Store(disk / "store")
    for step in range(COUNT):
        store.save(weights(step), "run", step=step)
    return store


@pytest.mark.parametrize("cleans_up_between", [False, True])
@pytest.mark.parametrize("has_reserve", [True, False])
def test_removal_and_clean_up_work_again_and_again(disk, store, fill, has_reserve, cleans_up_between):
    for path in [] if has_reserve else disk.glob("store/summaries/*reserve"):
        path.unlink()
    for step in range(COUNT - 1):
        fill()
        store.remove(f"run@{step}")
        if cleans_up_between:
            fill()
            assert store.gc() >= 100_000
    fill()
    store.gc()
    assert len(os.listdir(disk / "store/packs")) == 1 and (disk / "store/.gitignore").exists()
    assert store.verify().ok and np.array_equal(store.load("run"), weights(COUNT - 1))


def test_a_requeued_job_leaves_room_to_unpin_and_remove(disk, store, fill):
    store.pin("run@0")
    for _ in range(10):
        fill()
        with (
            pytest.raises(tensorkeep.StorageError),
            tensorkeep.Checkpointer(store, "job", state={"w": weights(99)}, every=1, rng=False) as ckpt,
        ):
            ckpt.restore()
            ckpt.tick(1)
    for call in (lambda: store.pin("run@0", False), lambda: store.remove("run@0"), store.gc):
        fill()
        call()
    assert len(os.listdir(disk / "store/packs")) == COUNT - 1

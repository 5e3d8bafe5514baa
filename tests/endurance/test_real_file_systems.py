"""A file system that is really full, or really read-only: a small tmpfs in a mount namespace of the test's own."""

import subprocess
import sys
import textwrap

import pytest

UNSHARE = ["unshare", "--map-root-user", "--mount"]

PRELUDE = """
import errno, os, subprocess
import numpy as np, pytest, tensorkeep

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "small"], check=True)
store = tensorkeep.Store("small/store")

def weights(step):
    return np.frombuffer(np.random.default_rng(step).bytes(2_000_000), np.uint8).copy()

def fill_up():
    with pytest.raises(OSError), open("small/filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
"""


@pytest.fixture
def on_a_small_disk(tmp_path):
    if sys.platform != "linux" or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    (tmp_path / "small").mkdir()

    def run(code):
        command = [*UNSHARE, sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


def test_a_full_disk_fails_the_save_and_can_be_freed_from_inside(on_a_small_disk):
    on_a_small_disk("""
        live = weights(0)
        ckpt = tensorkeep.Checkpointer(store, "run", state={"w": live}, keep="all")
        for step in (1, 2):
            live[:] = weights(step)
            ckpt.save(step).result()
        fill_up()
        live[:] = weights(3)
        with pytest.raises(tensorkeep.StorageError) as failure:
            ckpt.save(3).result()
        assert failure.value.errno == errno.ENOSPC
        assert store.verify().ok and np.array_equal(store.load("run")["w"], weights(2))
        fill_up()
        store.remove("run@1")
        assert store.gc() >= 2_000_000
        os.truncate("small/filler", os.path.getsize("small/filler") - 100_000)
        ckpt.save(3).result()
        assert np.array_equal(tensorkeep.Store("small/store").load("run")["w"], weights(3))
    """)


def test_a_read_only_store_loads(on_a_small_disk):
    on_a_small_disk("""
        live = weights(1)
        with tensorkeep.Checkpointer(store, "run", state={"w": live}) as ckpt:
            ckpt.save(1)
        subprocess.run(["mount", "-o", "remount,ro", "small"], check=True)
        store, live[:] = tensorkeep.Store("small/store"), 0
        assert store.verify().ok and np.array_equal(store.load("run")["w"], weights(1))
        ckpt = tensorkeep.Checkpointer(store, "run", state={"w": live})
        assert ckpt.restore().step == 1 and np.array_equal(live, weights(1))
        with pytest.raises(tensorkeep.StorageError) as failure:
            ckpt.save(2).result()
        assert failure.value.errno == errno.EROFS
    """)

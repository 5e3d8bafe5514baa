"""What the scripts of these tests import. They run with `faults.c` preloaded, beside the directory `store`."""

import contextlib
import ctypes
import functools
import os
import threading
import time
import types
from pathlib import Path

import numpy as np

import tensorkeep

store = tensorkeep.Store("store")
state = {}


@contextlib.contextmanager
def raises(kind):
    """As pytest's, which would double the time that a script takes to start."""
    caught = types.SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.value = error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def _variable(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)


def inject(**values):
    for name, value in values.items():
        _variable(name).value = value


def lose_atomic_create(link_error):
    """From now on there are no links, and no renames that refuse to replace."""
    inject(link_error=link_error)
    assert ctypes.CDLL(None).refuse_rename_flags() == 0


def bytes_passed():
    return _variable("passed").value


def wait_for_stall():
    while not _variable("stalled").value:
        time.sleep(0.001)


def on_stall(action, room=100_000):
    """Stalls the storage after `room` bytes, runs `action` in another thread, and lets the storage go on."""

    def watch():
        wait_for_stall()
        action()
        inject(stall=0)

    inject(room=room, stalled=0, stall=1)
    threading.Thread(target=watch, daemon=True).start()


def weights(step, size=3_000_000):
    return np.frombuffer(np.random.default_rng(step).bytes(size), np.uint8).copy()


@functools.cache
def checkpointer():
    options = {"background": os.environ["WAY"] == "background", "keep": tensorkeep.Keep(last=1)}
    ckpt = tensorkeep.Checkpointer(store, "run", state={"state": state}, **options)
    ckpt.restore()
    return ckpt


def begin_save(step, size=3_000_000):
    """Saves in the way under test. Returns what waits until that is durable."""
    if os.environ["WAY"] == "store":
        saved = store.save({"state": {"w": weights(step, size)}}, "run", step=step)
        return lambda: saved
    ckpt = checkpointer()
    state["w"] = weights(step, size)
    return ckpt.save(step).result


def save(step, size=3_000_000):
    return begin_save(step, size)()


def latest_step():
    """Also checks its values, and the whole store."""
    fresh = tensorkeep.Store("store")
    step, loaded = fresh.get("run").step, fresh.load("run")["state"]["w"]
    assert np.array_equal(loaded, weights(step, loaded.size))
    assert fresh.verify().ok
    return step


def litter():
    return list(Path("store").rglob("*.tmp"))

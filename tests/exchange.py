"""Writes a store on one kind of processor, and reads it on another: `exchange.py write|read FOLDER`.

Beside the store lie the bytes of every array as NumPy gave them, so the reader relies on no arithmetic of its own.
"""

import pickle
import platform
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorkeep

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64]
STEPS = range(1, 5)


def states():
    """Weights that move a little at each step. Their odd lengths end in the codec's scalar code."""
    random = np.random.default_rng(0)
    weights = random.standard_normal(300_007) * 0.02
    for _ in STEPS:
        weights = weights + 1e-5 * random.standard_normal(weights.shape)
        state = {np.dtype(kind).name: weights.astype(kind) for kind in FLOATS}
        state |= {kind: random.integers(-50, 50, 70_001).astype(kind) for kind in ("i1", "u1", "i2", "i4", "i8", ">i4")}
        state |= {"squares": np.square(weights, dtype="f4"), "mask": weights > 0.03, "noise": random.random(33)}
        yield state | {"special": np.array([np.inf, -np.inf, -0.0, 1e-42] * 100, "f4"), "text": np.array(["é", "猫"])}


def spelled(state):
    return {name: (str(one.dtype), one.shape, one.tobytes()) for name, one in state.items()}


def write(folder):
    store, held, saved = tensorkeep.Store(folder / "store"), {}, []
    losses = np.random.default_rng(1).standard_normal(5000).tolist()
    with tensorkeep.Checkpointer(store, "run", state={"held": held}, keep="all") as ckpt:
        for step, loss in enumerate(losses):
            ckpt.log({"loss": loss}, step)
        for step, state in zip(STEPS, states(), strict=True):
            held |= state
            saved.append(spelled(state))
            ckpt.save(step)
    assert store.compact() > store.get("run").size / 2, "too little is stored as differences"
    store.save(np.ones(3, np.longdouble), "long-doubles")
    (folder / "expected").write_bytes(pickle.dumps((platform.machine(), saved, losses)))


def read(folder):
    store = tensorkeep.Store(folder / "store")
    machine, saved, losses = pickle.loads((folder / "expected").read_bytes())
    assert machine != platform.machine()
    assert store.verify().ok
    for step, expected in zip(STEPS, saved, strict=True):
        assert spelled(store.load(f"run@{step}")["held"]) == expected, f"step {step} differs"
    curve = store.history("run", "loss")
    assert (curve["step"], curve["value"]) == (list(range(len(losses))), losses)

    held = {name: np.zeros_like(one) for name, one in next(states()).items()}
    with tensorkeep.Checkpointer(store, "run", state={"held": held}, keep="all") as ckpt:
        assert ckpt.restore().step == STEPS[-1] and spelled(held) == saved[-1]
        again = ckpt.save(ckpt.step + 1).result()
    assert again.added < again.size / 100, "the processors disagree on the hashes of chunks"

    try:
        values = store.load("long-doubles")
    except tensorkeep.Unsupported:
        print(f"{platform.machine()} has read what {machine} wrote")
    else:
        raise AssertionError(f"long doubles of another processor were read as {values}")


{"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))

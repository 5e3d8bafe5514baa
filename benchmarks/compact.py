"""What `compact` saves on ten snapshots of a real fine-tune, and what that costs a load."""

import statistics
import time
from pathlib import Path

import contenders
import torch
import workload

import tensorkeep

SNAPSHOTS, STEPS_APART = 10, 10
CACHE = workload.CACHE.with_name("snapshots")


def snapshots():
    """The weights, every ten steps. Training takes some minutes, so they are kept."""
    paths = [CACHE / f"{number}.pt" for number in range(SNAPSHOTS)]
    if not (CACHE / "done").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        training = workload.Training()
        for path in paths:
            for _ in range(STEPS_APART):
                training.step()
            torch.save(workload.weights_of(training.state()), path)
        (CACHE / "done").touch()
    return map(torch.load, paths)


def checks(directory, rounds):
    for label, dtype, most in [("bf16", torch.bfloat16, 0.25), ("fp32", torch.float32, 0.62)]:
        store, plain = (tensorkeep.Store(directory / label / name) for name in ("compacted", "plain"))
        for snapshot in snapshots():
            weights = {name: tensor.to(dtype) for name, tensor in snapshot.items()}
            store.save(weights, "bench")
        # The oldest is the furthest from its base.
        *_, oldest = held = store.checkpoints()
        store.push(oldest, plain)
        start = time.perf_counter()
        store.compact()
        raw, seconds = sum(one.size for one in held), time.perf_counter() - start
        print(f"{label}: compacted {raw / 1e6:.0f} MB in {seconds:.1f} s\n")
        stored = sum(path.stat().st_size for path in contenders.files_in(Path(store.location)))
        yield f"{label}, ten snapshots compacted: size / raw bytes", stored / raw, most
        times = [[restore(one, oldest, weights) for one in (store, plain)] for _ in range(rounds + 1)][1:]
        compacted, whole = map(statistics.median, zip(*times, strict=True))
        yield f"{label}: warm load, compacted / plain", compacted / whole, 2.5


def restore(store, checkpoint, weights):
    """Into tensors that exist, so that no time for fresh memory hides the difference."""
    start = time.perf_counter()
    tensorkeep.Checkpointer(store.location, "bench", state=weights, enabled=False, rng=False).restore(checkpoint)
    return time.perf_counter() - start

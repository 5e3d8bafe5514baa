"""Many checkpoints, many tensors, and a large state."""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import costs
import numpy as np
import torch
import workload
from tables import print_table

import tensorkeep

FEW, SOME, MANY = 100, 10_000, 100_000
PER_RUN = 100
GB = 10**9

# Each runs in a new process, which times itself from just before it opens the store.
OPENINGS = {
    "Store.save": "tensorkeep.Store(location).save(state, 'run-0')",
    "Store.load": "tensorkeep.Store(location).load('run-0')",
    "Checkpointer.restore": "tensorkeep.Checkpointer(location, 'run-0', state=state, keep='all', rng=False).restore()",
}
SCRIPT = """
import sys, time, numpy, tensorkeep, tensorkeep.checkpointer, tensorkeep.state.numpy_types
location, state = sys.argv[1], {{"w": numpy.random.rand(100)}}
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def checks(directory, rounds):
    yield from many_checkpoints(directory, rounds)
    yield from many_tensors(directory, rounds)
    yield from large_state(directory)


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def built(count):
    """A store of real saves in runs of 100, each with a pack of its own. It is made in memory, where syncs are free."""
    kept = workload.CACHE.with_name(f"store-of-{count}")
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            store = tensorkeep.Store(name)
            for number in range(count):
                state, metrics = {"w": np.random.default_rng(number).random(100)}, {"loss": 1 / (number + 1)}
                store.save(state, f"run-{number // PER_RUN}", step=number % PER_RUN, metrics=metrics)
            shutil.copytree(name, kept.with_suffix(".part"), dirs_exist_ok=True)
        kept.with_suffix(".part").rename(kept)
    return kept


def many_checkpoints(directory, rounds):
    stores = {count: directory / str(count) for count in (FEW, SOME, MANY)}
    for count, location in stores.items():
        shutil.copytree(built(count), location, copy_function=os.link)
    os.sync()

    def opening(code, count):
        return float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(code), stores[count]]))

    times = {}
    for name, code in OPENINGS.items():
        pairs = [[opening(code, count) for count in (FEW, MANY)] for _ in range(2 * rounds + 1)]
        times[name] = [statistics.median(seconds) for seconds in zip(*pairs, strict=True)]
    rows = [[name, *(f"{1000 * one:.1f}" for one in both)] for name, both in times.items()]
    print_table(["Opening, and then", f"{FEW} checkpoints, ms", f"{MANY:,}, ms"], rows)
    yield from ((f"open and `{name}`: {MANY:,} / {FEW}", many / few, 3) for name, (few, many) in times.items())

    for work in (tensorkeep.Store.verify, tensorkeep.Store.gc):
        seconds = []
        for count in (SOME, MANY):
            if work is tensorkeep.Store.gc:
                tenth = [one.id for one in tensorkeep.Store(stores[count]).checkpoints()[::10]]
                command = [sys.executable, "-m", "tensorkeep", "--store", stores[count], "rm", *tenth]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            else:
                work(tensorkeep.Store(stores[count]))
            seconds.append(timed(work, tensorkeep.Store(stores[count])))
        print(f"{work.__name__}: {seconds[0]:.2f} s and {seconds[1]:.2f} s\n")
        yield f"`{work.__name__}`: {MANY:,} / {SOME:,}", seconds[1] / seconds[0], MANY // SOME


def many_tensors(directory, rounds):
    state = {f"layer.{number}.weight": torch.randn(64) for number in range(50_000)}
    times = []
    for number in range(rounds):
        location, file = directory / f"small-{number}", directory / f"small-{number}.pt"
        saves = [timed(tensorkeep.Store(location).save, state, "run"), timed(torch.save, state, file)]
        times.append([*saves, timed(tensorkeep.Store(location).load, "run"), timed(torch.load, file)])
    save, their_save, load, their_load = map(statistics.median, zip(*times, strict=True))
    yield "50,000 small tensors: save / `torch.save`", save / their_save, 1
    yield "50,000 small tensors: load / `torch.load`", load / their_load, 1


def large_state(directory):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        before, large, after = (pool.apply(_save_blocking, (directory / "large", size)) for size in (GB, 10 * GB, GB))
    print(f"1 GB: {before[0]:.2f} and {after[0]:.2f} s, {before[1] / 1e6:.0f} MB; 10 GB: {large[0]:.2f} s\n")
    yield "blocking save: 10 GB / 1 GB", large[0] / statistics.mean([before[0], after[0]]), 11
    yield "blocking save of 10 GB: extra MB", large[1] / 1e6, 192


def _save_blocking(location, size):
    """Seconds, and the peak of extra memory. Half of the state is one tensor."""
    block, state = torch.randn(10**6), {}
    for number, part in enumerate([size // 2, *[size // 20] * 10]):
        state[str(number)] = tensor = block.repeat(part // block.nbytes)
        tensor[::1024] = torch.rand(len(tensor[::1024]))
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")
    before = costs.status("VmRSS")
    with tensorkeep.Checkpointer(location, "bench", state=state, background=False) as checkpointer:
        seconds = timed(checkpointer.save)
    extra = costs.status("VmHWM") - before
    shutil.rmtree(location)
    return seconds, extra

"""What tensorkeep costs besides time on the disk: memory, space, bytes read, a first save and an idle tick."""

import multiprocessing
import re
import statistics
import time
import timeit
from pathlib import Path

import torch
import workload

import tensorkeep

MB = 1e6


def checks(directory, rounds):
    state = workload.load()
    weights = workload.weights_of(workload.load(torch.bfloat16))
    saved = tensorkeep.Store(directory / "bf16").save(weights, "bench")
    yield "bf16 weights: size / raw bytes", saved.added / saved.size, 0.69
    yield "99% frozen: KB added beyond the changed bytes", round(repeat_save(directory, state) / 1000), 200
    yield "one small tensor: MB read", read_for_one_tensor(directory / "repeat") / MB, 5
    firsts = [first_pause(directory / f"first{number}", state) for number in range(rounds)]
    yield "first pause / later ones", statistics.median(firsts), 2
    memory = extra_memory(directory)
    yield "background save: MB beyond one copy", (memory["background"] - workload.size_of(state.values())) / MB, 192
    yield "blocking save: extra MB", memory["blocking"] / MB, 192
    yield "restore: extra MB", memory["restore"] / MB, 192
    yield "idle `tick` / empty call", idle_tick(directory), 20


def first_pause(store, state):
    """The first save comes two seconds after the first tick, as it would some steps into a loop."""
    pauses = []
    with tensorkeep.Checkpointer(store, "bench", state={"state": state}) as checkpointer:
        checkpointer.tick(1)
        time.sleep(2)
        for _ in range(4):
            start = time.perf_counter()
            checkpointer.save()
            pauses.append(time.perf_counter() - start)
            checkpointer.wait()
    return pauses[0] / statistics.median(pauses[1:])


def read_for_one_tensor(store):
    def read_so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = read_so_far()
    assert tensorkeep.Store(store).load("bench", keys=["transformer.ln_f.weight"])
    return read_so_far() - before


def extra_memory(directory):
    """Peak resident bytes beyond the state's own, each in a fresh process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {task: pool.apply(_peak, (directory / "memory", task)) for task in ("background", "blocking", "restore")}


def _peak(store, task):
    state = workload.load()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    options = {"state": {"state": state}, "background": task == "background", "keep": tensorkeep.Keep(last=1)}
    with tensorkeep.Checkpointer(store, "bench", restart=task != "restore", **options) as checkpointer:
        checkpointer.restore()
        for _ in range(0 if task == "restore" else 3):
            workload.disturb(state.values())
            checkpointer.save()
    return status("VmHWM") - before


def status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def repeat_save(directory, state):
    """By how many bytes the store grows, beyond those that changed, when 99% of the state is frozen."""
    changed = workload.one_percent_of(state)
    store = tensorkeep.Store(directory / "repeat")

    def size_after_save():
        store.save(state, "bench")
        return sum(path.stat().st_size for path in Path(store.location).rglob("*") if path.is_file())

    before = size_after_save()
    workload.disturb(changed)
    return size_after_save() - before - workload.size_of(changed)


def idle_tick(directory):
    """A tick with nothing due, in empty Python calls. The worse of a schedule by steps and one by time."""

    def cost(function):
        names = {"function": function}
        return min(timeit.repeat("for step in range(1, 100_001): function(step)", globals=names, number=1, repeat=9))

    ratios = []
    for every in (10**9, "4h"):
        with tensorkeep.Checkpointer(directory / "tick", f"every {every}", every=every) as checkpointer:
            ratios.append(cost(checkpointer.tick) / cost(lambda step: None))
    return max(ratios)

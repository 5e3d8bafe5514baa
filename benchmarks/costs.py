"""What tensorkeep costs besides time on the disk: memory, space for a repeat save, and an idle tick."""

import multiprocessing
import re
import timeit
from pathlib import Path

import workload

import tensorkeep


def extra_memory(directory):
    """Peak resident bytes beyond the state's own, each in a fresh process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {task: pool.apply(_peak, (directory / "memory", task)) for task in ("background", "blocking", "restore")}


def _peak(store, task):
    state = workload.load()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    options = {"state": {"state": state}, "background": task == "background", "keep": tensorkeep.Keep(last=1)}
    with tensorkeep.Checkpointer(store, "bench", restart=task != "restore", **options) as checkpointer:
        checkpointer.restore()
        for _ in range(0 if task == "restore" else 3):
            workload.disturb(state.values())
            checkpointer.save()
    return _status("VmHWM") - before


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def repeat_save(directory, state):
    """By how many bytes the store grows, beyond those that changed, when 99% of the state is frozen."""
    budget, changed = workload.size_of(state.values()) // 100, []
    for tensor in sorted(state.values(), key=lambda tensor: -tensor.nbytes):
        if tensor.nbytes <= budget:
            budget -= tensor.nbytes
            changed.append(tensor)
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

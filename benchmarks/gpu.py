"""The state is on a GPU: what a save costs training, how soon it is durable, and how fast it comes back.

Without a GPU, the tests' simulated one takes its place at a small size. That tries this script, and measures nothing.
"""

import contextlib
import functools
import gc
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contenders
import gpu_contenders as on_gpu
import gpu_workload
import speed
import torch
import workload
from gpu_workload import IS_REAL, synchronize
from tables import print_table

import tensorkeep
import tensorkeep.gpu


def checks(directory, rounds):
    print(f"{torch.cuda.get_device_name() if IS_REAL else 'A simulated GPU: these figures mean nothing'}\n")
    with _device():
        training = gpu_workload.Pretraining()
        print(f"{workload.size_of(training.state().values()) / 1e6:.0f} MB, {_cores()} cores\n")
        rows = [*_saves(directory, training, rounds), *_restores(directory, training, rounds)]
        _scaling(directory, training)
        del training
        gc.collect()
        if IS_REAL:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        rows += _lora(directory, rounds)
    yield from ((f"{'GPU' if IS_REAL else 'simulated'}: {what}", got, most) for what, got, most in rows)


@contextlib.contextmanager
def _device():
    import pytest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensorkeep.gpu, "IS_DEFAULT", True)
        if not IS_REAL:
            patch.setattr(sys, "path", [*sys.path, str(workload.ROOT / "tests")])
            from simulated_gpu import SimulatedDevice

            SimulatedDevice(delay=0).install(patch)
        yield


def _cores():
    return len(os.sched_getaffinity(0))


def _rounds_within(seconds, rounds):
    """At least one. A slow disk gets fewer, so that the whole part stays near four minutes."""
    start = time.monotonic()
    for done in range(1, rounds + 1):
        yield
        if (time.monotonic() - start) * (done + 1) / done > seconds:
            return


def _seconds(*works):
    synchronize()
    start = time.perf_counter()
    for work in works:
        work()
    synchronize()
    return time.perf_counter() - start


def _medians(title, figures, columns):
    medians = {who: {key: statistics.median(values) for key, values in own.items()} for who, own in figures.items()}
    rows = [[who, *(f"{own[key]:.3f}" if key in own else "" for key in columns)] for who, own in medians.items()]
    counts = [max(map(len, own.values())) for own in figures.values()]
    print_table([title, *columns, "Rounds"], [[*row, str(count)] for row, count in zip(rows, counts, strict=True)])
    return medians


def _saves(directory, training, rounds):
    figures = defaultdict(lambda: defaultdict(list))
    floor = on_gpu.Floor(directory / "floor", training.state())
    for _ in _rounds_within(10, rounds):
        figures[floor.name]["Pause s"].append(_seconds(floor.save))
        figures[floor.name]["Durable s"].append(_seconds(floor.finish))
        floor.clear()
    del floor
    # One at a time, since each pins a copy of the state.
    for kind in on_gpu.SAVERS:
        entrant, own = kind(directory / kind.__name__, training), figures[kind.name]
        own["First pause s"].append(_seconds(entrant.save))
        entrant.finish()
        for _ in _rounds_within(12, rounds):
            entrant.clear()
            own["Time lost s"].append(_time_lost(training, entrant))
            if kind is on_gpu.Auto:
                entrant.clear()
                own["Pause s"].append(_seconds(entrant.save))
                own["Durable s"].append(own["Pause s"][-1] + _seconds(entrant.finish))
        entrant.close()
        shutil.rmtree(entrant.directory)
    found = _medians("Saving", figures, ["First pause s", "Pause s", "Time lost s", "Durable s"])
    floor, dcp = found[on_gpu.Floor.name], found[on_gpu.Dcp.name]["Time lost s"]
    for kind, label, most in [(on_gpu.Auto, "it fits twice", 0.5), (on_gpu.Overlap, "overlap on a full device", 1)]:
        lost = found[kind.name]["Time lost s"]
        yield f"time lost / blocking copy into pinned memory, {label}", lost / floor["Pause s"], 0.1
        # If noise leaves DCP with no loss at all, it is not beaten.
        yield f"time lost / DCP `async_save`, {label}", lost / dcp if dcp > 0 else float("inf"), most
    yield "durable / raw parallel write and fsync", found[on_gpu.Auto.name]["Durable s"] / floor["Durable s"], 0.9


def _time_lost(training, entrant):
    """What the steps take until the save is durable, beyond what as many take with none."""
    steps = 1

    def train():
        nonlocal steps
        training.step(entrant.guard)
        while not entrant.is_done():
            training.step()
            steps += 1

    os.sync()
    before = [_seconds(training.step) for _ in range(5)]
    seconds = _seconds(entrant.begin, train)
    entrant.finish()
    return seconds - steps * statistics.median(before + [_seconds(training.step) for _ in range(5)])


def _restores(directory, training, rounds):
    state = training.state()
    expected = gpu_workload.sums_of(state)
    loaders = on_gpu.loaders(directory / "restore", training)
    figures = defaultdict(lambda: defaultdict(list))
    for _ in _rounds_within(50, rounds):
        for name, (folder, load) in list(loaders.items()):
            try:
                for column, prepare in [("Cold s", speed._evict), ("Warm s", _warm)]:
                    torch._foreach_zero_(list(training.state().values()))
                    prepare(folder)
                    seconds = _seconds(load)
                    assert gpu_workload.sums_of(training.state()) == expected, "it loaded other values"
                    figures[name][column].append(seconds)
            except Exception as error:
                if name.startswith("tensorkeep"):
                    raise
                print(f"{name} is left out: {error!r}\n")
                del loaders[name]
    loaders["tensorkeep"][1]()
    shutil.rmtree(directory / "restore")
    found = _medians("Restoring", figures, ["Cold s", "Warm s"])
    peers = [name for name in loaders if not name.startswith("tensorkeep")]
    for column, label, most in [("Cold s", "cold", 0.9), ("Warm s", "warm", 1.25)]:
        best = min(found[name][column] for name in peers)
        yield f"{label} restore / the best of {', '.join(peers)}", found["tensorkeep"][column] / best, most


def _warm(directory):
    """Some peers read with direct I/O, which leaves nothing in the page cache."""
    buffer = bytearray(8 << 20)
    for path in contenders.files_in(directory):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _scaling(directory, training):
    """Encoding and decoding alone, between host memory and a store in memory where there is room for one."""
    state, size = {}, 0
    for name, tensor in training.state().items():
        if size < 1 << 30:
            state[name], size = tensor.cpu().clone(), size + tensor.nbytes
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 * size
    cores, rows = sorted(os.sched_getaffinity(0)), []
    try:
        for count in sorted({min(1 << power, len(cores)) for power in range(7)}):
            os.sched_setaffinity(0, cores[:count])
            with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else directory) as name:
                entrant = contenders.TensorkeepBlocking(Path(name, "store"), state)
                saving = _seconds(entrant.save, entrant.close)
                _warm(entrant.directory)
                loading = _seconds(functools.partial(contenders.Tensorkeep.load, entrant))
            rows.append([str(count), f"{size / saving / 1e9:.2f}", f"{size / loading / 1e9:.2f}"])
    finally:
        os.sched_setaffinity(0, cores)
    print_table([f"Cores, {'in memory' if in_memory else 'on the disk'}", "Save GB/s", "Load GB/s"], rows)


def _lora(directory, rounds):
    training = gpu_workload.Lora()
    entrant, size = on_gpu.Auto(directory / "lora", training), workload.size_of(training.state().values())
    durable, copied = [], []
    with on_gpu.counting_copies() as sizes:
        for _ in range(2 + rounds):
            training.step()
            sizes.clear()
            durable.append(_seconds(entrant.save, entrant.finish))
            copied.append(sum(sizes))
    entrant.close()
    # The second save also checks the stored chunks that it shares. Later ones need not.
    rows = [["first", 0, 1], ["second", 1, 2], ["later", 2, None]]
    middle = [(what, statistics.median(copied[a:b]), statistics.median(durable[a:b])) for what, a, b in rows]
    header = [f"LoRA, {size / 1e6:.0f} MB", "MB copied", "Durable s"]
    print_table(header, [[what, f"{count / 1e6:.1f}", f"{seconds:.3f}"] for what, count, seconds in middle])
    yield "LoRA, repeat save: bytes copied / state", middle[2][1] / size, 0.02
    yield "LoRA, repeat save: durable / the first save's", middle[2][2] / durable[0], 0.05

"""Measures what tracking costs a script: at a large save, in a dataset of small files, and at its start."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import tensorkeep

MB = 1_000_000
TENSOR_SHAPE = (2500, 1000)

START = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def checks(directory, rounds, size=1000 * MB, files=5000):
    with tempfile.TemporaryDirectory(dir=directory) as name:
        work = Path(name).absolute()
        with mock.patch.dict(os.environ, TENSORKEEP_CACHE=str(work / "cache")):
            yield f"tracked {size // MB} MB `torch.save` / untracked", large_save(work, rounds, size), 1.3
            yield "second load of an unchanged input: share of it read again", share_read_again(work), 0.01
            yield f"{files:,} tracked loads of data files / untracked", data_loads(work, rounds, files), 1.15
            yield "`import tensorkeep` and `track()` / `import numpy`", start_up(work, rounds), 1


def ratio(measure, rounds):
    """Of the medians of `measure(True)` and `measure(False)`, which take turns at going first."""
    times = {True: [], False: []}
    for number in range(rounds):
        for ours in (True, False) if number % 2 else (False, True):
            times[ours].append(measure(ours))
    return statistics.median(times[True]) / statistics.median(times[False])


def timed(work, action, tracked):
    shutil.rmtree(work / "store", ignore_errors=True)
    os.sync()
    with tensorkeep.track("run", store=work / "store") if tracked else contextlib.nullcontext():
        start = time.perf_counter()
        action()
        return time.perf_counter() - start


def large_save(work, rounds, size):
    count = max(1, size // (4 * TENSOR_SHAPE[0] * TENSOR_SHAPE[1]))
    state = {f"layer{number}.weight": torch.randn(TENSOR_SHAPE) * 0.02 for number in range(count)}

    def measure(tracked):
        (work / "model.pt").unlink(missing_ok=True)
        seconds = timed(work, lambda: torch.save(state, work / "model.pt"), tracked)
        assert not tracked or tensorkeep.Store(work / "store").get("run").size >= size
        return seconds

    return ratio(measure, rounds)


def share_read_again(work):
    """The file is mapped, so all that is read of it is read for its hash."""

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    for name in ("first", "second"):
        with tensorkeep.track(name, store=work / "inputs") as run:
            before = bytes_read()
            torch.load(work / "model.pt", mmap=True)
            [loaded] = run.inputs
            share = (bytes_read() - before) / loaded.size
    return share


def data_loads(work, rounds, files):
    paths = [work / f"sample{number}.pt" for number in range(files)]
    for number, path in enumerate(paths):
        torch.save({"image": torch.zeros(3, 8, 8), "label": number}, path)

    def load_all():
        for path in paths:
            torch.load(path)

    return ratio(lambda tracked: timed(work, load_all, tracked), rounds)


def start_up(work, rounds):
    """Both get compiled bytecode, whichever way they were installed."""
    variables = os.environ | {"PYTHONPYCACHEPREFIX": str(work / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def measure(ours):
        code = START.format("import tensorkeep; tensorkeep.track(store='start')" if ours else "import numpy")
        return float(subprocess.check_output([sys.executable, "-c", code], cwd=work, env=variables))

    ratio(measure, 1)
    os.sync()
    return ratio(measure, 4 * rounds)

"""Measures importing a `torch.save` file: its time, its memory, and what the same weights take in three forms."""

import os
import shutil
import statistics
import subprocess
import sys
import time

import torch
from safetensors.torch import save_file

import tensorkeep

MB = 1_000_000
TENSORS, TENSOR_SHAPE = 100, (2500, 1000)

# The peak is read here, since `ru_maxrss` would count the parent's memory at the time of the fork.
IMPORT = """
import sys, time, tensorkeep
start = time.perf_counter()
tensorkeep.Store(sys.argv[1]).import_path(sys.argv[2], "run")
seconds = time.perf_counter() - start
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def checks(directory, rounds):
    state = {f"layer{number}.weight": torch.randn(TENSOR_SHAPE) * 0.02 for number in range(TENSORS)}
    torch.save(state, directory / "model.pt")
    copies, imports = zip(*((time_copy(directory), time_import(directory)) for _ in range(rounds)), strict=True)
    seconds, peaks = zip(*imports, strict=True)
    yield "import of 1 GB / `cp` and `sync`", statistics.median(seconds) / statistics.median(copies), 1.25
    yield "import of 1 GB: peak MB", max(peaks) / MB, 256
    yield "as `.pt`, safetensors and state / one copy", size_ratio(directory, state), 1.02


def time_copy(work):
    os.sync()
    start = time.perf_counter()
    # A clone of the file's blocks would be no copy.
    subprocess.run(["cp", "--reflink=never", "model.pt", "copy.pt"], cwd=work, check=True)
    subprocess.run(["sync", "copy.pt"], cwd=work, check=True)
    seconds = time.perf_counter() - start
    (work / "copy.pt").unlink()
    return seconds


def time_import(work):
    """Seconds, and the peak bytes of the whole process."""
    os.sync()
    command = [sys.executable, "-c", IMPORT, work / "store", work / "model.pt"]
    seconds, kibibytes = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    shutil.rmtree(work / "store")
    return float(seconds), 1024 * int(kibibytes)


def size_ratio(work, state):
    def stored():
        return sum(path.stat().st_size for path in (work / "store").rglob("*") if path.is_file())

    store = tensorkeep.Store(work / "store")
    store.save(state, "run")
    one = stored()
    save_file(state, work / "model.safetensors")
    store.import_path(work / "model.pt", "run")
    store.import_path(work / "model.safetensors", "run")
    return stored() / one

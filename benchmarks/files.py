"""Measures importing a `torch.save` file: its time, its memory, and what the same weights take in three forms."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import tensorkeep

MB = 1_000_000
TENSOR_SHAPE = (2500, 1000)

# The peak is read here, since `ru_maxrss` would count the parent's memory at the time of the fork.
IMPORT = """
import sys, time, tensorkeep
start = time.perf_counter()
tensorkeep.Store(sys.argv[1]).import_path(sys.argv[2], "run")
seconds = time.perf_counter() - start
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def measure(directory: Path, size: int = 1000 * MB, rounds: int = 5) -> dict[str, float]:
    """The time over that of `cp` and `sync`, the peak memory in MB, and the size of three forms over that of one."""
    count = max(1, size // (4 * TENSOR_SHAPE[0] * TENSOR_SHAPE[1]))
    state = {f"layer{number}.weight": torch.randn(TENSOR_SHAPE) * 0.02 for number in range(count)}
    with tempfile.TemporaryDirectory(dir=directory) as name:
        work = Path(name)
        torch.save(state, work / "model.pt")
        copies, imports = zip(*((time_copy(work), time_import(work)) for _ in range(rounds)), strict=True)
        return {
            "time": statistics.median(seconds for seconds, _ in imports) / statistics.median(copies),
            "memory": max(peak for _, peak in imports) / MB,
            "size": size_ratio(work, state),
        }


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=1000, help="of the file, in MB")
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure")
    options = parser.parse_args()
    figures = measure(options.directory, options.size * MB)
    print(f"import / cp and sync: {figures['time']:.2f}")
    print(f"peak memory: {figures['memory']:.0f} MB")
    print(f".pt, safetensors and state / state alone: {figures['size']:.4f}")

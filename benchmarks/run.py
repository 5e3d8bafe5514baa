"""Measures tensorkeep beside its peers, and prints the tables of docs/reference/performance.md."""

import argparse
import importlib
import os
import tempfile
import warnings
from pathlib import Path

from tables import print_table

# Each is a module whose `checks(directory, rounds)` yields what it measured: (label, figure, the most it should be).
PARTS = [
    "speed",
    "training",
    "costs",
    "compact",
    "batches",
    "files",
    "tracking",
    "trainers",
    "serving",
    "ranks",
    "s3",
    "clouds",
    "scale",
    "ui",
    "curves",
    "gpu",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--directory", type=Path, default=Path("build"), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ENABLE_ORBAX_PROMETHEUS_TELEMETRY": "false"}
    warnings.filterwarnings("ignore", module="torch.distributed|orbax")
    options.directory.mkdir(parents=True, exist_ok=True)
    for part in options.parts or PARTS:
        print(f"## {part}, {options.rounds} rounds\n", flush=True)
        with tempfile.TemporaryDirectory(dir=options.directory) as name:
            checks = list(importlib.import_module(part).checks(Path(name).absolute(), options.rounds))
        rows = [[what, f"{got:.3g}", f"{most:g}", "yes" if got <= most else "**no**"] for what, got, most in checks]
        print_table(["", "Measured", "At most", "Met"], rows)


if __name__ == "__main__":
    main()

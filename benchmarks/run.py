"""Measures tensorkeep beside its peers and the machine's limits, and prints the tables of docs/performance.md."""

import argparse
import tempfile
import warnings
from pathlib import Path

import batches
import costs
import speed
import workload

MB = 1e6
COLUMNS = {"pause": "Pause s", "durable": "Durable s", "cold": "Cold load s", "warm": "Warm load s", "size": "Size"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=workload.ROOT / "build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    state = workload.load()
    size = workload.size_of(state.values())
    print(f"{len(state)} tensors, {size / MB:.0f} MB, medians of {options.rounds} rounds\n")
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        directory = Path(name)
        times = speed.measure(directory, state, options.rounds)
        rows = [[who, *(f"{own[key]:.3f}" if key in own else "" for key in COLUMNS)] for who, own in times.items()]
        print_table(["", *COLUMNS.values()], rows)
        checks = [*speed_checks(times), *cost_checks(directory, state, size)]
    rows = [[what, f"{got:.3g}", f"{most:g}", "yes" if got <= most else "**no**"] for what, got, most in checks]
    print_table(["", "Measured", "At most", "Met"], rows)


def speed_checks(times):
    ours, copy, write = (
        times[name] for name in ("tensorkeep", "floor: copy into warm memory", "floor: plain write and fsync")
    )
    yield "pause / warm copy", ours["pause"] / copy["pause"], 1.5
    yield "durable / plain write and fsync", ours["durable"] / write["durable"], 1.15
    yield "warm restore / `torch.load`", ours["warm"] / times["torch.save"]["warm"], 0.5
    yield "size / raw bytes", ours["size"], 0.87


def cost_checks(directory, state, size):
    yield "99% frozen: KB added beyond the changed bytes", costs.repeat_save(directory, state) // 1000, 200
    memory = costs.extra_memory(directory)
    yield "background save: MB beyond one copy", (memory["background"] - size) / MB, 192
    yield "blocking save: extra MB", memory["blocking"] / MB, 192
    yield "restore: extra MB", memory["restore"] / MB, 192
    yield "idle `tick` / empty call", costs.idle_tick(directory), 20
    for case, ratio in batches.measure().items():
        yield f"`Batches` / bare loader: {case}", ratio, 1.05


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


if __name__ == "__main__":
    main()

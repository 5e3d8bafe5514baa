"""Times every contender in interleaved rounds, so that a drifting machine treats all alike."""

import gc
import os
import random
import statistics
import time
from collections import defaultdict

import chart
import contenders
import torch
import workload
from tables import print_table

COLUMNS = {"pause": "Pause s", "durable": "Durable s", "cold": "Cold load s", "warm": "Warm load s", "size": "Size"}
CHART = workload.ROOT / "build" / "performance.svg"


def checks(directory, rounds):
    import peers

    for label, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        state = workload.load(dtype)
        (directory / label).mkdir()
        # All at once would not fit in memory.
        times = measure(directory / label, state, rounds, contenders.ALL)
        for kind in peers.ALL:
            times |= measure(directory / label, state, rounds, [kind])
        print_times(f"{label}, {workload.size_of(state.values()) / 1e6:.0f} MB", times)
        yield from ((f"{label}: {what}", got, most) for what, got, most in _ratios(times))
        if label == "fp32":
            chart.draw(times, CHART)
            yield "fp32 with Adam: size / raw bytes", times["tensorkeep"]["size"], 0.86


def print_times(title, times):
    rows = [[who, *(f"{own[key]:.3f}" if key in own else "" for key in COLUMNS)] for who, own in times.items()]
    print_table([title, *COLUMNS.values()], rows)


def _ratios(times):
    def over(kind, key, own_key=None):
        return times["tensorkeep"][own_key or key] / times[kind.name][key]

    yield "pause / warm copy", over(contenders.WarmCopy, "pause"), 1.15
    yield "pause / DCP with its stager reused", over(contenders.DcpTuned, "pause"), 1
    yield "durable / plain write and fsync", over(contenders.PlainWrite, "durable"), 0.9
    yield "durable / DCP `save`", over(contenders.Dcp, "durable"), 0.6
    yield "cold restore / safetensors", over(contenders.Safetensors, "cold"), 0.75
    yield "warm restore / safetensors", over(contenders.Safetensors, "warm"), 1.3
    yield "warm restore / `torch.load`", over(contenders.TorchSave, "warm"), 0.5
    yield "99% frozen: durable / safetensors", over(contenders.Safetensors, "durable", "frozen"), 0.25


def measure(directory, state, rounds, kinds):
    """The median of each figure, by contender. A first round warms up, and does not count."""
    entrants = [kind(directory / kind.__name__, state) for kind in kinds]
    figures = {entrant.name: defaultdict(list) for entrant in entrants}
    for number in range(rounds + 1):
        for entrant in random.Random(number).sample(entrants, len(entrants)):
            workload.disturb(state.values())
            for figure, value in _round(entrant, loads=number > 0).items():
                figures[entrant.name][figure] += [value] if number else []
    for entrant in entrants:
        entrant.close()
    return {name: {key: statistics.median(values) for key, values in own.items()} for name, own in figures.items()}


def _round(entrant, loads):
    figures = _time_save(entrant)
    if entrant.size:
        figures["size"] = entrant.size() / workload.size_of(entrant.state.values())
    if entrant.load and loads:
        _evict(entrant.directory)
        figures["cold"] = _time_load(entrant)
        figures["warm"] = _time_load(entrant)
    if entrant.name == "tensorkeep":
        # The first of these also checks the stored chunks that it shares. Later ones need not.
        for _ in range(2):
            workload.disturb(workload.one_percent_of(entrant.state))
            figures["frozen"] = _time_save(entrant)["durable"]
    entrant.clear()
    gc.collect()
    return figures


def _time_save(entrant):
    entrant.prepare()
    os.sync()
    start = time.perf_counter()
    entrant.save()
    figures = {"pause": time.perf_counter() - start}
    if entrant.finish:
        entrant.finish()
        figures["durable"] = time.perf_counter() - start
    return figures


def _time_load(entrant):
    witness = next(iter(entrant.state.values())).view(-1).view(torch.uint8)
    expected = witness[-1].item()
    witness[-1] ^= 1
    start = time.perf_counter()
    entrant.load()
    seconds = time.perf_counter() - start
    assert witness[-1] == expected, f"{entrant.name} did not load"
    return seconds


def _evict(directory):
    for path in contenders.files_in(directory):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)

"""Times every contender in interleaved rounds, so that a drifting machine treats all alike."""

import os
import random
import statistics
import time
from collections import defaultdict

import contenders
import workload


def measure(directory, state, rounds, kinds=contenders.ALL):
    """The median of each figure, by contender. A first round warms up, and does not count."""
    entrants = [kind(directory / kind.__name__, state) for kind in kinds]
    figures = {entrant.name: defaultdict(list) for entrant in entrants}
    for number in range(rounds + 1):
        for entrant in random.Random(number).sample(entrants, len(entrants)):
            workload.disturb(state.values())
            for figure, value in _round(entrant).items():
                figures[entrant.name][figure].append(value)
    for entrant in entrants:
        entrant.close()
    return {name: {key: statistics.median(values[1:]) for key, values in own.items()} for name, own in figures.items()}


def _round(entrant):
    os.sync()
    start = time.perf_counter()
    entrant.save()
    figures = {"pause": time.perf_counter() - start}
    if entrant.finish:
        entrant.finish()
        figures["durable"] = time.perf_counter() - start
        figures["size"] = entrant.size() / workload.size_of(entrant.state.values())
    if entrant.load:
        _evict(entrant.directory)
        figures["cold"] = _time_load(entrant)
        figures["warm"] = _time_load(entrant)
    entrant.clear()
    return figures


def _time_load(entrant):
    witness = next(iter(entrant.state.values())).view(-1)
    expected = witness[-1].item()
    witness[-1] = expected + 1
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

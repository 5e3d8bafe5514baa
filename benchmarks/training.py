"""How much training time a background save costs: its pause, and the cores that it takes from the steps after it."""

import gc
import os
import random
import statistics
import time
from collections import defaultdict

import contenders
import workload
from tables import print_table

# Enough for the slowest contender to finish meanwhile.
STEPS = 6


def checks(directory, rounds):
    import peers

    training = workload.Training()
    training.step()
    kinds = [kind for kind in contenders.ALL + peers.ALL if kind.is_background]
    medians = time_lost(directory, training, kinds, rounds, STEPS)
    ours = medians.pop("tensorkeep")
    yield "training time lost per save / the best peer's", ours / min(medians.values()), 1


def time_lost(directory, training, kinds, rounds, steps):
    entrants = [kind(directory / kind.__name__, training.state()) for kind in kinds]
    lost = defaultdict(list)
    for entrant in entrants:
        _seconds(training, entrant, steps=1)
    for number in range(rounds):
        bare = _seconds(training, None, steps)
        order = random.Random(number).sample(entrants, len(entrants))
        spans = {one.name: _seconds(training, one, steps) for one in order}
        bare = (bare + _seconds(training, None, steps)) / 2
        for name, seconds in spans.items():
            lost[name].append(seconds - bare)
    for entrant in entrants:
        entrant.close()
    medians = {entrant.name: statistics.median(lost[entrant.name]) for entrant in entrants}
    print_table(["", "Training time lost s"], [[name, f"{seconds:.2f}"] for name, seconds in medians.items()])
    return medians


def _seconds(training, entrant, steps):
    if entrant:
        entrant.prepare()
    os.sync()
    start = time.perf_counter()
    if entrant:
        entrant.begin()
    for _ in range(steps):
        training.step(*[entrant.guard] if entrant else [])
    if entrant:
        entrant.finish()
    seconds = time.perf_counter() - start
    if entrant:
        entrant.clear()
    gc.collect()
    return seconds

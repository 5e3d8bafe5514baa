"""Small state dicts that are told apart by one number."""

import torch


def weights(value, size=4):
    return {"layer.weight": torch.full((size,), float(value))}


def value_of(state):
    return int(state["layer.weight"][0])


def values(store, checkpoints):
    """What each holds, or `None` if it was dropped."""
    return [value_of(store.load(one)) if one.held else None for one in checkpoints]


def names(checkpoints):
    return [one.name for one in checkpoints]


LARGE = 5_000_000
"""So many floats are too many to be copied at once, and are read after the save has returned."""

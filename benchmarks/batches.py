"""How long `Batches` takes to iterate, as a multiple of its bare loader's time."""

import random
import statistics
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import tensorkeep

SECONDS_PER_CASE = 3


class Augmented(Dataset[tuple[torch.Tensor, int]]):
    """Small images with a random crop, flip and noise: one draw from each global stream."""

    def __init__(self, length: int) -> None:
        self.images = torch.rand(length, 3, 36, 36)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top = random.randrange(5)
        image = self.images[index, :, top : top + 32, 2:34]
        if np.random.random() < 0.5:
            image = image.flip(-1)
        return image + 0.1 * torch.randn(3, 1, 1), index


class Rows(Dataset[torch.Tensor]):
    """The worst case: it does next to nothing, but might draw, so every batch is seeded."""

    def __init__(self, length: int) -> None:
        self.rows = torch.rand(length, 16)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]


def _seconds(epoch: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in epoch:
        pass
    return time.perf_counter() - start


def _ratio(dataset: Dataset[Any], workers: int = 0) -> float:
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    batches = tensorkeep.Batches(loader)
    _seconds(loader)
    _seconds(batches.rest_of_epoch())
    ratios = []
    deadline = time.perf_counter() + SECONDS_PER_CASE
    while time.perf_counter() < deadline:
        # Each side goes first once, so that drift in the machine's speed cancels.
        bare = _seconds(loader)
        wrapped = _seconds(batches.rest_of_epoch()) + _seconds(batches.rest_of_epoch())
        ratios.append(wrapped / (bare + _seconds(loader)))
    return statistics.median(ratios)


def measure() -> dict[str, float]:
    """Returns the median ratio for each case. Batches hold 32 shuffled samples."""
    threads = torch.get_num_threads()
    # Thread pools add only noise at these sizes.
    torch.set_num_threads(1)
    try:
        return {
            "TensorDataset, 0 workers": _ratio(TensorDataset(torch.rand(4096, 16), torch.arange(4096))),
            "augmented images, 0 workers": _ratio(Augmented(2048)),
            "augmented images, 2 workers": _ratio(Augmented(2048), workers=2),
            "bare row lookups, 0 workers": _ratio(Rows(4096)),
        }
    finally:
        torch.set_num_threads(threads)


def checks(directory, rounds):
    for case, ratio in measure().items():
        yield f"`Batches` / bare loader: {case}", ratio, 1.05

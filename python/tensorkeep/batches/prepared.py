"""What a loader that Accelerate has prepared does around each batch, for when `Batches` fetches in its place."""

import importlib
from typing import Any

from torch.utils import data


def is_shard(loader: Any) -> bool:
    """Whether each process reads its own batches. A dispatching loader reads on one, and can only be replayed."""
    stock = getattr(type(loader), "_unfollowed", type(loader))
    return (stock.__module__, stock.__name__) == (
        "accelerate.data_loader",
        "DataLoaderShard",
    ) and not loader.skip_batches


class Prepared:
    def __init__(self, loader: Any) -> None:
        self._loader, self._utils = loader, importlib.import_module("accelerate.utils")
        self.base: data.DataLoader[Any] = loader.base_dataloader
        self._is_in_epoch = False

    def common_seed(self, seed: int) -> int:
        """Every process must draw the same order, of which each takes its part."""
        return int(self._utils.broadcast_object_list([seed])[0]) if self._loader.rng_types else seed

    def begin_epoch(self, epoch: int) -> None:
        self.end_epoch()
        self._loader.begin()
        self._loader.set_epoch(epoch)
        self._is_in_epoch = True

    def deliver(self, batch: Any, is_last: bool) -> Any:
        loader = self._loader
        # Accumulation ends with an epoch, and `gather_for_metrics` drops its padding.
        loader.end_of_dataloader = is_last
        if loader.device is None:
            return batch
        return self._utils.send_to_device(batch, loader.device, non_blocking=loader._non_blocking)

    def end_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._loader.end()

    def save(self) -> dict[str, Any]:
        """Its seedable sampler takes its seed from the process that makes it."""
        seed = getattr(self._loader.get_sampler(), "initial_seed", None)
        return {} if seed is None else {"sampler_seed": seed}

    def load(self, state: Any) -> None:
        if "sampler_seed" in state:
            self._loader.get_sampler().initial_seed = state["sampler_seed"]

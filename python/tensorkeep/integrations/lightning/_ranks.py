"""What the trainer's ranks do together, and which strategies need all of them to save."""

from collections.abc import Callable
from typing import Any

from .._saver import Saver

_SHARDING = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"


class _Channel:
    def __init__(self, trainer: Any) -> None:
        self.rank: int = trainer.global_rank
        self._strategy = trainer.strategy

    def broadcast(self, message: bytes) -> bytes:
        return bytes(self._strategy.broadcast(message))

    def abort(self) -> None:
        """The group is the trainer's, and ends with its process."""


def lead(saver: Saver, trainer: Any, work: Callable[[], Any]) -> Any:
    """Every rank calls this. Rank 0 does the `work`, and all get its result or its error."""
    if trainer.world_size == 1:
        return work()
    results: list[Any] = []
    saver.lead(_Channel(trainer), lambda: results.append(work()))
    return trainer.strategy.broadcast(results[0] if results else None)


def _stock_kinds(strategy: Any) -> list[type]:
    return [one for one in type(strategy).__mro__ if one.__module__.startswith(("lightning.", "pytorch_lightning."))]


def is_sharded(strategy: Any) -> bool:
    return any(kind.__name__ in _SHARDING for kind in _stock_kinds(strategy))


def would_bypass(strategy: Any) -> bool:
    """Whether it writes its own checkpoints, in a way that the plugin cannot take over."""
    own = (kind.__name__ for kind in _stock_kinds(strategy) if "save_checkpoint" in vars(kind))
    return not set(own) <= {"Strategy", *_SHARDING}


def sharded_state(trainer: Any) -> dict[str, object]:
    """By the names that a checkpoint of Lightning has for them."""
    strategy = trainer.strategy
    if hasattr(strategy, "deepspeed_engine") or not trainer.optimizers:
        return {WEIGHTS: strategy.model}
    return {WEIGHTS: strategy.model, OPTIMIZERS: trainer.optimizers}

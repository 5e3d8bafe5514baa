"""The plugin's part in the training loop, and what it learns from `ModelCheckpoint`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...live import rng

if TYPE_CHECKING:
    from ._plugin import CheckpointIO


class _Hooks:
    def __init__(self, io: "CheckpointIO", resumed: Path | None, begins_again: bool) -> None:
        self._io, self._resumed, self._begins_again = io, resumed, begins_again
        self._has_reserved = False
        self._streams: dict[str, Any] | None = None
        """Those of a checkpoint that does not tell where the loop stood, until the first batch."""

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._streams = self._io._loaded_own.get("rng") if self._io._with_rng and trainer.world_size == 1 else None
        if self._streams:
            rng.restore(self._streams)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """If the epoch that was resumed had no batch left, Lightning has drawn a seed for an iterator it never used."""
        streams, self._streams = self._streams, None
        if streams:
            rng.restore(streams)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Every rank has loaded by now."""
        # After a whole epoch, older versions drop the iterator that they have made, and draw another seed.
        loop = trainer.fit_loop
        if self._streams and trainer.current_epoch and not (loop.restarting or getattr(loop, "is_resuming", False)):
            rng.restore(self._streams)
        # Earlier versions saved these for the step of `ReduceLROnPlateau` that Lightning skips at a resume.
        for index, score in self._io._loaded_own.get("plateau", {}).items():
            module.lr_scheduler_step(trainer.lr_scheduler_configs[index].scheduler, score)
        if self._resumed and trainer.is_global_zero:
            directories = {Path(one.dirpath) for one in trainer.checkpoint_callbacks if getattr(one, "dirpath", None)}
            self._io._files.tidy(directories, self._resumed, keeps_resumed=not self._begins_again)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._streams = None
        self._io._files.settle(wait=False)
        if trainer.global_step and not self._has_reserved:
            self._has_reserved = True
            self._io._reserve(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self._streams = None
        self._io._files.settle(wait=False)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        """Any rank may read a checkpoint next, and rank 0 has only just seen the last one become durable."""
        trainer.strategy.barrier("tensorkeep")


def make(root: Any, io: "CheckpointIO", resumed: Path | None, begins_again: bool) -> Any:
    return type("TensorkeepCallback", (_Hooks, root.Callback), {})(io, resumed, begins_again)


def occasion(stock: Any, trainer: Any, checkpoint: dict[str, Any], path: Path) -> object:
    """Equal for saves that `ModelCheckpoint`s make one after the other, of one state. `None` for any other save."""
    callbacks = trainer.checkpoint_callbacks
    if not all(type(one).state_dict is stock.state_dict for one in callbacks):
        return None
    for one in callbacks:
        names = filter(None, [one.last_model_path, one.best_model_path, *one.best_k_models])
        if any(Path(name) == path for name in names):
            # A subclass may save other weights than its neighbours do, such as a moving average.
            owner = stock if type(one) is stock else id(one)
            return owner, trainer.global_step, list(checkpoint), repr(checkpoint.get("loops"))
    return None

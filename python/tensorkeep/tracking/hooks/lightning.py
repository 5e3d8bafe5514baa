"""Lightning, under both its names. It shows `torch.save` only a buffer, and only the rank that writes gets here."""

import collections
import functools
import sys
from typing import Any

from ..hook import Call, Hook, Logged, Use
from .baselines import without_known_baseline
from .paths import refuse_remote
from .torch import note_download

_noted: collections.deque[tuple[str, int, dict[str, Any]]] = collections.deque(maxlen=64)
"""The path, step and metrics of recent saves, which another thread may carry out."""


def _note_metrics(call: Call) -> None:
    """The score in a checkpoint will not do: it is that of the last good one, and absent with weights only."""
    trainer = call["self"]
    names = {getattr(callback, "monitor", None) for callback in trainer.checkpoint_callbacks}
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name in names}
    _noted.appendleft((str(call["filepath"]), trainer.global_step, metrics))


def _saved(call: Call, use: Use) -> None:
    refuse_remote(call, use)
    save = (str(use.target), use.obj.get("global_step"))
    use.metrics = next((metrics for path, step, metrics in _noted.copy() if (path, step) == save), {})


def _loaded(call: Call, use: Use) -> None:
    if isinstance(use.target, str) and use.target.startswith(("http://", "https://")):
        note_download(use, use.target)
    refuse_remote(call, use)


def _logged(call: Call) -> Logged | None:
    """A trainer with tensorkeep's plugin records its own logs."""
    trainer = call["self"].trainer
    if not call["metrics"] or not trainer.is_global_zero or hasattr(trainer.strategy._checkpoint_io, "_saver"):
        return None
    step = trainer.global_step
    return without_known_baseline({"epoch": trainer.current_epoch, **call["metrics"]}, step), step


def _given_to_logger(fabric: str, call: Call) -> Logged | None:
    """Callbacks such as `LearningRateMonitor` call the loggers themselves. The plugin patches those that it hears."""
    is_first_rank = not getattr(sys.modules[f"{fabric}.utilities.rank_zero"].rank_zero_only, "rank", 0)
    return (call["metrics"], call["step"]) if is_first_rank and "log_metrics" not in vars(call["self"]) else None


def _hooks(trainer: str, fabric: str) -> list[Hook]:
    hook = functools.partial(Hook, framework="lightning", is_model=True)
    io = f"{fabric}.plugins.io.torch_io:TorchCheckpointIO"
    connector = f"{trainer}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
    loggers = (
        f"{fabric}.loggers.csv_logs:CSV",
        f"{fabric}.loggers.tensorboard:TensorBoard",
        f"{trainer}.loggers.wandb:Wandb",
    )
    given = functools.partial(_given_to_logger, fabric)
    return [
        *(Hook(f"{logger}Logger.log_metrics", "log", logged=given) for logger in loggers),
        Hook(f"{connector}.log_metrics", "log", logged=_logged),
        # Its `hp_metric` is only a placeholder.
        Hook(f"{fabric}.loggers.tensorboard:TensorBoardLogger.log_hyperparams", "quiet"),
        Hook(f"{trainer}.trainer.trainer:Trainer.save_checkpoint", "note", note=_note_metrics),
        hook(f"{io}.save_checkpoint", "save", "path", obj="checkpoint", refine=_saved),
        hook(f"{io}.load_checkpoint", "load", "path", refine=_loaded),
        hook(f"{trainer}.core.saving:_load_from_checkpoint", "load", "checkpoint_path", refine=_loaded),
    ]


HOOKS = [*_hooks("lightning.pytorch", "lightning.fabric"), *_hooks("pytorch_lightning", "lightning_fabric")]

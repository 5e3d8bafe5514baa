"""Records what Lightning hands to its loggers, at the trainer's `global_step`, which checkpoints have too."""

from collections.abc import Callable
from typing import Any

from .._logs import Logs
from ._patches import Patches


def listen(trainer: Any, logs: Callable[[], Logs], patches: Patches) -> None:
    """`logs` is asked at each call, since a launched trainer learns its run only once it has started."""
    is_within = has_ended = False

    def add(metrics: Any) -> None:
        _add(trainer, logs(), metrics, is_training=trainer.state.fn == "fit" and not has_ended)

    def end(stock: Callable[[], None]) -> None:
        """`on_fit_end` and `teardown` come after this, and may still log."""
        nonlocal has_ended
        has_ended = True
        stock()

    def unheard(stock: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_within
        before, is_within = is_within, True
        try:
            return stock(*args, **kwargs)
        finally:
            is_within = before

    def from_trainer(stock: Any, metrics: Any, step: int | None = None) -> None:
        # Only the batches of an evaluation come with a step. After `fit`, each would have to be written by itself.
        if step is None or trainer.state.fn == "fit":
            add(metrics)
        unheard(stock, metrics, step)

    def from_others(stock: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        """Callbacks such as `LearningRateMonitor` call each logger themselves."""
        if not is_within:
            add(metrics)
        return stock(metrics, *args, **kwargs)

    patches.around(trainer._logger_connector, "log_metrics", from_trainer)
    patches.around(trainer.strategy, "teardown", end)
    for position, logger in enumerate(trainer.loggers):
        # Tracking leaves alone the loggers that are patched.
        patches.around(logger, "log_metrics", unheard if position else from_others)
        # At each start, TensorBoard's logger logs a placeholder for its table of hyperparameters.
        patches.around(logger, "log_hyperparams", unheard)


def add_before_save(trainer: Any, logs: Logs, phase: str) -> None:
    """Lightning saves before it logs a batch or an epoch, and a resume comes after that. Every rank calls this."""
    connector = trainer._logger_connector
    is_accumulating = trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization
    if phase == "epoch_end" or (phase == "batch_end" and connector.should_update_logs and not is_accumulating):
        _add(trainer, logs, connector.metrics["log"], is_training=True)


def _add(trainer: Any, logs: Logs, metrics: Any, is_training: bool) -> None:
    # A tuner puts a logger of this name in place while it tries the loop.
    is_tuning = type(trainer.logger).__name__ == "DummyLogger" and not trainer.fast_dev_run
    if metrics and trainer.is_global_zero and not trainer.sanity_checking and not is_tuning:
        logs.add({"epoch": trainer.current_epoch, **metrics}, trainer.global_step, is_training)

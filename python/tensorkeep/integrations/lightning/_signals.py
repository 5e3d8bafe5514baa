"""Takes signals over from Lightning, whose handlers stop without a save, or save in the middle of a step."""

import signal
from collections.abc import Callable, Iterable
from typing import Any

from ...live.handles import is_a
from ...signals import USUAL
from .._requests import Requests
from ._patches import Patches
from ._position import loaders_of


def requeue_signal(trainer: Any) -> int | None:
    """The signal at which Lightning puts a SLURM job back in the queue, if it does."""
    environment = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def listen(
    trainer: Any, register_stock: Callable[[], None], on_signal: bool | Iterable[int], seconds: float | None
) -> Requests:
    if on_signal is True and (requeue := requeue_signal(trainer)):
        on_signal = USUAL | {requeue}
    before = _handlers()
    requests = Requests(on_signal, seconds)
    own = {number: handler for number, handler in _handlers().items() if handler != before[number]}
    register_stock()
    for number, handler in own.items():
        signal.signal(number, handler)
        trainer._signal_connector._original_handlers[number] = before[number]
    return requests


def _handlers() -> dict[int, Any]:
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


def protect_workers(trainer: Any, patches: Patches) -> None:
    """A scheduler signals every process of a job, and a loader's worker that dies of that ends training unsaved."""

    from ...batches import workers

    def protect(loop: Any, stock: Callable[[], None]) -> None:
        stock()
        for loader in loaders_of(loop):
            if is_a(loader, "torch.utils.data", "DataLoader") and loader.num_workers:
                init = workers.surviving(loader.worker_init_fn)
                if init is not loader.worker_init_fn:
                    patches.set(loader, "worker_init_fn", init)

    training, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    patches.around(training, "_load_combined_loader_states", lambda stock: protect(training, stock))
    patches.around(validation, "setup_data", lambda stock: protect(validation, stock))


def release_children(trainer: Any) -> None:
    """Lightning kills the process that started the other ranks once one of them exits with a status."""
    children = getattr(trainer.strategy.launcher, "procs", None)
    if children:
        children.clear()

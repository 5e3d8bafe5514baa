"""Which tensors only an optimizer's step changes, and making that step wait until they are copied.

One hook serves all optimizers, since a trainer's are not registered. It stays in place: removing one could change
torch's list while a step walks through it.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that have been seen to call the hook."""

unfinished: set[threading.Event] = set()
"""Each is set once a copy of live tensors is over."""


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=unfinished.clear)


def _before_step(optimizer: Any, args: Any, options: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    _optimizers.add(optimizer)
    # Lightning's forward and backward pass run in the closure. Torch's own optimizers call that before they write.
    if unfinished and options.get("closure") and type(optimizer).__module__.startswith("torch.optim."):
        return args, options | {"closure": functools.partial(_then_wait, options["closure"])}
    wait_for_copies()
    return None


def _then_wait(closure: Callable[[], Any]) -> Any:
    loss = closure()
    wait_for_copies()
    return loss


def wait_for_copies() -> None:
    """The host waits, which holds back the step on any stream. The device meanwhile runs the backward pass."""
    for copied in list(unfinished):
        copied.wait()


def owned_storages() -> set[int]:
    """Where the memory of the optimizers' parameters and state begins."""
    tensors: list[Any] = []
    for optimizer in list(_optimizers):
        # Replaying a captured step calls no hook.
        if not any(group.get("capturable") for group in optimizer.param_groups):
            tensors += [one for group in optimizer.param_groups for one in group["params"]]
            tensors += [one for state in optimizer.state.values() if isinstance(state, dict) for one in state.values()]
    local = (getattr(one, "_local_tensor", one) for one in tensors)
    return {storage_of(one) for one in local if type(one) in _PLAIN and one.layout is torch.strided}


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()

"""torch modules: their state dicts, and their names without wrappers."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from ..state.nodes import join
from . import fsdp1
from .handles import is_a
from .sharding import has_fsdp1, whole_parameters

HIDDEN_STEPS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""FSDP1 and activation checkpointing take these out of a state dict's names, but not out of `named_parameters`."""

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
)
_SHARDING_WRAPPERS = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
)


def _wrapped(module: Any) -> set[str]:
    """The dotted name of each module that is directly inside a wrapper."""
    parts = list(module.named_modules(remove_duplicate=False))
    one_of_each_class = {type(part): part for _, part in parts}
    inner = {
        kind: attribute
        for kind, part in one_of_each_class.items()
        for library, name, attribute in _WRAPPERS
        if is_a(part, library, name)
    }
    return {f"{prefix}.{inner[type(part)]}".lstrip(".") for prefix, part in parts if type(part) in inner}


def unwrapped(module: Any) -> Any:
    """The module inside all of its wrappers."""
    for library, name, attribute in (*_WRAPPERS, *_SHARDING_WRAPPERS):
        if is_a(module, library, name):
            return unwrapped(getattr(module, attribute))
    return module


def wrapper(module: Any) -> Callable[[Any], Any]:
    """Undoes `unwrapper`, also for a name that the module does not have."""
    wrapped = sorted(_wrapped(module), key=len)

    def wrap(name: Any) -> Any:
        for inner in wrapped if isinstance(name, str) else ():
            outer = inner[: inner.rfind(".") + 1]
            if name.startswith(outer) and not name.startswith(f"{inner}."):
                name = f"{inner}.{name.removeprefix(outer)}"
        return name

    return wrap


def without_hidden_steps(name: str) -> str:
    for step in HIDDEN_STEPS:
        name = name.replace(f"{step}.", "")
    return name


def unwrapper(module: Any) -> Callable[[str], str]:
    """Takes the wrappers' steps out of a dotted name. A layer of the user's that is called `module` stays."""
    wrapped = _wrapped(module)

    def unwrap(name: str) -> str:
        steps = name.split(".")
        return ".".join(step for depth, step in enumerate(steps, 1) if ".".join(steps[:depth]) not in wrapped)

    return unwrap if wrapped else lambda name: name


def is_lazy(value: object) -> bool:
    return is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")


def state_dict(module: Any, ranks: int | None = None) -> tuple[Any, bool]:
    """It, and whether FSDP1 had to gather it. For a save, `ranks` tells how many take part."""
    if fsdp1.can_give_ranges(module, ranks):
        # A hook may compute with a parameter. Any other error comes again below.
        with contextlib.suppress(Exception), whole_parameters(module, gathers=False):
            return module.state_dict(), False
    with whole_parameters(module, gathers=True):
        return module.state_dict(), has_fsdp1(module)


def state_of(module: Any, ranks: int | None = None) -> Any:
    state, unwrap = state_dict(module, ranks)[0], unwrapper(module)
    if not isinstance(state, dict):
        return state
    unwrapped: Any = collections.OrderedDict(
        (unwrap(key), None if is_lazy(value) else value) for key, value in state.items()
    )
    if hasattr(state, "_metadata"):
        # A wrapper comes before what it wraps, whose entry therefore wins.
        unwrapped._metadata = collections.OrderedDict((unwrap(key), value) for key, value in state._metadata.items())
    return unwrapped


def buffer_names(module: Any) -> list[str]:
    """As `state_of` has them."""
    unwrap = unwrapper(module)
    return [without_hidden_steps(unwrap(name)) for name, _ in module.named_buffers(remove_duplicate=False)]


def parameter_names(modules: dict[str, Any]) -> dict[int, list[str]]:
    """All paths of each parameter, by its `id`."""
    names = collections.defaultdict(list)
    for path, module in modules.items():
        unwrap = unwrapper(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(join(path, without_hidden_steps(unwrap(name))))
    return names

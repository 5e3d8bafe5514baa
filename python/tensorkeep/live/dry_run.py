"""Asks a module's own `load_state_dict` what it would make of a state dict, and changes nothing.

For the length of the call, the module's tensors are stand-ins that have no contents, and `copy_` only takes notes.
"""

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..state import changes, objects
from .modules import is_lazy, without_hidden_steps

_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


@dataclass
class Outcome:
    missing: list[str]
    unexpected: list[str]
    copied_as_is: set[str] = field(default_factory=set)
    """The keys whose saved tensor goes unchanged into the live tensor of the same key, and nowhere else."""
    written: set[str] = field(default_factory=set)
    """The keys of the live tensors that anything is copied into."""
    renamed: dict[str, str] = field(default_factory=dict)
    """For a saved key, the other live key that it is copied to."""
    new_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By `id`, the parameters that it resizes."""


def has_own_loading(module: Any) -> bool:
    """Whether it may do more than copy each tensor to the one of the same name."""
    stock = torch.nn.Module

    def is_custom(part: Any) -> bool:
        return type(part)._load_from_state_dict is not stock._load_from_state_dict or any(map(vars(part).get, _HOOKS))

    return type(module).load_state_dict is not stock.load_state_dict or any(map(is_custom, module.modules()))


def load_leniently(module: Any, state: Any) -> Any:
    """With `strict=False`, unless the module's own method has no such argument."""
    parameters = inspect.signature(module.load_state_dict).parameters
    takes_it = "strict" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return module.load_state_dict(state, **({"strict": False} if takes_it else {}))


def needs_values(dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    """A module may decide by the values of a small tensor, or of a mask. Those keep their values in a dry run."""
    return math.prod(shape) <= (64 if dtype.is_floating_point or dtype in (torch.int8, torch.uint8) else 1 << 24)


def stand_in(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Its memory is never touched, so the system never provides it."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class _NotingCopies(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            self.copies.append(args[:2])
            return args[0]
        return func(*args, **(kwargs or {}))


def dry_run(module: Any, state: Any) -> Outcome | None:
    """`None` if the module raises even when it is lenient, or does not say what it lacks."""
    return _run(module, state, is_lenient=False) or _run(module, state, is_lenient=True)


def _run(module: Any, state: Any, is_lenient: bool) -> Outcome | None:
    given, mode = copy.copy(state), _NotingCopies()
    parameters = {name: one for name, one in module.named_parameters(remove_duplicate=False) if not is_lazy(one)}
    with _stand_ins(module), warnings.catch_warnings(action="ignore"):
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        targets = {without_hidden_steps(name): tensor for name, tensor in named}
        try:
            with mode:
                result = load_leniently(module, given) if is_lenient else module.load_state_dict(given)
        except Exception:
            return None
        now = dict(module.named_parameters(remove_duplicate=False))
    if is_lenient and not hasattr(result, "missing_keys"):
        return None
    outcome = Outcome(result.missing_keys, result.unexpected_keys) if is_lenient else Outcome([], [])
    resized = (name for name in parameters.keys() & now.keys() if parameters[name].shape != now[name].shape)
    outcome.new_shapes = {id(parameters[name]): tuple(now[name].shape) for name in resized}
    copies = {(id(target), id(source)) for target, source in mode.copies}
    direct = {key: (id(targets.get(key)), id(saved)) for key, saved in state.items()}
    involved = {one for pair in copies - set(direct.values()) for one in pair}
    outcome.copied_as_is = {key for key, pair in direct.items() if pair in copies and involved.isdisjoint(pair)}
    live_keys = {id(tensor): name for name, tensor in targets.items()}
    saved_keys = {id(saved): key for key, saved in state.items()}
    pairs = ((saved_keys.get(source), live_keys.get(target)) for target, source in copies)
    outcome.renamed = {old: new for old, new in pairs if old and new and old not in targets}
    written = {target for target, _ in copies}
    outcome.written = {name for name, tensor in targets.items() if id(tensor) in written}
    return outcome


def _copy_record(record: Any) -> Any:
    if isinstance(record, objects.CONTAINERS) or not objects.may_make(type(record)):
        return record
    twin = objects.make_empty(type(record))
    attributes = objects.attributes(record).items()
    objects.set_attributes(
        twin, {name: copy.copy(one) if type(one) in (dict, list, set) else one for name, one in attributes}
    )
    return twin


@contextlib.contextmanager
def _stand_ins(module: Any) -> Iterator[None]:
    before = [(part, dict(vars(part))) for part in module.modules()]
    made: dict[int, Any] = {}

    def replace(value: Any) -> Any:
        if (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout is torch.strided
            and not value.is_quantized
        ):
            if id(value) not in made:
                is_small = needs_values(value.dtype, value.shape) and not value.is_meta
                tensor = value.detach().cpu().clone() if is_small else stand_in(value.dtype, value.shape)
                is_parameter = type(value) is torch.nn.Parameter
                made[id(value)] = torch.nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
            return made[id(value)]
        if is_lazy(value):
            return type(value)(dtype=value.dtype, device="cpu")
        if changes.is_generator(value):
            return copy.deepcopy(value)
        is_own_record = changes.is_record_like(value) and (
            objects.is_setting(type(value)) or objects.is_of_script(value)
        )
        return _copy_record(value) if is_own_record and not isinstance(value, torch.nn.Module | tuple) else value

    try:
        for part, attributes in before:
            for name, value in attributes.items():
                if name in ("_parameters", "_buffers") and isinstance(value, dict):
                    vars(part)[name] = {key: replace(item) for key, item in value.items()}
                elif isinstance(value, dict | list | set) and type(value).__module__ in ("builtins", "collections"):
                    vars(part)[name] = copy.copy(value)
                else:
                    vars(part)[name] = replace(value)
            # What a module does with this is beyond all stand-ins, and has no bearing on what fits.
            vars(part)["set_extra_state"] = lambda state: None
        yield
    finally:
        for part, attributes in before:
            vars(part).clear()
            vars(part).update(attributes)

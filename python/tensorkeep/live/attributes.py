"""State that an object keeps outside its `state_dict`, such as a counter, a metric's running value or an optimizer.

What training has changed is saved if it is plain data, and is otherwise named in a warning.
"""

import contextlib
import copy
import functools
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ..state import changes, libraries, objects
from ..state.bulk import ATOMS
from ..state.changes import Baseline
from ..state.nodes import join
from . import frameworks, handles, modules, sharding
from .handles import Callback, is_a

_MAX_BYTES = 64 << 20
"""For each object. Attributes that hold more are more likely a cache than state, and would slow every save."""

_MAX_RESULT_BYTES = 4 << 20

_SMALL = 1 << 16
"""Of an attribute up to this size a copy is kept, for going back to a step at which it was unchanged."""

_MAX_DEPTH = 3

_OF_DEEPSPEED = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")
"""ZeRO stage 3 counts a layer's passes in these."""

_COMPLETE_LIBRARIES = frozenset(
    [
        "accelerate",
        "bitsandbytes",
        "datasets",
        "deepspeed",
        "diffusers",
        "flax",
        "keras",
        "lightning",
        "lightning_fabric",
        "peft",
        "pytorch_lightning",
        "sentence_transformers",
        "tensorkeep",
        "timm",
        "tokenizers",
        "torch",
        "torchao",
        "torchdata",
        "torchvision",
        "transformers",
        "trl",
    ]
)
"""Their state dicts hold all of their state. What else changes in their objects are caches and switches."""


def _is_of_library(obj: object) -> bool:
    return objects.library_of(obj) in _COMPLETE_LIBRARIES


@functools.cache
def _module_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


class Owner:
    """An object whose attributes are watched."""

    def __init__(self, obj: Any, path: str, is_under_fsdp1: bool) -> None:
        self._is_under_fsdp1 = is_under_fsdp1
        self.obj, self.path, self._is_module = obj, path, handles.is_module(obj)
        self.is_of_library = _is_of_library(obj)
        self.baseline = Baseline(self.entries(), self._ignored())
        compound = [] if self.is_of_library else self.baseline.compound()
        small = ((name, one, changes.size_as_data(one)) for name, one in compound if not _holds_results(one))
        self._copies = {name: _contents_of(one) for name, one, size in small if size is not None and size <= _SMALL}
        self.iterators = [
            name for name, one in compound if isinstance(one, Iterator) and not isinstance(one, io.IOBase)
        ]

    def _ignored(self) -> frozenset[str]:
        if self._is_module:
            return _module_attributes()
        return frozenset(["state", "param_groups", "defaults", "_opt_called"] if handles.is_optimizer(self.obj) else [])

    def entries(self) -> dict[str, Any]:
        own: dict[str, Any] = vars(self.obj) if self._is_module else objects.attributes(self.obj)
        transient = own.get("_non_persistent_buffers_set") if self._is_module else None
        buffers = own["_buffers"] if transient else {}
        return own | {name: buffers[name] for name in transient if name in buffers} if transient else own

    def changed(self) -> dict[str, Any]:
        entries = self.entries()
        return {name: entries[name] for name in self.baseline.changed(entries) if self._counts(name, entries[name])}

    def _counts(self, name: str, value: Any) -> bool:
        if name.endswith("_hooks") or (self._is_module and name in _OF_DEEPSPEED):
            return False
        # FSDP1 puts views of its flat parameter in the place of a layer's own.
        if self._is_under_fsdp1 and is_a(value, "torch", "Tensor"):
            return False
        if self.is_of_library and (name.startswith("_") or type(value) is bool):
            return False
        # Weight normalization and pruning compute such a tensor anew from parameters at each forward pass.
        is_derived = self._is_module and any(name + suffix in self.obj._parameters for suffix in ("_g", "_orig"))
        if is_derived or is_a(value, "torch.nn", "Parameter") or is_a(value, "torch.distributions", "Distribution"):
            return False
        if objects.is_code(value):
            # Libraries wrap methods all the time. A function in the place of another is the script's doing.
            return not self.is_of_library and objects.is_code(self.baseline.values.get(name)) and name != "step"
        if _holds_results(value):
            # A small one may be a recurrent state. A large one is kept for a loss, or for a look.
            size = changes.size_as_data(value)
            return not self.is_of_library and size is not None and size <= _MAX_RESULT_BYTES
        return True

    def cannot_save(self, changed: dict[str, Any]) -> str | None:
        """The name of an attribute that keeps all from being saved, since they may make sense only together."""
        total = 0
        for name, value in changed.items():
            size = changes.size_as_data(value)
            if size is None or (total := total + size) > _MAX_BYTES:
                return name
        return None

    def set(self, name: str, value: Any) -> None:
        if self._is_module and name in self.obj._buffers:
            self.obj._buffers[name] = value
        else:
            objects.set_attributes(self.obj, {name: value})

    def reset(self, names: Iterable[str]) -> None:
        """Gives attributes what they had at first, unless one that cannot be reset may depend on them."""
        first = {name: self.baseline.values.get(name, changes.MISSING) for name in names}
        if not all(type(one) in ATOMS or one is changes.MISSING or name in self._copies for name, one in first.items()):
            return
        for name, value in first.items():
            if value is changes.MISSING:
                with contextlib.suppress(AttributeError):
                    object.__delattr__(self.obj, name)
            else:
                refilled = {id(part): _refill(part, contents) for part, contents in self._copies.get(name, ())}
                self.set(name, refilled.get(id(value), value))


def _contents_of(value: Any) -> list[tuple[Any, Any]]:
    """Each container and array in some plain data, with a shallow copy of it."""
    if is_a(value, "torch", "Tensor"):
        return [(value, value.detach().clone())]
    if is_a(value, "numpy", "ndarray"):
        return [(value, value.copy())]
    if not changes.is_container_or_array(value):
        return []
    inner = [pair for item in (value.values() if isinstance(value, dict) else value) for pair in _contents_of(item)]
    return inner if isinstance(value, tuple) else [(value, copy.copy(value)), *inner]


def _refill(part: Any, contents: Any) -> Any:
    """In place, since others may refer to it. An array that cannot take its contents back gives way to a new one."""
    if is_a(part, "torch", "Tensor"):
        if part.shape != contents.shape or 0 in part.stride():
            return contents.clone()
        part.data.copy_(contents)
    elif is_a(part, "numpy", "ndarray"):
        if part.shape != contents.shape or not part.flags.writeable:
            return contents.copy()
        part[...] = contents
    else:
        part.clear()
        (part.update if isinstance(part, dict | set) else part.extend)(contents)
    return part


def _holds_results(value: Any) -> bool:
    """Whether it holds parameters, or results of a forward pass."""
    items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
    first = next(iter(items), None)
    return (
        first is not None
        and is_a(first, "torch", "Tensor")
        and bool(first.grad_fn or is_a(first, "torch.nn", "Parameter"))
    )


class Watched:
    """The owners within one registered object that has a state dict, and the stateful objects that they refer to."""

    def __init__(self, obj: Any, path: str, registered: set[int]) -> None:
        self.obj, self._registered = obj, registered
        self.owners: dict[str, Owner] = {}
        self._inner: dict[str, Any] = {}
        self._hidden_modules: dict[str, tuple[Any, object]] = {}
        self._seen: set[int] = set()
        self._is_under_fsdp1 = handles.is_module(obj) and sharding.has_fsdp1(obj)
        if handles.is_module(obj):
            unwrap, parts = modules.unwrapper(obj), list(obj.named_modules())
            self._seen.update(id(part) for _, part in parts)
            for name, part in parts:
                # A wrapper comes first, so that what it wraps takes its place.
                steps = modules.without_hidden_steps(f"{unwrap(name)}.").rstrip(".")
                self._add(part, join(path, steps) if steps else path, 0)
        elif not (_is_of_library(obj) or is_a(obj, "torch.utils.data", "DataLoader") or changes.is_generator(obj)):
            self._seen.add(id(obj))
            self._add(obj, path, 0)
        if keras_optimizer := frameworks.keras_optimizer_of(obj):
            self._inner[join(path, "optimizer")] = Callback(*keras_optimizer)

    def _add(self, obj: Any, path: str, depth: int) -> None:
        if frameworks.is_keras_layer(obj) or not objects.is_plain(type(obj)):
            return
        owner = self.owners[path] = Owner(obj, path, self._is_under_fsdp1)
        for name, value in owner.baseline.compound():
            if not (owner.is_of_library and name.startswith("_")):
                for rest, inner in changes.inner_objects(value):
                    self._add_inner(inner, join(path, name) + rest, depth + 1)

    def _add_inner(self, inner: Any, path: str, depth: int) -> None:
        if id(inner) in self._seen or id(inner) in self._registered or _is_data(inner):
            return
        self._seen.add(id(inner))
        if handles.is_module(inner):
            self._hidden_modules[path] = inner, _fingerprint_module(inner)
        elif _is_stateful(inner):
            self._inner[path] = inner
        elif depth <= _MAX_DEPTH and changes.is_record_like(inner) and not _is_foreign(inner):
            self._add(inner, path, depth)

    def stateful(self, changed: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """The inner optimizers, schedulers and generators. Those that are new are taken out of `changed`."""
        found = {path: obj for path, obj in self._inner.items() if id(obj) not in self._registered}
        for path, attributes in changed.items():
            for name in [name for name, value in attributes.items() if id(value) in self._registered]:
                del attributes[name]
            for name in [name for name in attributes if join(path, name) in found]:
                found[join(path, name)] = attributes.pop(name)
        return found

    def changed_modules(self) -> Iterator[str]:
        """Modules that are kept in a list, for example, so that no state dict has them."""
        hidden = (item for item in self._hidden_modules.items() if id(item[1][0]) not in self._registered)
        return (path for path, (module, before) in hidden if _fingerprint_module(module) != before)


def _is_data(obj: object) -> bool:
    return any(is_a(obj, "torch.utils.data", name) for name in ("DataLoader", "Dataset", "Sampler"))


def _is_foreign(obj: object) -> bool:
    library = objects.library_of(obj)
    return library in _COMPLETE_LIBRARIES or (library in sys.stdlib_module_names and not objects.is_setting(type(obj)))


def _is_stateful(obj: object) -> bool:
    is_known = handles.is_optimizer(obj) or is_a(obj, "torch.optim.lr_scheduler", "LRScheduler")
    is_known = is_known or changes.is_generator(obj) or is_a(obj, "torch", "GradScaler")
    return is_known or (not _is_of_library(obj) and handles.as_callback(obj) is not None)


def _fingerprint_module(module: Any) -> object:
    last = list(module.parameters())[-1:]
    return [
        changes.fingerprint(one.detach().flatten()[:64].cpu())
        for one in last
        if type(one).__name__ == "Parameter" and libraries.writable(one)
    ]

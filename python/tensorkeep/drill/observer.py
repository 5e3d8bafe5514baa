"""Takes digests of what a step depends on, so that a difference can be traced to its cause."""

import ctypes
import hashlib
import inspect
import itertools
import random
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from ..live import handles
from ..live.registered import Registry
from ..state import changes, libraries, objects
from .trial import Trial

_SAMPLE = 1 << 16
"""Of a large array, only so many bytes count. Training changes all of it."""

_STEPS_WITHOUT_SAVING = 200


class Observer:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.registries: weakref.WeakSet[Registry] = weakref.WeakSet()
        self.saved_by_trainer: list[Any] = []
        self.callbacks: list[Any] = []
        self._optimizer_steps = 0
        self._before: dict[str, str] = {}
        self._is_expecting = False

    def watch_torch(self) -> None:
        torch = sys.modules["torch"]
        torch.nn.modules.module.register_module_forward_pre_hook(self._note_forward)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(self._note_optimizer_step)

    def expect_step(self) -> None:
        self._before, self._is_expecting = {}, True

    def end_step(self) -> dict[str, dict[str, str]]:
        return {"before": self._before, "after": self._observe()}

    def _note_forward(self, module: Any, arguments: Any) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or not (self._is_expecting and torch.is_grad_enabled()):
            return
        # A global hook is not given the keyword arguments, but its caller has them.
        keywords = sys._getframe(1).f_locals.get("kwargs", {})
        if tensors := [one for one in (*arguments, *keywords.values()) if torch.is_tensor(one)]:
            self._is_expecting = False
            self._before |= self._observe() | {"data": digest(tensors)}

    def _note_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            return
        if self._before:
            self._before.setdefault(
                f"rate/{type(optimizer).__name__}", digest([one.get("lr") for one in optimizer.param_groups])
            )
        self._optimizer_steps += 1
        if not (self._trial.has_begun or self.registries) and self._optimizer_steps > _STEPS_WITHOUT_SAVING:
            self._trial.refuse(
                f"the script has taken {_STEPS_WITHOUT_SAVING} optimizer steps, and has no Checkpointer that saves",
                "drill needs a Checkpointer that ticks or saves, or a trainer that tensorkeep is attached to",
            )

    def _observe(self) -> dict[str, str]:
        observed = {"stream/Python": digest(random.getstate())}
        if numpy := sys.modules.get("numpy"):
            observed["stream/NumPy"] = digest(numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            observed["stream/torch"] = digest(torch.get_rng_state())
        saved_objects = self._saved_objects()
        models = [one for one in saved_objects if handles.is_module(one)]
        saved = set(
            map(id, [*saved_objects, *(part for one in models for part in [*one.modules(), *one.parameters()])])
        )
        weights = [_shapes_in(one) for model in models for one in _ways_to_list_weights(model)]
        for name, value in self._variables():
            if id(value) not in saved and (kind := _kind_of(value, saved, weights)):
                callback = handles.as_callback(value)
                observed[f"{kind}/{name}"] = digest(callback.save() if callback else value)
        return observed

    def _saved_objects(self) -> list[Any]:
        saved = [*self.saved_by_trainer, *self.callbacks]
        for registry in self.registries:
            saved += [*registry.survey().encoded_objects(), *(entry.obj for entry in registry.entries.values())]
        return saved

    def _variables(self) -> Iterator[tuple[str, Any]]:
        """The script's own, and the attributes of its own objects."""
        found: dict[str, Any] = {}
        for frame, _ in reversed(list(_frames())):
            found |= {**frame.f_globals, **frame.f_locals}
        found |= {type(one).__name__: one for one in self.callbacks}
        for name, value in found.items():
            if name.startswith("__"):
                continue
            yield name, value
            if objects.is_of_script(value) and changes.is_record_like(value) and not handles.is_module(value):
                yield from ((f"{name}.{inner}", item) for inner, item in objects.attributes(value).items())


def _frames() -> Iterator[tuple[Any, int]]:
    stack = traceback.walk_stack(inspect.currentframe())
    return (one for one in stack if not objects.is_library_file(one[0].f_code.co_filename))


def _ways_to_list_weights(model: Any) -> list[list[Any]]:
    parameters = list(model.parameters())
    layers = ([*one.parameters(recurse=False), *one.buffers(recurse=False)] for one in model.modules())
    return [parameters, [one for one in parameters if one.requires_grad], [one for own in layers for one in own]]


def _shapes_in(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [one.shape for one in itertools.islice(items, 10_000) if handles.is_a(one, "torch", "Tensor")]


def _kind_of(value: Any, saved: set[int], weights: list[list[Any]]) -> str | None:
    if changes.is_generator(value):
        return "generator"
    if type(value) in (bool, int, float) or handles.is_a(value, "torch", "Tensor"):
        return "variable"
    if shapes := _shapes_in(value):
        # A copy of the weights is a moving average or the best so far, and is lost with the process.
        return "unregistered" if shapes in weights else "variable"
    if objects.is_code(value) or type(value).__module__.startswith(("accelerate.", "tensorkeep.")):
        return None
    if handles.is_module(value):
        return "unregistered" if any(id(one) not in saved for one in value.parameters()) else None
    is_data = any(handles.is_a(value, "torch.utils.data", name) for name in ("DataLoader", "Dataset"))
    return "unregistered" if not is_data and handles.as_callback(value) else None


def digest(value: Any) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    waiting = [value]
    for item in waiting:
        if isinstance(item, dict | list | tuple) and len(waiting) < 100_000:
            waiting += item.values() if isinstance(item, dict) else item
        elif handles.is_a(item, "torch", "Tensor") or handles.is_a(item, "numpy", "ndarray"):
            hashed.update(_first_bytes(item))
        elif item is None or isinstance(item, int | float | str | bytes):
            hashed.update(repr(item).encode())
    return hashed.hexdigest()


def _first_bytes(value: Any) -> bytes:
    local = value.to_local() if libraries.is_dtensor(value) else value
    array = libraries.writable(local)
    span = next(array.read_blocks(), None) if array and array.size else None
    return ctypes.string_at(span[0], min(span[1], _SAMPLE)) if span else b""

"""Takes digests of what a step depends on, so that a difference can be traced to its cause."""

import ctypes
import hashlib
import inspect
import random
import sys
import sysconfig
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
        if tensors := [one for one in arguments if torch.is_tensor(one)]:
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
        saved = self._saved_ids()
        for name, value in self._variables():
            if id(value) not in saved and (kind := _kind_of(value, saved)):
                callback = handles.as_callback(value)
                observed[f"{kind}/{name}"] = digest(callback.save() if callback else value)
        return observed

    def _saved_ids(self) -> set[int]:
        saved = [*self.saved_by_trainer, *self.callbacks]
        for registry in self.registries:
            survey = registry.survey()
            saved += [*survey.stateful.values(), *(entry.obj for entry in registry.entries.values())]
        modules = [one for one in saved if handles.is_module(one)]
        return set(map(id, [*saved, *(part for one in modules for part in [*one.modules(), *one.parameters()])]))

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
            if _is_of_script(value) and changes.is_record_like(value) and not handles.is_module(value):
                yield from ((f"{name}.{inner}", item) for inner, item in objects.attributes(value).items())


def _is_library_file(path: str) -> bool:
    roots = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))
    return path.startswith((*roots, "<frozen", __file__.rpartition("drill")[0]))


def _frames() -> Iterator[tuple[Any, int]]:
    return (
        one for one in traceback.walk_stack(inspect.currentframe()) if not _is_library_file(one[0].f_code.co_filename)
    )


def _is_of_script(value: object) -> bool:
    path = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return path is not None and not _is_library_file(path)


def _kind_of(value: Any, saved: set[int]) -> str | None:
    if changes.is_generator(value):
        return "generator"
    if type(value) in (bool, int, float):
        return "variable"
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

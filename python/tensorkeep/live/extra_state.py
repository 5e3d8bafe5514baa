"""Saves and restores what the registered objects' state dicts leave out, or warns of it.

It is stored beside the random streams, so `load` and exports do not show it.
"""

import functools
import logging
from typing import TYPE_CHECKING, Any

from .._engine import Tagged
from ..state import changes, libraries
from ..state.decode import Deferred
from ..state.nodes import join, plain
from . import deepspeed, gradients, handles, settings
from .attributes import Owner, Watched
from .gradients import StepWatcher
from .settings import Switches

if TYPE_CHECKING:
    from .capture import Capturer
    from .merge import Merger

log = logging.getLogger("tensorkeep")


class ExtraState:
    """Of one object that has a state dict. It knows the object as it was when this was made."""

    def __init__(self, obj: Any, path: str, registered: set[int]) -> None:
        self.obj, self._path = obj, path
        self._watched = Watched(obj, path, registered)
        self._switches = Switches(obj) if handles.is_module(obj) else None
        self._steps = StepWatcher(obj) if handles.is_optimizer(obj) else None
        self._groups = len(obj.param_groups) if self._steps else 0
        self._chosen = self._first_chosen = settings.of(obj)
        """The settings that this script gave, and those with which the run began."""
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._steps:
            self._steps.close()

    def _warn(self, path: str, what: str, hint: str) -> None:
        """Once for each kind, which the hint tells."""
        if hint not in self._warned:
            self._warned.add(hint)
            log.warning("%s %s, so a resume may not be exact\nhint: %s", path, what, hint)

    def capture(self, state_node: Any, capturer: "Capturer") -> dict[str, Any]:
        """`state_node` is what has been captured of the state dict."""
        self._warn_of_switches()
        for what, hint in deepspeed.inexact(engine) if (engine := capturer.engines.get(self._path)) else ():
            self._warn(self._path, what, hint)
        changed = self._changed_attributes(state_node, capturer)
        inner = self._watched.stateful(changed)
        nodes = {
            "attributes": self._capture_attributes(changed, capturer),
            "inner": self._capture_inner(inner, capturer),
            "gradients": self._capture_gradients(capturer),
            "settings": capturer.encode(dict(self._first_chosen), self._path),
            "trainable": capturer.encode(self._switches.trainable(), self._path) if self._switches else None,
        }
        return {name: node for name, node in nodes.items() if node}

    def _warn_of_switches(self) -> None:
        again = "after a resume, have the script check ckpt.step and make that change again"
        if self._switches and (found := self._switches.first_unlike(self._switches.first_trainable)):
            self._warn(join(self._path, found[0]), "has changed its requires_grad, which is not restored", again)
        if self._switches and (layer := self._switches.first_in_own_mode(self.obj)):
            self._warn(join(self._path, layer), "is in evaluation mode now, which is not restored", again)
        if self._switches and (layer := self._switches.first_replaced()):
            self._warn(
                join(self._path, layer),
                "was replaced by another layer, which is not restored",
                f"{again}, before restore()",
            )
        if self._switches and (attribute := self._switches.first_changed_on_parameter()):
            self._warn(join(self._path, attribute), "has changed, and is not saved", "keep it in a buffer")
        for path in (join(path, name) for path, one in self._watched.owners.items() for name in one.iterators):
            self._warn(path, "is an iterator, whose position is not saved", "count with a number, or use Batches")
        if self._steps and len(self.obj.param_groups) > self._groups:
            hint = "at a resume, call add_param_group again before restore(); or make all groups at the start"
            self._warn(self._path, "has gained a parameter group, which a restore cannot add", hint)
        for path in self._watched.changed_modules():
            self._warn(path, "is a module that changes, and is in no state dict", "register it")

    def _changed_attributes(self, state_node: Any, capturer: "Capturer") -> dict[str, dict[str, Any]]:
        owners = self._watched.owners
        # A plain object that is registered too is saved as that.
        unsaved = (path for path, one in owners.items() if one.obj is self.obj or not capturer.is_in_tree(one.obj))
        changed = {path: found for path in unsaved if (found := owners[path].changed())}
        if not changed:
            return {}
        keys = plain(state_node) if type(plain(state_node)) is dict else ()
        in_state_dict = {join(self._path, key.lstrip("_")) for key in keys if isinstance(key, str)}

        def is_saved(path: str, name: str) -> bool:
            value = changed[path][name]
            if capturer.is_in_tree(value) and owners[path].baseline.values.get(name) is value:
                return True
            below = path.removeprefix(self._path).lstrip("/").replace("/", ".")
            return join(self._path, f"{below}.{name}" if below else name.lstrip("_")) in in_state_dict or (
                join(self._path, below.partition(".")[0].lstrip("_")) in in_state_dict
            )

        return {path: {n: v for n, v in found.items() if not is_saved(path, n)} for path, found in changed.items()}

    def _capture_attributes(self, changed: dict[str, dict[str, Any]], capturer: "Capturer") -> dict[str, Any]:
        nodes = {}
        for path, found in changed.items():
            owner = self._watched.owners[path]
            if name := owner.cannot_save(found):
                # Any other object may well have it in its state dict, under another name.
                may_be_saved = not handles.is_module(self.obj) and changes.size_as_data(found[name]) is not None
                if not (owner.is_of_library or may_be_saved):
                    hint = "if training depends on it, put it into the state dict, or register it"
                    self._warn(join(path, name), "has changed, and is not saved", hint)
            elif found:
                # What was changed in place is restored in place, since others may refer to it.
                is_same = {name: owner.baseline.values.get(name, changes.MISSING) is one for name, one in found.items()}
                nodes[path] = {
                    name: (capturer.encode(one, join(path, name)), is_same[name]) for name, one in found.items()
                }
        return nodes

    def _capture_inner(self, inner: dict[str, Any], capturer: "Capturer") -> dict[str, Any]:
        nodes = {}
        for path, obj in inner.items():
            try:
                if handles.as_callback(obj) and not capturer.is_in_tree(obj):
                    nodes[path] = capturer.capture(obj, path)
            except Exception as error:
                cause = str(error).partition("\n")[0] or type(error).__name__
                self._warn(path, f"is not saved ({cause})", "have its state hold only tensors and plain values")
        return nodes

    def _capture_gradients(self, capturer: "Capturer") -> Any:
        pending = self._steps.pending() if self._steps else {}
        if any(libraries.is_dtensor(one) for one in pending.values()):
            self._warn(self._path, "has sharded gradients that are not saved", "tick only after an optimizer's step")
            return None
        if pending and getattr(getattr(self.obj, "gradient_state", None), "num_steps", 1) > 1:
            hint = "use tensorkeep.integrations.accelerate.checkpointer, or tick only when accelerator.sync_gradients"
            self._warn(self._path, "is in the middle of Accelerate's accumulation, whose count is not saved", hint)
        return {index: capturer.encode(one.detach(), self._path) for index, one in pending.items()}

    def plan(self, saved: dict[str, Any] | None, merger: "Merger") -> Deferred:
        """What this returns runs after the object has loaded its state dict, and gives the warnings."""
        owners = self._watched.owners.items() if saved is not None else ()
        has_record, saved = saved is not None, saved or {}
        steps = [self._plan_attributes(one, saved.get("attributes", {}).get(path, {}), merger) for path, one in owners]
        inner = self._watched.stateful({})
        for path, node in saved.get("inner", {}).items():
            if path in inner:
                steps.append(self._plan_inner(inner[path], node, path, merger))
        pending = merger.plan(saved.get("gradients", {}), self._path)
        chosen_before, trainable = (merger.plan(saved.get(name), self._path) for name in ("settings", "trainable"))

        def load() -> list[str]:
            for step in steps:
                step()
            warnings = [self._check_settings(chosen_before()), self._check_trainable(trainable())]
            # After going back to an earlier step, gradients that came later must go.
            is_stale = has_record and self._steps and self._steps.pending()
            if ((restored := pending()) or is_stale) and not gradients.restore(self.obj, restored):
                warnings.append(f"the pending gradients of {self._path} do not fit its parameters, and are left out")
            return list(filter(None, warnings))

        return load

    def _plan_attributes(self, owner: Owner, saved: dict[str, Any], merger: "Merger") -> Deferred:
        values, entries = {}, owner.entries()
        for name, (node, is_in_place) in saved.items():
            where = join(owner.path, name)
            has_place = is_in_place and name in entries
            values[name] = merger.merge(entries[name], node, where) if has_place else merger.plan(node, where)
        # After going back to an earlier step, what changed only later must be as it was at first.
        merger.beforehand.append(functools.partial(owner.reset, owner.changed().keys() - values.keys()))

        def load() -> None:
            for name, value in values.items():
                owner.set(name, value())

        return load

    def _plan_inner(self, inner: Any, node: Tagged, path: str, merger: "Merger") -> Deferred:
        """Loading gives an optimizer new groups and a new state. A wrapper that shared the old ones must get those."""
        own = vars(self.obj) if handles.is_optimizer(inner) else {}
        shared = [name for name in ("param_groups", "state") if name in own and own[name] is getattr(inner, name)]
        load = merger.merge(inner, node, path)
        return functools.partial(_load_and_share, load, inner, own, shared)

    def _check_settings(self, chosen_before: dict[str, Any] | None) -> str | None:
        if chosen_before is None:
            # Without a record, only a rate that no scheduler has changed tells what the run began with.
            chosen_before = {name: one for name, one in settings.of(self.obj).items() if name.split()[0] == "lr"}
        self._first_chosen = self._chosen | chosen_before
        return settings.describe_overridden(self._path, self.obj, self._chosen, chosen_before)

    def _check_trainable(self, saved: bytes | None) -> str | None:
        if not (self._switches and saved and (found := self._switches.first_unlike(saved))):
            return None
        return (
            f"{join(self._path, found[0])} had requires_grad={found[1]}, but this script's {not found[1]} is used\n"
            "hint: if training had changed it, set it again after restore()"
        )


def _load_and_share(load: Deferred, inner: Any, own: dict[str, Any], shared: list[str]) -> None:
    load()
    own.update({name: getattr(inner, name) for name in shared})

"""Restores a checkpoint into the registered objects: plan and check everything, read, and only then load."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Self

from .._engine import Reader
from ..errors import Mismatch, Unsupported
from ..state.decode import Decoder, Deferred
from ..state.nodes import holds_tensors, plain, tags_around
from ..state.recursion import with_room
from . import dcp_layouts, handles, placement, rng
from .extra_state import ExtraState
from .handles import Global
from .merge import ABSENT, Merger
from .mismatches import Mismatches
from .module_loading import WEIGHTS_KEYS
from .registered import Registry

log = logging.getLogger("tensorkeep")


class Loader:
    """Loads one checkpoint after another until one is intact, and then tells what it left out.

    Tensors are read straight into live memory, so damage found half-way leaves that half overwritten. The next
    checkpoint puts it right if it is sure to overwrite the same. If not, or with `check_first`, all is read twice.
    """

    def __init__(
        self,
        registry: Registry,
        check_other_ranks: Callable[[], None],
        only: list[str] | None,
        strict: bool,
        *,
        check_first: bool = False,
        starts_anew: bool = False,
    ) -> None:
        self._registry, self._only, self._strict = registry, only, strict
        self._check_other_ranks = check_other_ranks
        """Raises if another rank has failed. It is called before each change to live objects."""
        self._check_first, self._starts_anew = check_first or not strict, starts_anew
        self.extras: dict[Any, Any] = {}
        self.missing: list[str] = []
        self.unexpected: list[str] = []

    @with_room
    def __call__(self, reader: Reader) -> Self:
        registry, label = self._registry, reader.label()
        names = self._only if self._only is not None else list(registry.entries)
        if self._starts_anew and self._only is None:
            names = [name for name in names if registry.is_modules(name)]
        merger = Merger(reader, registry.allow_pickle, registry.parameter_names)
        merger.ranks_differ, merger.starts_anew = reader.ranks() != registry.ranks, self._starts_anew
        tree, resume_node = (reader.tree(), reader.resume()) if merger.ranks_differ else reader.of_rank(registry.rank)
        merger.is_from_dcp = type(resume_node) is dict and dcp_layouts.WHOLE in resume_node
        if merger.is_from_dcp and type(tree) is dict:
            tree = dcp_layouts.entries_for(tree, {name: entry.obj for name, entry in registry.entries.items()})
        saved = self._entries_of(tree, names)
        extra_node = resume_node.pop("extra_state", None) if type(resume_node) is dict else None
        mismatches, steps, warnings = self._plan(merger, saved, names)
        if mismatches.nothing_fits() and (mismatches.lines or (self._starts_anew and not warnings)):
            hint = f"it holds {_abridged(list(saved))}; register objects by those names, or use only=[...]"
            hint = mismatches.hint if "PEFT" in mismatches.hint else hint
            raise Mismatch(f"cannot restore from {label}: nothing in it fits{mismatches.describe()}\nhint: {hint}")
        if mismatches.lines and self._strict:
            hint = mismatches.hint or "restore(strict=False) loads the rest"
            raise Mismatch(f"cannot restore from {label}{mismatches.describe()}\nhint: {hint}")
        extra_steps = self._plan_extra_states(merger, registry.extra_states, extra_node, steps, mismatches)
        placement.settle(merger.offers, merger)

        values = Decoder(reader, "cpu", registry.allow_pickle)
        resume = values.plan(resume_node, "")() or {}
        extras, unregistered = self._plan_extras(values, saved, resume.get("extras"))
        values.read()
        if self._check_first or merger.fills_attributes or any(registry.entries[name].optional for name in steps):
            merger.check()
        self._check_other_ranks()
        for prepare in merger.beforehand:
            prepare()
        merger.read()
        self._check_other_ranks()

        self.missing, self.unexpected = mismatches.missing, mismatches.unexpected + unregistered
        self.extras = {name: extra() for name, extra in extras.items()}
        # A module may replace its parameters as it loads, and its optimizer must get the new ones.
        for name in sorted(steps, key=lambda name: not handles.is_module(registry.entries[name].obj)):
            self._apply(name, steps[name], label)
        for extra_step in extra_steps:
            warnings += extra_step()
        for finish in merger.afterwards:
            finish()
        if registry.with_rng and "rng" in resume and not self._starts_anew:
            if merger.ranks_differ:
                merger.afresh.append("the random streams")
            else:
                rng.restore(resume["rng"])
        if merger.afresh:
            warnings.append(
                f"the number of ranks was {reader.ranks()} and is {registry.ranks} now, "
                f"so this per-rank state is not restored: {', '.join(merger.afresh)}"
            )
        if mismatches.lines:
            warnings.append(f"not everything was restored{mismatches.describe()}")
        if unregistered:
            warnings.append(f"it holds {_abridged(unregistered)}, which no registered object takes")
        for warning in warnings:
            log.warning("%s: %s", label, warning)
        return self

    def _entries_of(self, tree: Any, names: list[str]) -> dict[Any, Any]:
        """The saved entries, by the registered names. Other savers have their own names, or only a bare state dict."""
        entries = plain(tree) if type(plain(tree)) is dict else {}
        if any("state" in tags_around(node) for node in entries.values()):
            return entries
        registered = self._registry.entries
        aliases = {f"{name}_state_dict": name for name in names if name not in entries}
        entries = {aliases.get(key, key): node for key, node in entries.items()}
        lacking = [name for name in names if type(plain(entries.get(name))) is not dict]
        lacking = [name for name in lacking if handles.is_module(registered[name].obj)]
        if len(lacking) != 1:
            return entries
        usual = (key for key in WEIGHTS_KEYS if key not in registered and type(plain(entries.get(key))) is dict)
        if key := next(usual, None):
            return {lacking[0] if name == key else name: node for name, node in entries.items()}
        return {names[0]: tree} if len(names) == 1 and holds_tensors(tree) else entries

    def _plan(
        self, merger: Merger, saved: dict[Any, Any], names: list[str]
    ) -> tuple[Mismatches, dict[str, Deferred], list[str]]:
        mismatches, steps, warnings = Mismatches(), {}, []
        # Optional ones come last, so that one that is given up has taken nothing from the others.
        # Optimizers come after modules, which may rename their parameters.
        entries = self._registry.entries
        for name in sorted(names, key=lambda name: (entries[name].optional, handles.is_optimizer(entries[name].obj))):
            obj, optional, _ = self._registry.entries[name]
            if optional:
                _run_checks(merger, mismatches)
            merger.mismatches, undo = Mismatches(), merger.undo_point()
            try:
                step = self._plan_one(merger, obj, saved, name)
            except Unsupported as error:
                if not optional:
                    raise
                step = merger.refuse(obj, name, str(error))
            if optional:
                merger.run_checks()
            if optional and merger.mismatches.lines and (self._strict or name not in saved):
                warnings.append(f"the optional {name!r} is left as it is{merger.mismatches.describe()}")
                mismatches.missing.append(name)
                undo()
            else:
                mismatches.add(merger.mismatches)
                steps[name] = step
        _run_checks(merger, mismatches)
        return mismatches, {name: steps[name] for name in names if name in steps}, warnings

    def _plan_one(self, merger: Merger, obj: Any, saved: dict[Any, Any], name: str) -> Deferred:
        if name not in saved:
            return merger.refuse(obj, name, "not in the checkpoint")
        if merger.starts_afresh(saved[name], name, self._registry.entries[name].per_rank):
            return lambda: None
        if not isinstance(obj, Global):
            return merger.merge_registered(obj, saved[name], name)
        value = merger.merge(obj.namespace.get(obj.name, ABSENT), saved[name], name)
        merger.mismatches.count_object()
        return lambda: obj.namespace.update({obj.name: value()})

    def _plan_extra_states(
        self, merger: Merger, live: dict[str, ExtraState], node: Any, steps: dict[str, Deferred], mismatches: Mismatches
    ) -> list[Deferred]:
        """It belongs to a point in training, so a new run that only starts from the weights does not take it."""
        if self._starts_anew:
            return []
        saved = plain(node) or {}
        if merger.ranks_differ and node is not None:
            first = saved[0] if type(saved) is list else saved
            is_lost = (path for path, parts in first.items() if parts.keys() - {"settings", "trainable"})
            merger.afresh += [f"what {path} holds outside its state dict" for path in is_lost]
            saved = {}
        planned = []
        for path, extra in live.items():
            is_restored = any(path == name or path.startswith(f"{name}/") for name in steps)
            if is_restored and not any(one == path or one.startswith(f"{path}/") for one in mismatches.missing):
                merger.mismatches = Mismatches()
                planned.append(extra.plan(saved.get(path), merger))
                if merger.mismatches.lines:
                    lines = merger.mismatches.describe()
                    planned.append(functools.partial(list, [f"not everything in {path} was restored{lines}"]))
        return planned

    def _plan_extras(
        self, values: Decoder, saved: dict[Any, Any], meant: list[str] | None
    ) -> tuple[dict[Any, Deferred], list[str]]:
        """`meant` is what a `Checkpointer` saved as extras. In what others saved, all plain values count as such."""
        if self._starts_anew:
            # They tell how far another run got, and would pass for this one's.
            return {}, []
        extras, unregistered = {}, []
        for key_node, node in saved.items():
            name = values.plan(key_node, "")()
            is_meant = name in meant if meant is not None else not holds_tensors(node)
            is_registered = name in self._registry.entries or name in self._registry.processors
            if is_registered or (self._only is not None and not is_meant):
                continue
            try:
                extras[name] = values.plan(node, str(name))
            except Unsupported:
                if meant is not None and is_meant:
                    raise
                is_meant = False
            if not is_meant:
                unregistered.append(str(name))
        return extras, unregistered

    def _apply(self, name: str, step: Deferred, label: str) -> None:
        try:
            step()
        except Exception as error:
            if not self._registry.entries[name].optional or isinstance(error, MemoryError):
                error.add_note(f"while restoring {name!r} from {label}; the registered objects are partly restored")
                raise
            log.warning("%s: the optional %r failed to load: %s: %s", label, name, type(error).__name__, error)
            self.missing.append(name)


def _run_checks(merger: Merger, mismatches: Mismatches) -> None:
    merger.mismatches = Mismatches()
    merger.run_checks()
    mismatches.add(merger.mismatches)


def _abridged(names: list[Any]) -> str:
    shown = ", ".join(map(repr, names[:8])) or "no named entries"
    return shown + (f" and {len(names) - 8} more" if len(names) > 8 else "")

"""The objects that a `Checkpointer` saves and restores."""

import contextlib
import enum
import itertools
import logging
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from .. import arguments
from ..errors import Invalid, NameTaken, NotFound, Unsupported
from ..state import libraries, objects
from . import frameworks, handles, modules, pretrained, rng
from .capture import Capturer
from .extra_state import ExtraState
from .handles import Callback, Global
from .merge import is_array

_STATE_DICT_KEYS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"})
"""Those of torch's optimizers, schedulers and `GradScaler`."""


class Entry(NamedTuple):
    obj: Any
    optional: bool
    per_rank: bool


class Registry:
    def __init__(self, with_rng: bool, allow_pickle: bool, rank: int = 0, ranks: int = 1) -> None:
        self.rank, self.ranks = rank, ranks
        self.with_rng, self.allow_pickle = with_rng, allow_pickle
        self.entries: dict[str, Entry] = {}
        self.processors: dict[str, pretrained.ProcessorFiles] = {}
        self.extra_states: dict[str, ExtraState] = {}
        self._registered: set[int] = set()
        """The ids of the objects that are saved by their own state dicts, and of their parts."""
        self._has_begun = False
        self._folders = pretrained.Folders()

    def add(self, name: str, obj: object, optional: bool, per_rank: bool) -> None:
        if not arguments.text("an object's name", name):
            raise Invalid('an object\'s name is empty\nhint: give one such as "model"')
        if name in self.entries or name in self.processors:
            raise NameTaken(f"{name!r} is registered already\nhint: give each object a name of its own")
        if pretrained.is_processor(obj):
            self.processors[name] = pretrained.ProcessorFiles(obj)
            return
        if handles.is_a(obj, "torch.utils.data", "DataLoader") and not handles.as_callback(obj):
            raise Unsupported(
                f"cannot register {name!r}: a DataLoader does not know how far it has been read\n"
                "hint: register and iterate tensorkeep.Batches(loader)"
            )
        if isinstance(obj, dict) and any(obj.keys() >= keys for keys in _STATE_DICT_KEYS):
            raise Unsupported(
                f"cannot register {name!r}: it is a state dict, a copy that training will not change\n"
                "hint: register the optimizer or scheduler itself, without calling state_dict()"
            )
        if not (isinstance(obj, Global) or _can_change(obj)):
            raise Unsupported(
                f"cannot register {name!r}: this {type(obj).__name__} cannot be restored in place\n"
                'hint: put it in a dict and register that, or use Global("name") or Callback(save, load)'
            )
        # What could never be saved is better refused now than at the first save.
        survey = Capturer(self.allow_pickle, self.ranks, survey=True)
        survey.capture(obj, name, per_rank)
        self.entries[name] = Entry(obj, bool(optional), bool(per_rank))
        self._watch(survey.stateful)
        _warn_of_streams(survey.stateful)

    def _watch(self, stateful: dict[str, Any]) -> dict[str, ExtraState]:
        """Begins to watch those of the objects that are new."""
        watched = {path: obj for path, obj in stateful.items() if not isinstance(obj, Callback)}
        known = self.extra_states
        new = {path: obj for path, obj in watched.items() if path not in known or known[path].obj is not obj}
        for obj in new.values():
            self._registered.update(map(id, obj.modules() if handles.is_module(obj) else [obj]))
        for path, obj in new.items():
            if path in known:
                known[path].close()
            known[path] = ExtraState(obj, path, self._registered)
        return {path: known[path] for path in watched}

    def begin_restore(self) -> None:
        """What the script has changed before its first restore is its own doing, and not that of training."""
        if not self._has_begun:
            self.close()
        self._has_begun = True
        # What cannot be saved may yet be restored into.
        with contextlib.suppress(Unsupported):
            self._watch(self.survey().stateful)

    def note_training(self) -> None:
        self._has_begun = True

    def close(self) -> None:
        while self.extra_states:
            self.extra_states.popitem()[1].close()

    def known(self, names: list[str]) -> list[str]:
        if not names:
            raise Invalid("only= is empty, so nothing would be restored\nhint: name an object, or leave it out")
        names = [name for name in names if name not in self.processors]
        for name in (name for name in names if name not in self.entries):
            raise NotFound(f"{name!r} is not registered\nhint: the registered names are {list(self.entries)}")
        return names

    def is_modules(self, name: str) -> bool:
        """Whether the entry is a module, or a container of nothing but modules."""
        obj = self.entries[name].obj
        return _is_modules(obj.namespace.get(obj.name) if isinstance(obj, Global) else obj)

    def capture(self, extras: Mapping[str, Any]) -> tuple[Any, Capturer]:
        """The state as the engine takes it, and the encoder that lends its tensors."""
        if not isinstance(extras, Mapping):
            shown = arguments.shown(extras)
            raise Invalid(f'extras is {shown}, which is not a dict\nhint: name each value, as in {{"epoch": 3}}')
        for name in (name for name in arguments.texts("the names of extras", extras) if name in self.entries):
            raise NameTaken(f"the extra {name!r} has the name of a registered object\nhint: rename it")
        capturer = Capturer(self.allow_pickle, self.ranks)
        tree = {name: capturer.capture(one.obj, name, one.per_rank) for name, one in self.entries.items()}
        tree |= {name: capturer.encode(value, name) for name, value in extras.items()}
        capturer.end_tree()
        self._has_begun = True
        watched = self._watch(dict(capturer.stateful))
        found = {path: one.capture(capturer.state_nodes[path], capturer) for path, one in watched.items()}
        resume = {"extra_state": capturer.own(found)} if found else {}
        resume |= {"folders": capturer.encode(folders, "")} if (folders := self._describe_folders(capturer)) else {}
        capturer.name_parameters()
        # Last, since asking an object for its state may draw from the streams.
        resume |= {"rng": capturer.own(capturer.encode(rng.capture(), ""))} if self.with_rng else {}
        return capturer.finish(tree, {"extras": capturer.encode(list(extras), "")} | resume), capturer

    def _describe_folders(self, capturer: Capturer) -> dict[str, pretrained.Folder]:
        folders = {
            path: self._folders.of(path, capturer.modules[path], state) for path, state in capturer.pretrained.items()
        }
        processors = list(self.processors.values()) if folders else []
        shared: pretrained.Folder = {name: data for one in processors for name, data in one.files().items()}
        return {path: shared | folder for path, folder in folders.items() if folder}

    def survey(self) -> Capturer:
        capturer = Capturer(self.allow_pickle, self.ranks, survey=True)
        for name, entry in self.entries.items():
            capturer.capture(entry.obj, name)
        return capturer

    def parameter_names(self) -> dict[int, list[str]]:
        return modules.parameter_names(self.survey().modules)

    def estimate_size(self) -> int:
        """The bytes of the arrays that can be seen without asking any object for its state."""
        survey = self.survey()
        held = [itertools.chain(module.parameters(), module.buffers()) for module in survey.modules.values()]
        states = (state for optimizer, _ in survey.optimizers for state in getattr(optimizer, "state", {}).values())
        held += [itertools.chain(state.values()) for state in states if isinstance(state, dict)]
        arrays = [*survey.arrays, *filter(None, map(libraries.writable, itertools.chain(*held)))]
        sizes = {array.identity() or id(array): array.size for array in arrays}
        return sum(sizes.values())


def _warn_of_streams(stateful: dict[str, Any]) -> None:
    for path, obj in stateful.items():
        is_loader = handles.is_a(obj, "torch.utils.data", "DataLoader")
        if (
            "datasets" in sys.modules
            and "torch" in sys.modules
            and (is_loader or objects.library_of(obj) == "datasets")
        ):
            from ..batches.reach import why_state_is_incomplete

            if cause := why_state_is_incomplete(obj.dataset if is_loader else obj):
                hint = "register and iterate tensorkeep.Batches(loader) instead"
                logging.getLogger("tensorkeep").warning("%s cannot resume exactly: %s\nhint: %s", path, cause, hint)


def _can_change(obj: object) -> bool:
    if isinstance(obj, tuple):
        return all(map(_can_change, obj))
    if handles.as_callback(obj) or is_array(obj) or isinstance(obj, bytearray):
        return True
    is_value = objects.is_code(obj) or isinstance(obj, enum.Enum | PurePath)
    return objects.is_plain(type(obj)) and not is_value


def _is_modules(obj: object) -> bool:
    items = list(obj.values()) if isinstance(obj, dict) else obj if isinstance(obj, list | tuple) else []
    return handles.is_module(obj) or frameworks.is_model(obj) or (bool(items) and all(map(_is_modules, items)))

"""Turns the calls of hooked functions, and what the script then does to its files, into records."""

import collections
import dataclasses
import functools
import json
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .. import _engine, arguments, lineage_link, process
from ..points import Points
from ..records import Checkpoint, checkpoint_from
from . import models, origins, targets
from .hook import Use
from .targets import OpenFile

log = logging.getLogger("tensorkeep")


@dataclass
class Event:
    """A save or load that is about to be recorded. `on_save` and `on_load` may change any field.

    Example:
        with tensorkeep.track("legacy", store=store, on_save=lambda event: event.tags.append("candidate")):
            torch.save(model.state_dict(), "model.pt")
        assert store.get("legacy").tags == ["candidate"]
    """

    path: str
    """The file or folder."""
    framework: str | None
    """The library that saves or loads it, such as `"torch"`."""
    name: str | None
    """The checkpoint's name."""
    step: int | None
    """The checkpoint's step."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's metrics."""
    tags: list[str] = field(default_factory=list)
    """Tags for the checkpoint, in addition to the run's."""


Listener: TypeAlias = Callable[[Event], object]


@dataclass(frozen=True)
class Filters:
    include: _engine.Globs | None
    exclude: _engine.Globs | None
    frameworks: list[str] | None

    def admit(self, use: Use, path: str | None) -> bool:
        return self._pass(use, path) and not (
            path and any(is_pointer(path) for is_pointer in lineage_link.pointer_tests)
        )

    def _pass(self, use: Use, path: str | None) -> bool:
        if self.frameworks is not None and not use.copy_of and use.framework not in self.frameworks:
            return False
        if path and self.exclude and self.exclude.matches(os.path.abspath(use.url or path)):
            return False
        if path and self.include is not None:
            return self.include.matches(os.path.abspath(use.url or path))
        if use.framework == "numpy":
            return self.frameworks is not None
        return models.is_model(use.obj, path) if use.is_model is None else use.is_model


@dataclass
class _Unfinished:
    """A save into a file that is still open."""

    file: OpenFile
    path: str
    record: Callable[[str], None]


class Recorder:
    def __init__(self, tracker: _engine.Tracker, filters: Filters, on_save: Listener | None, on_load: Listener | None):
        self.tracker, self.points = tracker, Points(tracker.recorder())
        self.has_joined = False
        """Whether another process has started the attempt."""
        self._filters, self._on_save, self._on_load = filters, on_save, on_load
        self._unfinished: list[_Unfinished] = []
        # A file that the filters refuse under its temporary name may pass under its final one.
        self._refused: collections.OrderedDict[str, Use] = collections.OrderedDict()
        self._renamed: list[tuple[str, str, Use]] = []
        self._reported_buffer = False
        self._noted_versions: dict[str, str] = {}
        self._lock = threading.RLock()

    def after_fork(self, tracker: _engine.Tracker) -> None:
        self.tracker, self._lock, self._unfinished, self._renamed = tracker, threading.RLock(), [], []
        self.points = Points(tracker.recorder())

    def log(self, metrics: arguments.Metrics, step: int | None) -> None:
        """The ranks of a launched job share one attempt, and would overwrite each other's values."""
        if self.has_joined and os.environ.get("RANK", "0") != "0":
            return
        if self.points.unread or not self.points.recorder.quick_log(metrics, step):
            self.points.log(metrics, step)

    def loaded(self, use: Use) -> None:
        path = targets.path_of(use.target)
        if path is None or not self._filters.admit(use, path):
            return
        if (parts := self._describe(use, path, self._on_load)) is not None:
            self.note_versions()
            self.note_origin(use.obj, self.tracker.loaded(path, parts))

    def note_origin(self, obj: object, ticket: int) -> None:
        origins.remember(obj, functools.partial(_look_up, self.tracker, ticket))

    def saved(self, use: Use) -> None:
        path = targets.path_of(use.target)
        if not self._filters.admit(use, path):
            self._remember_refused(path, use)
        elif path is None:
            if not self._reported_buffer:
                self._reported_buffer = True
                log.warning(
                    "a model was saved into a %s, which cannot be tracked\nhint: save it to a file",
                    type(use.target).__name__,
                )
        elif (parts := self._describe(use, path, self._on_save)) is not None:
            self.points.catch_up(wait=True)
            descriptor = targets.descriptor_of(use.target)
            self.note_versions()
            if use.copy_of:
                self.tracker.copied(use.copy_of, path, parts)
            elif descriptor is None:
                self.tracker.saved(path, parts)
            else:
                file = OpenFile(use.target, descriptor)
                self._await_closing(
                    _Unfinished(file, os.path.abspath(path), lambda final: self.tracker.saved(final, parts))
                )

    def note_versions(self) -> None:
        """Tracking often begins before the script imports its libraries."""
        if (versions := process.versions()) != self._noted_versions:
            self._noted_versions = versions
            self.tracker.note_versions(versions)

    def will_copy(self, source: object, destination: object) -> list[Use]:
        """The saves that the copy will make: one for each saved file or folder at or under `source`."""
        old, new = targets.path_of(source), targets.path_of(destination)
        if old is None or new is None:
            return []
        old, new = os.path.abspath(old), os.path.abspath(new)
        if os.path.isfile(old) and os.path.isdir(new):
            new = os.path.join(new, os.path.basename(old))
        self.catch_up(lambda save: _is_under(save.path, old))
        saved = [old] if self.tracker.is_weights_of_folder(old) else self.tracker.saved_in(old)
        copies = [Use(new + path.removeprefix(old), None, None, is_model=True, copy_of=path) for path in saved]
        with self._lock:
            # What the filters refused may pass under its new name.
            if not copies and (refused := self._refused.get(old)) and refused.is_model:
                copies.append(dataclasses.replace(refused, target=new))
        for use in copies:
            self.will_save(use.target)
        return copies

    def _remember_refused(self, path: str | None, use: Use) -> None:
        if path:
            use.is_model = models.is_model(use.obj, None) if use.is_model is None else use.is_model
            use.step, use.obj, use.target = use.step or models.step_of(use.obj), None, None
            with self._lock:
                self._refused[os.path.abspath(path)] = use
                if len(self._refused) > 64:
                    self._refused.popitem(last=False)

    def save_failed(self, target: object) -> None:
        if (path := targets.path_of(target)) is not None:
            with self._lock:
                self._unfinished = [one for one in self._unfinished if not one.file.is_at(path)]

    def _describe(self, use: Use, path: str, listener: Listener | None) -> "_engine._Used | None":
        """What the tracker takes besides the path, unless `listener` turns the event down."""
        path = os.path.abspath(path)
        name, step = os.path.basename(path), models.step_of(use.obj) if use.step is None else use.step
        event = Event(use.url or path, use.framework, use.name or name, step, dict(use.metrics))
        if listener and listener(event) is False:
            return None
        details: _engine._Details = (
            arguments.optional_count("step", event.step),
            None if event.name == name else arguments.optional_text("name", event.name),
            arguments.metrics(event.metrics),
            [],
            arguments.optional_text("framework", event.framework),
        )
        place = None if event.path == path else os.fspath(event.path)
        return use.files, use.whole, place, details, arguments.texts("tags", event.tags)

    def _await_closing(self, save: _Unfinished) -> None:
        with self._lock:
            # Several dumps into one file are one save.
            others = [one for one in self._unfinished if one.file.identity != save.file.identity]
            self._unfinished = [*others, save]

    @property
    def is_waiting(self) -> bool:
        """Whether `catch_up` has anything to look at."""
        return bool(self._unfinished or self._renamed)

    def catch_up(self, force: Callable[[_Unfinished], bool] = lambda _: False) -> None:
        """Records the files that have been closed or renamed since, and those that `force` picks as they are now."""
        with self._lock:
            for source, destination, use in list(self._renamed):
                if not os.path.lexists(source):
                    self._renamed.remove((source, destination, use))
                    use.target = destination
                    self.saved(use)
            for save in list(self._unfinished):
                if save.file.is_closed() or force(save):
                    self._unfinished.remove(save)
                    save.file.flush()
                    if save.file.is_at(save.path):
                        save.record(save.path)

    def will_save(self, target: object) -> None:
        if isinstance(target, str | bytes | os.PathLike) and (path := targets.path_of(target)):
            self.will_write(path)
            self.tracker.will_save(path)

    def will_write(self, path: str | None) -> None:
        """With `None`, any file may be written to, as by another program."""
        if self.is_waiting:
            self.catch_up(lambda save: path is not None and save.file.is_at(path))
        self.tracker.will_write(path)

    def will_rename(self, source: str, destination: str) -> None:
        self.catch_up()
        source, destination = os.path.abspath(source), os.path.abspath(destination)
        with self._lock:
            for save in (save for save in self._unfinished if _is_under(save.path, source)):
                save.path = destination + save.path.removeprefix(source)
            for path in [path for path in self._refused if _is_under(path, source)]:
                self._renamed.append((path, destination + path.removeprefix(source), self._refused.pop(path)))
            if self.tracker.is_weights_of_folder(source):
                self._renamed.append((source, destination, Use(None, None, None, is_model=True, copy_of=source)))
        self.tracker.will_rename(source, destination)

    def will_delete(self, path: str) -> None:
        if self.is_waiting:
            self.catch_up(lambda save: _is_under(save.path, os.path.abspath(path)))
        self.tracker.will_delete(path)


def _is_under(path: str, top: str) -> bool:
    return path == top or path.startswith(top + os.sep)


def _look_up(tracker: _engine.Tracker, ticket: int) -> Checkpoint | None:
    fields = json.loads(tracker.input(ticket))
    return fields and checkpoint_from(fields)

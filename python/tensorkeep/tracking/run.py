"""Starts and ends tracking. A process tracks into one run at a time."""

import atexit
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from types import TracebackType
from typing import Any, Literal, Self

from .. import _engine, arguments, lineage_link, process
from ..arguments import Metrics, Ref, Source
from ..errors import Invalid, Preempted, StorageError, Unsupported
from ..keep import Keep, rules_of
from ..records import Checkpoint, Status, checkpoint_from
from ..store import Location, Store, location_of
from . import children, hooks
from .exits import Exits
from .hook import Hook, Use
from .installer import Installer
from .observer import AUDITED, Observer
from .overrides import Overrides
from .recorder import Filters, Listener, Recorder

log = logging.getLogger("tensorkeep")

_current: "TrackedRun | None" = None
_added_hooks: list[Hook] = []
_has_process_hooks = False


class TrackedRun:
    """What `track` returns. Tracking ends with its `with` block, with `close`, or with the process."""

    def __init__(self, name: str, store: Store | None) -> None:
        self.name: str = name
        """The run's name."""
        self.store: Store | None = store
        """The store, or `None` if it could not be opened and nothing is tracked."""
        self._observer: Observer | None = None
        self._pid = os.getpid()

    def _start(self, store: Store, settings: dict[str, Any], own: dict[str, Any], *listeners: Listener | None) -> None:
        """`settings` are handed down to child processes, and `own` are not."""
        settings = {"since": time.time()} | settings
        keep, include, exclude = (
            settings.get("keep"),
            settings.get("include"),
            _engine.Globs(settings.get("exclude") or []),
        )
        self._options = (
            {"mirror": None}
            | own
            | {
                "attempt": settings.get("attempt"),
                "copy": settings.get("copy", True),
                "keep": rules_of(Keep(**keep)) if isinstance(keep, dict) else None,
                "keep_all": keep == "all",
                "exclude": exclude,
                "since": settings["since"],
            }
        )
        self._overrides = Overrides(store, settings.get("inputs") or {})
        if self._options["attempt"] is None:
            self._overrides.check_held()
        tracker = _engine.Tracker(store._engine, self.name, self._options | {"parents": [], "blocking": _is_worker()})
        filters = Filters(
            None if include is None else _engine.Globs(include),
            exclude if settings.get("exclude") else None,
            settings.get("frameworks"),
        )
        self._observer = Observer(Recorder(tracker, filters, *listeners), self._overrides)
        self._observer.recorder.has_joined = self._options["attempt"] is not None
        self._installer = Installer(self._observer.observe)
        self._installer.add([*hooks.ALL, *_added_hooks])
        if _is_worker():
            self._record_before_each_result()
        inputs = {path: checkpoint.id for path, checkpoint in self._overrides.checkpoints.items()}
        handed_down = {"store": store.location, "run": self.name, "attempt": tracker.attempt(), "inputs": inputs}
        self._bequest = children.Bequest(settings | handed_down)
        self._exits = Exits()

    def _record_before_each_result(self) -> None:
        """A pool may end its worker as soon as it has the last result, before the rest of a folder is found."""
        put = "multiprocessing.queues:SimpleQueue.put"
        self._installer.add([Hook(put, "note", note=lambda _: self._wait_for_records())])

    def __repr__(self) -> str:
        return f"TrackedRun({self.name!r}, {self.store!r})"

    @property
    def inputs(self) -> list[Checkpoint]:
        """What this start of the run has loaded, oldest first."""
        return self._records(_engine.Tracker.inputs)

    @property
    def outputs(self) -> list[Checkpoint]:
        """What this start of the run has saved, oldest first. Those that have been dropped are not `held`."""
        return self._records(_engine.Tracker.outputs)

    @property
    def hooks(self) -> dict[str, str]:
        """Each hook's state: `"active"`, `"waiting"` for its library to be imported, or `"failed: "` and why."""
        return dict(self._installer.status) if self._observer else {}

    def _records(self, ask: Callable[[_engine.Tracker], str]) -> list[Checkpoint]:
        self._wait_for_records()
        found = self._observer and self._observer.guard(ask, self._observer.recorder.tracker)
        return [checkpoint_from(fields) for fields in json.loads(found or "[]")]

    def log(self, metrics: Metrics, step: int | None = None) -> None:
        """Adds `metrics` to the run's history. The default step is a counter that advances when a name repeats.

        Example:
            with tensorkeep.track("legacy", store=store) as run:
                run.log({"loss": 0.9}, step=10)
            assert store.history("legacy")["step"] == [10]
        """
        if observer := self._observer:
            observer.recorder.log(metrics, step)
            if not observer.is_open:
                observer.recorder.points.catch_up(wait=True)

    def wait(self) -> None:
        """Waits until all saves, loads and metrics so far are recorded and mirrored. A failure is only a warning."""
        self._wait_for_records()
        if self._observer:
            self._observer.guard(self._observer.recorder.tracker.wait_for_mirror)

    def _wait_for_records(self) -> None:
        if self._observer:
            self._observer.guard(self._observer.recorder.catch_up)
            self._observer.guard(self._observer.recorder.points.catch_up, True)
            self._observer.guard(self._observer.recorder.tracker.wait)

    def close(self) -> None:
        """Waits, removes the hooks, and marks the run as finished."""
        self._end("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exits_well = error is None or (isinstance(error, SystemExit) and not error.code)
        self._end("preempted" if isinstance(error, Preempted) else "finished" if exits_well else "failed")

    def _end(self, status: Status) -> None:
        global _current
        observer = self._observer
        if observer is None or not observer.is_open:
            return
        observer.is_open = False
        if _current is self:
            _current = lineage_link.tracked = None
        observer.guard(self._installer.remove)
        observer.guard(self._exits.stop)
        self._bequest.withdraw()
        observer.guard(observer.recorder.catch_up, lambda _: True)
        # A helper that imports no library need not open the store for this.
        if len(process.versions()) > 1 and not _is_worker() and self._pid == os.getpid():
            observer.guard(observer.recorder.note_versions)
        observer.guard(observer.recorder.points.catch_up, True)
        observer.guard(observer.recorder.tracker.close, status)
        self._overrides.close()
        if self._options["attempt"] is None and (unused := self._overrides.checkpoints.keys() - self._overrides.used):
            log.warning("inputs had no effect: this process never loaded %s", ", ".join(sorted(unused)))

    def _parents_in(self, store: Store) -> list[str]:
        observer = self._observer
        return (observer and observer.guard(observer.recorder.tracker.parents, store._engine)) or []

    def _note_load(self, store: Store, checkpoint: str, obj: object) -> None:
        if observer := self._observer:
            ticket = observer.guard(observer.recorder.tracker.loaded_checkpoint, store._engine, checkpoint)
            if ticket is not None:
                observer.guard(observer.recorder.note_origin, obj, ticket)

    def _note_logged(self, values: Mapping[str, Any], step: int) -> None:
        if self._observer:
            self._observer.log(values, step)

    def _note_file(self, path: str, framework: str | None, obj: object) -> None:
        if self._observer and os.path.exists(path):
            self._observer.guard(self._observer.recorder.loaded, Use(path, obj, framework))
        elif "://" in path:
            log.warning("the load of %s is not recorded as an input\nhint: import it, and load the checkpoint", path)

    def _overridden(self, store: Store, source: Source) -> Source:
        if not (self.store and self._overrides.checkpoints and isinstance(source, str | os.PathLike)):
            return source
        path = os.fsdecode(source)
        if store.location == self.store.location:
            return self._overrides.find(path) or source
        substitute = self._overrides.substitute(path)
        return substitute[0] if substitute else source

    def _before_fork(self) -> None:
        self._parents_at_fork = self._parents_in(self.store) if self.store else []

    def _after_fork(self) -> None:
        """A forked child may leave without any warning, so it records each save before it goes on."""
        if self._observer and self.store:
            self._installer.after_fork()
            self._options["attempt"] = self._observer.recorder.tracker.attempt()
            options = self._options | {"parents": self._parents_at_fork, "blocking": True}
            self._observer.recorder.after_fork(_engine.Tracker(self.store._engine, self.name, options))
            self._record_before_each_result()
            if util := sys.modules.get("multiprocessing.util"):
                # Its children skip `atexit`, and would lose a last rename or a save into an open file.
                util.register_after_fork(TrackedRun, lambda _: util.Finalize(None, _close_current, exitpriority=0))


def track(
    run: str | None = None,
    *,
    store: Store | Location | None = None,
    mirror: Store | Location | None = None,
    copy: bool = True,
    keep: Keep | Literal["all"] | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    frameworks: Iterable[str] | None = None,
    inputs: Mapping[Location, Ref] | None = None,
    config: object = None,
    labels: Mapping[str, int] | None = None,
    tags: Iterable[str] = (),
    on_save: Listener | None = None,
    on_load: Listener | None = None,
) -> TrackedRun:
    """Records every model that this process and its children save or load from now on.

    A process tracks into one run at a time, so a second call closes the first run.

    Args:
        run: The run's name. The default is the script's name.
        store: A directory, a bucket's URL or a `Store`.
        mirror: A second store, to which each checkpoint is copied in the background. A failure there is only a warning.
        copy: With `False`, only the path and the hash of each saved file are recorded.
        keep: `"all"`, or a `Keep` that applies to each path separately. By default the store keeps the files that the
            script keeps, and the previous version of each file that it overwrote.
        include: Glob patterns. If you give them, exactly the files that match are recorded, whatever they contain.
        exclude: Glob patterns for files that are never recorded, not even as part of a model's folder.
        frameworks: Record only these frameworks. `"numpy"` is recorded only if you name it here.
        inputs: Maps paths to refs. When the script loads such a path, it gets that checkpoint instead.
        config: The run's settings, such as its hyperparameters.
        labels: The names of the model's classes, each with its number.
        tags: Tags to add to the run.
        on_save: Called with an `Event` for each save, which it may change. If it returns `False`, the save is not
            recorded.
        on_load: The same for loads.

    Example:
        with tensorkeep.track("legacy", store=store) as run:
            torch.save(model.state_dict(), "model.pt")
        assert [one.name for one in run.outputs] == ["model.pt"]
    """
    if not all(listener is None or callable(listener) for listener in (on_save, on_load)):
        raise Invalid("on_save and on_load must be functions\nhint: each takes an event")
    if not isinstance(inputs, Mapping | None):
        raise Invalid(f'inputs is {inputs!r}\nhint: map paths to refs, as in {{"pretrained.pt": "chat:prod"}}')
    settings: dict[str, Any] = {
        "copy": bool(copy),
        "keep": _plain_keep(keep),
        "include": None if include is None else arguments.texts("include", include),
        "exclude": None if exclude is None else arguments.texts("exclude", exclude),
        "frameworks": None
        if frameworks is None
        else hooks.frameworks(arguments.texts("frameworks", frameworks), _added_hooks),
        "inputs": {os.fspath(path): arguments.ref(ref) for path, ref in (inputs or {}).items()},
    }
    own = {
        "mirror": None if mirror is None else location_of(mirror),
        "config": arguments.config(config),
        "labels": arguments.labels(labels),
        "tags": arguments.texts("tags", tags),
    }
    _close_current()
    inherited = children.inherited()
    name = arguments.text("the run's name", run) if run is not None else inherited.get("run") or _script_name()
    if name == inherited.get("run") or "launcher" in inherited:
        settings["inputs"] |= inherited.get("inputs") or {}
    if name == inherited.get("run") and _is_worker():
        # A spawned worker runs the top of its script again, which is no new start of the run.
        settings |= {key: inherited[key] for key in ("attempt", "since") if key in inherited}
    return _begin(
        name, inherited.get("store") if store is None else store, settings, own | process.describe(), on_save, on_load
    )


def _close_current() -> None:
    if _current:
        _current.close()


def join_inherited() -> None:
    """Tracks into the run of the process that started this one."""
    if _current is None and (settings := children.inherited()):
        own = {"config": "null", "labels": "null", "tags": [], "command": [], "directory": ".", "versions": {}}
        _begin(settings["run"], settings["store"], settings, own, None, None)


def _begin(
    name: str,
    store: Store | Location | None,
    settings: dict[str, Any],
    own: dict[str, Any],
    *listeners: Listener | None,
) -> TrackedRun:
    global _current
    try:
        store = store if isinstance(store, Store) else Store(store)
    except (StorageError, Unsupported) as error:
        if settings.get("inputs"):
            raise
        log.warning("nothing will be tracked: %s", error)
        return TrackedRun(name, None)
    tracked = TrackedRun(name, store)
    tracked._start(store, settings, own, *listeners)
    _current = lineage_link.tracked = tracked
    _hook_the_process()
    return tracked


def add_hook(
    function: str, *, saves: str | None = None, loads: str | None = None, framework: str | None = None
) -> None:
    """Tracks a function of your own library, now and in every later `track` of this process.

    Args:
        function: The function, as `"module:name"` or `"module:Class.method"`. This does not import the module.
        saves: The name of the parameter with the path or file that it saves to.
        loads: The name of the parameter with the path or file that it loads from.
        framework: What to record as the framework. The default is the module's package.

    Example:
        tensorkeep.add_hook("mylib.io:Model.save", saves="path")
    """
    if not (isinstance(function, str) and re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", function)):
        raise Invalid(f'{function!r} does not name a function\nhint: write it as in "mylib.io:Model.save"')
    if (saves is None) == (loads is None):
        raise Invalid('give either saves or loads\nhint: it names the parameter with the path, as in saves="path"')
    parameter = arguments.text("the parameter's name", loads if saves is None else saves)
    framework = arguments.optional_text("framework", framework) or re.split("[.:]", function)[0]
    _added_hooks.append(Hook(function, "load" if saves is None else "save", parameter, framework, is_model=True))
    if _current:
        _current._installer.add(_added_hooks)


def _plain_keep(keep: Keep | Literal["all"] | None) -> object:
    if keep is not None:
        rules_of(keep)
    if not isinstance(keep, Keep):
        return keep
    counts = {
        name: arguments.optional_count(name, getattr(keep, name))
        for name in ("last", "every_steps", "best", "unscored")
    }
    return asdict(keep) | counts | {"every": keep.every and arguments.duration("every", keep.every)}


def _script_name() -> str:
    return _engine.run_name_for([arguments.printable(word) for word in sys.orig_argv])


def _is_worker() -> bool:
    """Pools end their workers without letting them finish."""
    signs = ("--multiprocessing-fork", "--process-name", "from multiprocessing.forkserver import")
    return any(word.startswith(signs) for word in sys.orig_argv)


def _hook_the_process() -> None:
    """None of these can be removed, so they are added once, and do nothing while nothing is tracked."""
    global _has_process_hooks
    if _has_process_hooks:
        return
    _has_process_hooks = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _current and event in AUDITED and (observer := _current._observer):
            observer.audit(event, arguments)

    def at_exit() -> None:
        if _current:
            _current._end("failed" if _current._exits.has_failed() else "finished")

    sys.addaudithook(audit)
    atexit.register(at_exit)
    if sys.platform != "win32":
        os.register_at_fork(
            before=lambda: _current._before_fork() if _current else None,
            after_in_child=lambda: _current._after_fork() if _current else None,
        )

"""Saves and resumes a training loop."""

import functools
import json
import logging
from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Self

from . import _engine, arguments, lineage_link, process, ranks
from .arguments import Metrics, Source
from .errors import Invalid, Preempted, StorageError, TensorkeepError, Unsupported
from .keep import Keep, rules_of
from .live.capture import Capturer
from .live.registered import Registry
from .live.restore import Loader
from .records import Pending, Restored, Status, checkpoint_from
from .signals import Signals
from .state.staging import Stager
from .store import Location, Store, location_of

log = logging.getLogger("tensorkeep")

_DEFAULT_KEEP = Keep(last=2, every="4h")


class Checkpointer:
    """Saves the registered objects into a run, and restores them in place.

    Args:
        store: A directory, an `s3://` URL or a `Store`.
        run: The run's name. Opening it again continues the run.
        state: The objects to register, by name.
        every: When `tick` saves: at the multiples of a number of steps, or after a duration such as `"10m"`.
        keep: Which checkpoints stay: a `Keep`, or `"all"`. The default also keeps to the run's last `best` rule.
        background: Whether a save returns once the state is copied. `False` waits until durable, and makes no copy.
        rng: Whether the Python, NumPy and torch random streams are saved and restored.
        on_signal: `True` (SIGTERM and SIGUSR1) or a list of signals, after which `tick` saves and raises `Preempted`.
        mirror: A second store, fed in the background. `restore` takes the newest of the two.
        restart: Begins the run anew. Its earlier checkpoints stay until removed.
        config: The run's settings. Restoring under other settings warns.
        labels: The run's class names and their numbers.
        tags: Added to the run's tags.
        group: The ranks of `torch.distributed` to span: by default all. `False` is this process alone.
        enabled: `False` writes nothing, and still restores.
        allow_pickle: Whether objects with no stored form of their own are pickled and unpickled.
    """

    def __init__(
        self,
        store: Store | Location | None,
        run: str,
        *,
        state: Mapping[str, object] | None = None,
        every: int | str | timedelta | None = None,
        keep: Keep | Literal["all"] = _DEFAULT_KEEP,
        background: bool = True,
        rng: bool = True,
        on_signal: bool | Iterable[int] = False,
        mirror: Store | Location | None = None,
        restart: bool = False,
        config: object = None,
        labels: Mapping[str, int] | None = None,
        tags: Iterable[str] = (),
        group: Any = None,
        enabled: bool = True,
        allow_pickle: bool = False,
    ) -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self._run = arguments.text("the run's name", run)
        joint = ranks.span(group)
        self._registry = Registry(rng, allow_pickle, *((joint.rank, joint.count) if joint else ()))
        if not isinstance(state, Mapping | None):
            raise Unsupported(f'state is a {type(state).__name__}\nhint: name each object, as in {{"model": model}}')
        for name, obj in (state or {}).items():
            self.register(name, obj)
        self._signals = Signals(on_signal)
        self._stager = Stager() if background else None
        self._has_reserved = not (background and enabled)
        options = {
            "every": _schedule(every),
            "keep": rules_of(keep),
            "keep_is_default": keep is _DEFAULT_KEEP,
            "restart": bool(restart),
            "read_only": not enabled,
            "mirror": None if mirror is None else location_of(mirror),
            "config": arguments.config(config),
            "labels": arguments.labels(labels),
            "tags": arguments.texts("tags", tags),
        }
        start = self.store._engine, run, options | process.describe()
        self._attempt = joint.start(*start, keep, self._signals) if joint else _engine.Attempt(*start)
        self._errors_at_tick = process.errors()
        self._signals.install()
        process.close_when_forgotten(self, self._attempt, self._signals)

    def __repr__(self) -> str:
        return f"Checkpointer({self.store.location!r}, {self._run!r})"

    @property
    def step(self) -> int:
        """The number of finished steps, as of the last `restore`, `tick` or `save`."""
        return self._attempt.step()

    def register(self, name: str, obj: object, *, optional: bool = False, per_rank: bool = False) -> None:
        """Adds an object to the state. An `optional` one that is absent or fails to load only warns.

        `per_rank` says that it differs from rank to rank, so that each saves and restores its own.
        """
        self._registry.add(name, obj, optional, per_rank)

    def __setitem__(self, name: str, obj: object) -> None:
        self.register(name, obj)

    def restore(
        self,
        source: Source | None = None,
        *,
        start_from: Source | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Restored | None:
        """Resumes from the run's newest intact checkpoint, or from exactly `source`. Returns `None` on a first start.

        If the run has no checkpoint, `start_from` loads the modules alone from that one, at step 0. `only` names the
        objects to load instead. With `strict=False`, what does not fit is reported rather than refused.
        Either may be a ref, a file, a directory or an http(s) URL.
        """
        if source is not None and start_from is not None:
            raise Invalid("restore got both a source and start_from\nhint: give one of them")
        names = None if only is None else self._registry.known(arguments.texts("only", only))
        outcome: tuple[str, Loader] | None
        if source is not None:
            loader = Loader(self._registry, names, strict, check_first=True)
            outcome = self._attempt.restore(arguments.source(lineage_link.overridden(self.store, source)), loader)
        elif start_from is None:
            outcome = self._attempt.resume(Loader(self._registry, names, strict))
        else:
            start = arguments.source(lineage_link.overridden(self.store, start_from))
            loader = Loader(self._registry, names, strict, check_first=True, starts_anew=True)
            outcome = self._attempt.resume(Loader(self._registry, None, strict=True))
            outcome = outcome or self._attempt.start_from(start, loader)
        if outcome is None:
            return None
        (record, skipped), loader = json.loads(outcome[0]), outcome[1]
        checkpoint, skipped = checkpoint_from(record), [checkpoint_from(one) for one in skipped]
        lineage_link.note_load(self.store, checkpoint.id)
        log.info("run %r goes on at step %d, from %r", self._run, self.step, checkpoint)
        return Restored(checkpoint, self.step, loader.extras, skipped, loader.missing, loader.unexpected)

    def tick(self, step: int, metrics: Metrics | None = None) -> Pending | None:
        """Notes that `step` steps are finished. Saves if that is due, or if the metric of `keep` is among the best.

        If the step is saved already, its checkpoint gets the `metrics`.
        """
        self._errors_at_tick = process.errors()
        is_due = None if metrics is not None else self._attempt.quick_tick(step)
        if is_due is None:
            is_due = self._full_tick(step, metrics)
        if self._signals.received and (is_due or not self._attempt.is_between_steps()):
            self._save_unsaved()
            self.wait()
            raise self._preempted()
        return self.save() if is_due else None

    def save(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        metrics: Metrics | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Pending:
        """Saves the state as it is now, after waiting for the save before. `extras` come back from `restore`."""
        capture = functools.partial(self._capture, step, name, metrics, extras)
        if not isinstance(self._attempt, _engine.Attempt):
            return Pending(self._attempt.save(capture, self._stager))
        if (captured := capture(self._attempt)) is None:
            return Pending(None)
        state, encoder, details = captured
        if self._stager is None:
            return Pending(self._attempt.save(state, encoder.lend, details))
        snapshot = self._attempt.snapshot(state)
        self._stager.fill(snapshot, encoder)
        return Pending(self._attempt.save_in_background(snapshot, details))

    def wait(self) -> None:
        """Returns once every save so far is durable, in the mirror too, or raises why one is not."""
        self._attempt.wait()
        self._attempt.wait_for_mirror()

    def close(self) -> None:
        """Saves the last ticked step if it is unsaved, waits until that is durable, and ends the attempt.

        In a `finally` or `except` block after an exception, or after a failed `restore`, the state may no longer be
        that step's. It then warns instead of saving.
        """
        if (cause := process.error_since(self._errors_at_tick)) is not None:
            self._abandon(cause)
        else:
            self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self._finish()
        else:
            self._abandon(error)

    def _capture(
        self,
        step: int | None,
        name: str | None,
        metrics: Metrics | None,
        extras: Mapping[str, Any] | None,
        attempt: _engine.Attempt,
    ) -> tuple[Any, Capturer, Any] | None:
        """The state, what lends its tensors, and the details. `None` if nothing is to be written."""
        step, name = arguments.optional_count("step", step), arguments.optional_text("name", name)
        planned = attempt.plan_save((step, name, arguments.metrics(metrics), [], None))
        if planned is None:
            return None
        log.info("saving %s@%d", self._run, planned[0])
        state, encoder = self._registry.capture({} if extras is None else extras)
        parents = list(dict.fromkeys([*planned[3], *lineage_link.parents_in(self.store)]))
        return state, encoder, (*planned[:3], parents, encoder.framework)

    def _full_tick(self, step: int, metrics: Metrics | None) -> bool:
        try:
            is_due = self._attempt.tick(arguments.count("step", step), arguments.metrics(metrics))
        except StorageError:
            # That was the save before. After a signal, this step gets no later chance.
            if self._signals.received and self._attempt.has_unsaved():
                self.save().result()
            raise
        if not self._has_reserved:
            self._has_reserved = True
            self._attempt.reserve(self._registry.estimate_size())
        return is_due

    def _save_unsaved(self) -> None:
        """A failure of the save before is raised too, but only after this one has had its chance."""
        try:
            self._attempt.wait()
        except TensorkeepError:
            if self._attempt.has_unsaved():
                self.save().result()
            raise
        if self._attempt.has_unsaved():
            self.save()

    def _preempted(self) -> Preempted:
        number = self._signals.take()
        log.warning("signal %d: run %r stops at step %d", number, self._run, self.step)
        return Preempted(128 + number)

    def _finish(self) -> None:
        try:
            self._save_unsaved()
        except BaseException as error:
            self._abandon(error)
            raise
        self._end("preempted" if self._signals.any_came else "finished")
        if self._signals.received:
            raise self._preempted()

    def _abandon(self, cause: BaseException) -> None:
        """Ends without a save, and without hiding `cause` behind another error."""
        exits_well = isinstance(cause, SystemExit) and not cause.code
        try:
            self._end("preempted" if isinstance(cause, Preempted) else "finished" if exits_well else "failed")
        except TensorkeepError as error:
            log.error("a background save failed, here or in the mirror: %s", error)

    def _end(self, status: Status) -> None:
        try:
            self._attempt.close(status)
        finally:
            self._errors_at_tick = None, None
            self._signals.uninstall()
            if self._stager:
                self._stager.release()


def _schedule(every: int | str | timedelta | None) -> int | str | None:
    if isinstance(every, str | timedelta):
        return arguments.duration("every", every)
    return arguments.optional_count("every, which is steps or a duration,", every, 1)

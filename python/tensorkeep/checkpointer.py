"""Saves and resumes a training loop."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex

from . import _engine, arguments, lineage_link, process, ranks
from .arguments import Metrics, Source
from .errors import Invalid, Preempted, TensorkeepError, Torn, Unsupported
from .keep import Keep, rules_of
from .live.registered import Registry
from .live.restore import Loader
from .points import Points
from .records import Pending, Restored, Status, checkpoint_from
from .signals import Signals
from .state.staging import Lender, SnapshotMode, Stager, checked_mode
from .store import Location, Store, location_of

log = logging.getLogger("tensorkeep")

_DEFAULT_KEEP = Keep(last=2, every="4h")


class Checkpointer:
    """Saves the objects of a training loop into a run, and restores them in place.

    Args:
        store: A directory, a bucket's URL or a `Store`. `None` means the default store.
        run: The run's name. Use the same name again to continue the run.
        state: The objects to save and restore, by name.
        every: How often `tick` saves: a number of steps, or a duration such as `"10m"`.
        keep: Which checkpoints to keep: a `Keep`, or `"all"`. If you leave it out, the run's earlier `best` and
            `unscored` rules apply as well as the default.
        background: If true, a save returns once it has copied the state, and a thread writes the copy. If false, it
            makes no copy and returns when the checkpoint is written.
        snapshot: How the state is copied from a GPU: `"auto"`, `"host"` or `"overlap"`. With `"overlap"`, training
            continues during the copy, and the copy is checked.
        rng: Whether to save and restore the global random number generators of Python, NumPy and torch.
        on_signal: A list of signals, or `True` for SIGTERM and SIGUSR1. After one arrives, the next `tick` saves and
            raises `Preempted`.
        mirror: A second store, to which each checkpoint is copied in the background. `restore` takes the newest
            checkpoint from either store.
        restart: Starts the run over. Its earlier checkpoints are kept until you remove them.
        config: The run's settings, such as its hyperparameters. `restore` warns if they have changed.
        labels: The names of the model's classes, each with its number.
        tags: Tags to add to the run.
        group: The process group of `torch.distributed` that saves together. The default is all ranks. With `False`,
            this process saves alone.
        enabled: With `False`, nothing is written, but `restore` still works.
        allow_pickle: Whether to pickle and unpickle objects that tensorkeep cannot store in any other way.

    Example:
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        with tensorkeep.Checkpointer("checkpoints", "demo", state=state, every=10) as ckpt:
            ckpt.restore()  # does nothing on the first start
            for step in range(ckpt.step + 1, 26):
                loss = model(torch.randn(8, 4)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                ckpt.tick(step, {"loss": loss})
        assert store.get("demo").step == 25
    """

    _reported_config = "{}"
    """A trainer's own settings, as JSON. The integrations set this before `__init__` runs."""

    def __init__(
        self,
        store: Store | Location | None,
        run: str,
        *,
        state: Mapping[str, object] | None = None,
        every: int | str | timedelta | None = None,
        keep: Keep | Literal["all"] = _DEFAULT_KEEP,
        background: bool = True,
        snapshot: SnapshotMode = "auto",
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
        self.store: Store = store if isinstance(store, Store) else Store(store)
        """The `Store` that it saves into."""
        self._run = arguments.text("the run's name", run)
        group = ranks.process_group(group)
        self._registry = Registry(rng, allow_pickle, *((group.rank(), group.size()) if group else ()))
        if not isinstance(state, Mapping | None):
            raise Unsupported(f'state is a {type(state).__name__}\nhint: name each object, as in {{"model": model}}')
        for name, obj in (state or {}).items():
            self.register(name, obj)
        self._signals = Signals(on_signal)
        self._more_parents: list[str] = []
        snapshot = checked_mode(snapshot, background)
        self._stager = Stager(snapshot) if background and enabled else None
        self._has_reserved = False
        options = {
            "every": _schedule(every),
            "keep": rules_of(keep),
            "keep_is_default": keep is _DEFAULT_KEEP,
            "on_signal": self._signals.is_wanted,
            "snapshot": snapshot,
            "restart": bool(restart),
            "read_only": not enabled,
            "mirror": None if mirror is None else location_of(mirror),
            "config": arguments.config(config),
            "reported_config": self._reported_config,
            "labels": arguments.labels(labels),
            "tags": arguments.texts("tags", tags),
        }
        self._working: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        """Marks work for which other ranks must wait, however long it takes."""
        self._disconnect: Callable[[], None] = lambda: None
        self._attempt = self._start(options | process.describe(), group)
        self._points = Points(self._attempt.recorder())
        self._quick_log, self._unread = self._points.recorder.quick_log, self._points.unread
        self._errors_at_tick = process.errors()
        self._signals.install(self._attempt.request_stop)
        process.close_when_forgotten(self, self._attempt, self._points, self._signals)

    def __repr__(self) -> str:
        return f"Checkpointer({self.store.location!r}, {self._run!r})"

    @property
    def step(self) -> int:
        """The number of finished steps, as of the last `restore`, `tick` or `save`."""
        return self._attempt.step()

    def register(self, name: str, obj: object, *, optional: bool = False, per_rank: bool = False) -> None:
        """Adds an object to the state. `ckpt[name] = obj` does the same.

        Args:
            name: The object's name in the checkpoint.
            obj: A module, an optimizer, or any other object that can be restored in place.
            optional: If the checkpoint lacks the object, or it fails to load, `restore` warns instead of raising.
            per_rank: The object differs between ranks, so each rank saves and restores its own.

        Example:
            progress = {"tokens": 0}
            with tensorkeep.Checkpointer(store, "gpt2", state={"model": model}) as ckpt:
                ckpt.register("progress", progress, optional=True)  # the older checkpoints lack it
                assert ckpt.restore().step == 300
        """
        self._registry.add(name, obj, optional, per_rank)

    def __setitem__(self, name: str, obj: object) -> None:
        self.register(name, obj)

    def restore(
        self,
        source: Source | int | None = None,
        *,
        start_from: Source | None = None,
        fork_from: Source | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Restored | None:
        """Loads a checkpoint into the registered objects, or returns `None` if there is nothing to resume.

        With no arguments it loads the run's newest intact checkpoint. Give at most one of `source`, `start_from` and
        `fork_from`. Each may be a ref, a file, a directory or a URL.

        Args:
            source: Load exactly this checkpoint. A number means that step of this run.
            start_from: If the run has no checkpoint yet, load only the modules from this one, and start at step 0.
            fork_from: If the run has no checkpoint yet, load everything from this one, including its step.
            only: The names of the objects to load. The default is all of them.
            strict: With `False`, what does not fit is reported in the result instead of raising `Mismatch`.

        Example:
            with tensorkeep.Checkpointer(store, "fine-tune", state={"model": model}) as ckpt:
                restored = ckpt.restore(start_from="gpt2@200")
                assert restored.checkpoint.run == "gpt2" and ckpt.step == 0
        """
        sources = {"a source": source, "start_from": start_from, "fork_from": fork_from}
        if len(given := [name for name, value in sources.items() if value is not None]) > 1:
            raise Invalid(f"restore got both {given[0]} and {given[1]}\nhint: give one of them")
        names = None if only is None else self._registry.known(arguments.texts("only", only))
        with self._working():
            outcome = self._load(source, start_from, fork_from, names, strict)
        if outcome is None:
            return None
        (record, skipped), loader = json.loads(outcome[0]), outcome[1]
        checkpoint, skipped = checkpoint_from(record), [checkpoint_from(one) for one in skipped]
        lineage_link.note_load(self.store, checkpoint.id)
        log.info("run %r goes on at step %d, from %r", self._run, self.step, checkpoint)
        return Restored(checkpoint, self.step, loader.extras, skipped, loader.missing, loader.unexpected)

    def tick(self, step: int, metrics: Metrics | None = None) -> Pending | None:
        """Reports that `step` steps are finished, and saves if a save is due. Call it after each optimizer step.

        A save is due according to `every`, or when the metric that `keep` ranks by is among the best so far. The result
        is a `Pending` if a save was started, and otherwise `None`.

        The `metrics` are added to the run's history. If this step is saved already, its checkpoint gets them too.

        Example:
            with tensorkeep.Checkpointer(store, "demo", state={"model": model}, every=2) as ckpt:
                assert ckpt.tick(1, {"loss": 0.9}) is None
                assert ckpt.tick(2, {"loss": 0.8}).result().step == 2
        """
        # This is `process.errors()`, spelled out because a call would add a fifth to an idle tick.
        self._errors_at_tick = sys.exception(), sys.__dict__.get("last_value")
        is_due = None if self._unread else self._attempt.quick_tick(step, metrics)
        if is_due is None:
            is_due = self._full_tick(step, metrics)
        return self.save() if is_due else None

    def log(self, metrics: Metrics, step: int | None = None) -> None:
        """Adds `metrics` to the run's history, and never saves a checkpoint.

        The default step is that of the last `tick`. In a loop that never ticks, the steps count up.

        Example:
            with tensorkeep.Checkpointer(store, "demo", state={"model": model}) as ckpt:
                ckpt.tick(1)
                ckpt.log({"val_loss": 0.7})
            assert store.history("demo", "val_loss")["step"] == [1]
        """
        if self._unread or not self._quick_log(metrics, step):
            self._points.log(metrics, step)

    def save(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        metrics: Metrics | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Pending:
        """Saves the state as it is now. If an earlier save is still running, it first waits for that one.

        Args:
            step: The number of finished steps. The default is `ckpt.step`.
            name: A name for the checkpoint, so that the ref `RUN/NAME` finds it. The newest checkpoint of each name is
                always kept.
            metrics: Numbers to record with the checkpoint.
            extras: More values to save. They come back in `Restored.extras`.

        Example:
            with tensorkeep.Checkpointer(store, "demo", state={"model": model}) as ckpt:
                ckpt.save(50, name="final", extras={"epoch": 3})
            assert store.load("demo/final")["epoch"] == 3
        """
        save = functools.partial(self._save, step, name, metrics, extras)
        with self._working():
            return Pending(self._attempt.save_on_all_ranks(save) if self._registry.ranks > 1 else save())

    def wait(self) -> None:
        """Waits until every save so far is durable, in the mirror too. If one has failed, it raises that error."""
        self._points.catch_up(wait=True)
        with self._working():
            self._attempt.wait()
            self._attempt.wait_for_mirror()

    def close(self) -> None:
        """Saves the last ticked step if it is unsaved, and waits until that is durable. A `with` block calls this.

        After an exception, as in a `finally` or `except` block, or after a failed `restore`, the objects may no longer
        hold the state of that step. In those cases `close` warns instead of saving.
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

    def _start(self, options: dict[str, Any], group: Any) -> _engine.Attempt:
        if group is None:
            return _engine.Attempt(self.store._engine, self._run, options)
        from .ranks.gloo import GlooGroup

        gloo = GlooGroup(group, owner=self)
        self._working, self._disconnect = gloo.watchdog.working, gloo.close
        try:
            with self._working():
                return _engine.Attempt(self.store._engine, self._run, options, gloo)
        except BaseException:
            gloo.close()
            raise

    def _load(
        self,
        source: Source | int | None,
        start_from: Source | None,
        fork_from: Source | None,
        names: list[str] | None,
        strict: bool,
    ) -> tuple[str, Loader] | None:
        self._points.of_tick(self.step)
        self._registry.begin_restore()
        attempt = self._attempt
        loader = functools.partial(Loader, self._registry, attempt.check_other_ranks)
        if source is not None:
            return attempt.restore(self._name_of(source), loader(names, strict, check_first=True))
        origin = start_from if fork_from is None else fork_from
        if origin is None:
            return attempt.resume(loader(names, strict))
        source_name = arguments.source(lineage_link.overridden(self.store, origin))
        if resumed := attempt.resume(loader(None, strict=True)):
            return resumed
        begin = attempt.start_from if fork_from is None else attempt.restore
        return begin(source_name, loader(names, strict, check_first=True, starts_anew=fork_from is None))

    def _name_of(self, source: Source | int) -> "_engine._Source":
        if isinstance(source, SupportsIndex):
            return (f"{self._run}@{arguments.count('the step to restore', source)}",)
        return arguments.source(lineage_link.overridden(self.store, source))

    def _save(
        self, step: int | None, name: str | None, metrics: Metrics | None, extras: Mapping[str, Any] | None
    ) -> _engine.Pending | None:
        attempt, registry = self._attempt, self._registry
        step, name = arguments.optional_count("step", step), arguments.optional_text("name", name)
        numbers = self._points.of_tick(self.step if step is None else step) | arguments.metrics(metrics)
        planned = attempt.plan_save((step, name, numbers, [], None))
        if planned is None:
            return None
        log.info("saving %s@%d", self._run, planned[0])
        state, capturer = registry.capture({} if extras is None else extras)
        parents = list(dict.fromkeys([*planned[3], *self._more_parents, *lineage_link.parents_in(self.store)]))
        details = (*planned[:3], parents, capturer.framework)
        tensors: Lender = capturer
        plan = None
        if registry.ranks > 1:
            from .ranks.share import RankShare

            can_hash = functools.partial(self._stager.hashes_on_device, attempt) if self._stager else lambda _: False
            share = RankShare(state, capturer, registry.rank, registry.ranks, can_hash)
            state, tensors, plan = share.blocks(), share, share.plan
        if self._stager is None:
            return attempt.save(state, tensors.lend, details, plan)
        snapshot = attempt.snapshot(state)
        self._stager.fill(attempt, snapshot, tensors, planned[0] or 0)
        return attempt.save_in_background(snapshot, details, plan)

    def _full_tick(self, step: int, metrics: Metrics | None) -> bool:
        attempt, step = self._attempt, arguments.count("step", step)
        if self._unread:
            self._points.catch_up()
        # The checkpoint of a step that is saved already gets its metrics now.
        is_unsaved = metrics is not None and (step > self.step or (step == self.step and attempt.has_unsaved()))
        numbers = (
            self._points.split_tick(step, metrics, attempt.ranking_metric())
            if is_unsaved
            else arguments.metrics(metrics)
        )
        is_due, must_stop = attempt.tick(step, numbers)
        if must_stop:
            self._save_unsaved()
            self.wait()
            self._raise_if_preempted()
        self._registry.note_training()
        if not self._has_reserved:
            self._reserve()
        return is_due

    def _reserve(self, size: int | None = None) -> None:
        self._has_reserved = True
        if self._stager:
            self._stager.prepare(self._attempt, self._estimate_size() if size is None else size)

    def _estimate_size(self) -> int:
        # The estimate counts only this rank's part of a `DTensor`, but all of any other tensor.
        sharing = 1 if "torch.distributed.tensor" in sys.modules else self._registry.ranks
        return self._registry.estimate_size() // sharing

    def _save_unsaved(self) -> None:
        """A failure of the save before is raised too, but only after this one has had its chance."""
        try:
            with self._working():
                self._attempt.wait()
        except TensorkeepError as error:
            if not self._attempt.needs_last_save():
                raise
            self.save().result()
            if not isinstance(error, Torn):
                raise
            log.warning("a later step is saved instead: %s", error)
            return
        if self._attempt.needs_last_save():
            self.save()

    def _raise_if_preempted(self) -> None:
        if number := self._attempt.take_stop_signal():
            log.warning("signal %d: run %r stops at step %d", number, self._run, self.step)
            raise Preempted(128 + number)

    def _finish(self) -> None:
        try:
            self._save_unsaved()
        except BaseException as error:
            self._abandon(error)
            raise
        self._end("preempted" if self._attempt.was_asked_to_stop() else "finished")
        self._raise_if_preempted()

    def _abandon(self, cause: BaseException) -> None:
        """Ends without a save, and without hiding `cause` behind another error."""
        exits_well = isinstance(cause, SystemExit) and not cause.code
        try:
            self._end("preempted" if isinstance(cause, Preempted) else "finished" if exits_well else "failed")
        except TensorkeepError as error:
            log.error("a background save failed, here or in the mirror: %s", error)

    def _end(self, status: Status) -> None:
        try:
            self._points.catch_up(wait=True)
            with self._working():
                self._attempt.close(status)
        finally:
            self._errors_at_tick = None, None
            self._disconnect()
            self._registry.close()
            self._signals.uninstall()
            if self._stager:
                self._stager.release()


def _schedule(every: int | str | timedelta | None) -> int | str | None:
    if isinstance(every, str | timedelta):
        return arguments.duration("every", every)
    return arguments.optional_count("every, which is steps or a duration,", every, 1)

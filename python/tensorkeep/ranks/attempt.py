"""The engine's attempt, for a loop that runs on several ranks."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _engine
from ..errors import Invalid, StorageError, TensorkeepError
from ..live.capture import Capturer
from ..live.restore import Loader
from ..signals import Signals
from ..state.staging import Stager
from .link import Link, describe
from .restore import Outcome, follow, lead
from .save_barrier import SaveBarrier
from .share import RankShare


class DistributedAttempt:
    """Ranks must begin the same saves, so each either begins one or tells the others why it cannot."""

    def __init__(self, group: Any) -> None:
        self._group, self._pid = group, os.getpid()
        self.rank: int = group.rank()
        self.count: int = group.size()
        self._is_open = self._all_are_closing = False
        self._is_time = self._all_know_it_is_time = False
        """Whether rank 0's clock has called for a save. That waits for a meeting, and then for a new step."""

    def start(
        self, store: _engine.Store, run: str, options: dict[str, Any], keep: object, signals: Signals
    ) -> "DistributedAttempt":
        self._store, self._signals, self._link = store, signals, Link(self._group)
        self._metric: str | None = None
        signals.needs_agreement = True
        settings = {"run": run, "every": options["every"], "keep": repr(keep), "restart": options["restart"]}
        settings |= {"enabled": not options["read_only"], "on_signal": signals.is_wanted}
        # Not the location, which a message would quote before it is checked for a key.
        settings["mirror"] = None if options["mirror"] is None else "given"
        try:
            self._link.watchdog.start()
            self._link.calls.agree(settings, _check_alike)
            with self._link.watchdog.working():
                self._start_all(run, options)
            needs_barrier = signals.is_wanted or isinstance(options["every"], str)
            self._barrier = SaveBarrier(self._link) if needs_barrier else None
            self._learn_metric()
        except BaseException:
            self._link.close()
            raise
        self._is_open = True
        return self

    def _learn_metric(self) -> None:
        """Only rank 0 knows a `best` rule that is taken over from the run, and with a mirror only after a restore."""
        self._metric = self._link.calls.broadcast_result(self._attempt.ranked_by)
        if self._metric and not self._barrier:
            self._barrier = SaveBarrier(self._link)

    def _start_all(self, run: str, options: dict[str, Any]) -> None:
        def start_leader() -> str | None:
            self._attempt = _engine.Attempt(self._store, run, options)
            return self._attempt.id()

        leader = self._link.calls.broadcast_result(start_leader)
        try:
            if self.rank:
                self._attempt = _engine.Attempt(self._store, run, options, self.rank, leader)
        except BaseException as error:
            self._link.calls.fail(error)
            raise
        try:
            self._link.calls.agree()
        except BaseException:
            self._attempt.close("failed")
            raise

    def step(self) -> int:
        return self._attempt.step()

    def reserve(self, size: int) -> None:
        """Of a `DTensor`, `size` counts only what this rank holds."""
        self._attempt.reserve(size if "torch.distributed.tensor" in sys.modules else size // self.count)

    def quick_tick(self, step: object) -> bool | None:
        return None

    def tick(self, step: int, metrics: dict[str, float]) -> bool:
        before = self._attempt.step()
        if step < before and self._link.calls.broadcast_result(lambda: self._attempt.annotate_earlier(step, metrics)):
            return False
        is_due, by_clock, by_metric = self._attempt.distributed_tick(step, metrics)
        self._is_time |= by_clock and not self.rank
        self._all_are_closing = False
        if self._barrier:
            is_urgent = bool(self._signals.heard) or (self._metric in metrics and not is_due)
            if self._barrier.pass_tick(self._is_time and not self._all_know_it_is_time, is_urgent):
                is_best, self._all_know_it_is_time = self._meet(by_metric, self._is_time)
                is_due |= is_best
            elif by_metric and not is_due:
                logging.getLogger("tensorkeep").warning(
                    "step %d is among the best, but is not saved: other ranks had gone on\n"
                    "hint: pass %r to tick on every rank; the value of rank 0 counts",
                    step,
                    self._metric,
                )
        is_due |= self._all_know_it_is_time and step != before
        if not (is_due or self._signals.received) and self._attempt.has_result():
            self._attempt.wait()
        return is_due

    def is_between_steps(self) -> bool:
        """All ranks ask this together, once a signal has come."""
        return self._meet(self._attempt.is_between_steps())[0]

    def _meet(self, *claims: bool) -> list[bool]:
        """For each claim, whether any rank makes it. A signal that any has heard becomes that of all."""
        report = (*claims, self._signals.heard or 0)
        *made, signal = self._link.calls.agree(report, lambda reports: list(map(max, zip(*reports, strict=True))))
        if signal:
            self._signals.adopt(signal)
        return list(map(bool, made))

    def has_unsaved(self) -> bool:
        """All ranks ask this together, as they are about to stop."""
        if not self._is_open or os.getpid() != self._pid:
            return False
        [has_unsaved] = self._meet(self._attempt.has_unsaved())
        self._all_are_closing = True
        return has_unsaved

    def save(
        self, capture: Callable[[Any], tuple[Any, Capturer, Any] | None], stager: Stager | None
    ) -> _engine.Pending | None:
        """A failure of the save before is raised only after this one has begun: other ranks may know of it already."""
        if not self._is_open or os.getpid() != self._pid:
            capture(self._attempt)
        try:
            self._attempt.wait()
        except (TensorkeepError, MemoryError):
            with contextlib.suppress(TensorkeepError):
                self._save(capture, stager)
            raise
        return self._save(capture, stager)

    def _save(
        self, capture: Callable[[Any], tuple[Any, Capturer, Any] | None], stager: Stager | None
    ) -> _engine.Pending | None:
        attempt, peers = self._attempt, self._link.saves
        self._is_time = self._all_know_it_is_time = False
        try:
            if (captured := capture(attempt)) is None:
                return None
            state, capturer, details = captured
            share = RankShare(state, capturer, self.rank, self.count)
            if stager:
                stager.fill(snapshot := attempt.snapshot(share.blocks()), share)
            save = attempt.begin_distributed_save(share.engine, details)
        except Exception as error:
            _engine.Attempt.decline(peers, describe(error))
            raise
        pending = save.pending()
        if stager:
            self._in_background(lambda: save.run_from(peers, snapshot), capture)
        else:
            with self._link.watchdog.working():
                save.run(peers, share.lend)
            attempt.wait()
        return pending

    def _in_background(self, run: Callable[[], None], capture: object) -> None:
        """The other ranks wait for this save, so it runs here if no thread takes it."""
        untaken = threading.Lock()

        def run_once(_: object) -> None:
            if untaken.acquire(blocking=False):
                with self._link.watchdog.working():
                    run()

        try:
            # The thread holds `capture`, and so the Checkpointer, which collected on that thread would wait for itself.
            threading.Thread(target=run_once, args=[capture], daemon=False).start()
        except BaseException as error:
            run_once(capture)
            if not isinstance(error, RuntimeError | MemoryError):
                raise

    def resume(self, loader: Loader) -> Outcome:
        return self._restore(self._attempt.resume, None, loader)

    def restore(self, source: Any, loader: Loader) -> Outcome:
        return self._restore(lambda load: self._attempt.restore(source, load), source, loader)

    def start_from(self, source: Any, loader: Loader) -> Outcome:
        return self._restore(lambda load: self._attempt.start_from(source, load), source, loader)

    def _restore(self, search: Callable[[Any], Any], source: Any, loader: Loader) -> Outcome:
        self._wait_together(self._attempt.wait)
        with self._link.watchdog.working():
            if self.rank:
                outcome = follow(self._link.calls, self._attempt, source, loader)
            else:
                outcome = lead(self._link.calls, self._attempt, search, loader)
        self._learn_metric()
        return outcome

    def wait(self) -> None:
        self._wait_for(self._attempt.wait)

    def wait_for_mirror(self) -> None:
        self._wait_for(self._attempt.wait_for_mirror)

    def _wait_for(self, wait: Callable[[], None]) -> None:
        # Once a rank exits, torchrun ends the others, and rank 0 may have more to wait for than they.
        if self._signals.received and self._is_open:
            self._wait_together(wait)
        else:
            with self._link.watchdog.working():
                wait()

    def _wait_together(self, wait: Callable[[], None]) -> None:
        try:
            with self._link.watchdog.working():
                wait()
        except Exception as error:
            self._link.calls.fail(error)
            raise
        self._link.calls.agree()

    def close(self, status: str) -> None:
        failure = None
        try:
            with self._link.watchdog.working():
                self._attempt.close(status)
        except StorageError as error:
            failure = error
            raise
        finally:
            if self._is_open and os.getpid() == self._pid:
                self._is_open = False
                self._leave(self._all_are_closing and status != "failed", failure)

    def _leave(self, waits: bool, failure: StorageError | None) -> None:
        """Only rank 0 learns that the mirror is behind, and the others must not report success."""
        try:
            if waits and failure:
                self._link.calls.fail(failure)
            elif waits:
                self._link.calls.agree()
        except StorageError:
            raise
        except TensorkeepError:
            pass
        finally:
            self._link.close()
            if self._barrier:
                self._barrier.stop()


def _check_alike(settings: list[dict[str, Any]]) -> None:
    for rank, own in enumerate(settings):
        for name in (name for name in own if own[name] != settings[0][name]):
            raise Invalid(
                f"{name} is {settings[0][name]!r} on rank 0, but {own[name]!r} on rank {rank}\n"
                "hint: give every rank the same, or pass group=False for a Checkpointer that is one process's own"
            )

"""Stands between a script and its libraries. Whatever goes wrong here is a warning, and the script's call goes on."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import Unsupported
from ..points import numbers_in
from . import targets
from .hook import Call, Hook, Use
from .overrides import Overrides
from .recorder import Recorder

log = logging.getLogger("tensorkeep")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
_CHANGES_A_FILE = ("open", "os.truncate", "os.utime")
AUDITED = frozenset([*_CHANGES_A_FILE, "os.rename", "os.remove", "shutil.rmtree", *_STARTS_A_PROGRAM])


class _Thread(threading.local):
    in_hook = False
    in_tensorkeep = False


class Observer:
    def __init__(self, recorder: Recorder, overrides: Overrides) -> None:
        self.recorder, self._overrides = recorder, overrides
        self.is_open = True
        self._thread = _Thread()
        self._poller: threading.Thread | None = None
        self._warned: set[str] = set()

    def guard(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs our own work, whose use of files and libraries is not the script's."""
        thread = self._thread
        before, thread.in_tensorkeep = thread.in_tensorkeep, True
        try:
            return work(*arguments)
        except Exception as error:
            if (message := f"tracking failed, and the script goes on: {error}") not in self._warned:
                self._warned.add(message)
                log.warning("%s", message, exc_info=log.isEnabledFor(logging.DEBUG))
            return None
        finally:
            thread.in_tensorkeep = before

    def observe(self, hook: Hook, original: Callable[..., Any], call: Call) -> Any:
        thread = self._thread
        may_be_replaced = hook.kind == "load" and self._overrides.checkpoints
        if (thread.in_hook and not may_be_replaced) or thread.in_tensorkeep or not self.is_open:
            return original(*call.args, **call.kwargs)
        if hook.logged:
            logged = self.guard(hook.logged, call)
            self._call(original, call)
            if logged:
                self.log(*logged)
            return call.result
        target = call[hook.path] if isinstance(hook.path, str) else hook.path and self.guard(hook.path, call)
        if may_be_replaced and (path := self.guard(targets.path_of, target)):
            # The one failure that must reach the script: it asked for this model, and must not get another.
            substitute = self._overrides.substitute(path, hook.suffix)
            if substitute:
                return self._load_instead(hook, original, call, *substitute)
        if thread.in_hook:
            return original(*call.args, **call.kwargs)
        if hook.kind == "copy":
            return self._copy(original, call, call[hook.obj or ""], target)
        if hook.kind == "save":
            self.guard(self.recorder.will_save, target)
        try:
            self._call(original, call)
        except BaseException:
            if hook.kind == "save":
                self.guard(self.recorder.save_failed, target)
            raise
        if hook.kind != "quiet":
            self.guard(self._record, hook, call, target)
        return call.result

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        self.guard(lambda: self.recorder.log(numbers_in(values), step))

    def _call(self, original: Callable[..., Any], call: Call) -> None:
        self._thread.in_hook = True
        try:
            call.result = original(*call.args, **call.kwargs)
        finally:
            self._thread.in_hook = False

    def _copy(self, original: Callable[..., Any], call: Call, source: object, target: object) -> Any:
        copies = self.guard(self.recorder.will_copy, source, target)
        if not copies:
            return original(*call.args, **call.kwargs)
        self._call(original, call)
        for use in (use for use in copies if os.path.exists(use.target)):
            self.guard(self.recorder.saved, use)
        return call.result

    def _load_instead(self, hook: Hook, original: Callable[..., Any], call: Call, copy: str, checkpoint: Any) -> Any:
        # Within another load, the other files that are read would not be the checkpoint's.
        if self._thread.in_hook or not (hook.redirect or isinstance(hook.path, str)):
            raise Unsupported(
                f"{hook.function} cannot be made to read another file\nhint: export the input to its path"
            )
        with contextlib.ExitStack() as stack:
            if hook.redirect:
                hook.redirect(call, copy)
            elif isinstance(hook.path, str):
                is_path = isinstance(call[hook.path], str | bytes | os.PathLike)
                call[hook.path] = copy if is_path else stack.enter_context(open(copy, "rb"))
            self._call(original, call)
        ticket = self.guard(self.recorder.tracker.loaded_checkpoint, None, checkpoint.id)
        if ticket is not None:
            self.guard(self.recorder.note_origin, call[hook.obj] if hook.obj else call.result, ticket)
        return call.result

    def _record(self, hook: Hook, call: Call, target: object) -> None:
        obj = call[hook.obj] if hook.obj else call.result if hook.kind == "load" else None
        use = Use(target, obj, hook.framework, hook.is_model)
        if hook.refine:
            hook.refine(call, use)
        if hook.kind == "save" and self._overrides.checkpoints:
            self._overrides.note_save(targets.path_of(use.target))
        if self.recorder.is_waiting:
            self.recorder.catch_up()
        if use.target is not None:
            (self.recorder.saved if hook.kind == "save" else self.recorder.loaded)(use)
        self._poll_if_waiting()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Hears of what Python is about to do to a file. Native code goes unheard."""
        is_plain_read = event == "open" and not arguments[2] & _WRITING
        if not self._thread.in_tensorkeep and (self.recorder.is_waiting or not is_plain_read):
            self.guard(self._audit, event, arguments, is_plain_read)

    def _audit(self, event: str, arguments: tuple[Any, ...], is_plain_read: bool) -> None:
        if event in _STARTS_A_PROGRAM:
            self.recorder.will_write(None)
        elif is_plain_read or not isinstance(arguments[0], str | bytes | os.PathLike):
            self.recorder.catch_up()
        elif event in _CHANGES_A_FILE:
            self.recorder.will_write(os.fsdecode(arguments[0]))
        elif event == "os.rename" and arguments[2:] == (-1, -1):
            self.recorder.will_rename(os.fsdecode(arguments[0]), os.fsdecode(arguments[1]))
        elif event != "os.rename" and arguments[1] in (-1, None):
            self.recorder.will_delete(os.fsdecode(arguments[0]))
        self._poll_if_waiting()

    def _poll_if_waiting(self) -> None:
        """A script may close its file and then touch no other for hours."""
        if self.recorder.is_waiting and not (self._poller and self._poller.is_alive()):
            self._poller = threading.Thread(target=self._poll, name="tensorkeep-poll", daemon=True)
            self._poller.start()

    def _poll(self) -> None:
        while self.is_open and self.recorder.is_waiting:
            time.sleep(0.2)
            self.guard(self.recorder.catch_up)

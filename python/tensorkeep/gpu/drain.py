"""The copies to the host that run after `save` has returned, on a thread of their own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .._engine import Transfer
from . import overlap
from .device import Copy, Device

PIECE_SIZE = 16 << 20
"""Only so many bytes are queued at a time, since the training's own copies, such as `.item()`, wait behind them."""


class Part(NamedTuple):
    """A changed range of a tensor, and its way into the staging memory."""

    tensor: int
    copy: Copy
    live: torch.Tensor | None = None
    """The tensor itself, if the copy is from there."""


class Drain:
    """Whatever happens before `start`, that must be called: it gives back the memory, and lets the save end."""

    def __init__(self, device: Device, transfer: Transfer) -> None:
        self._device, self._transfer = device, transfer
        self.done: list[int] = []
        """The tensors that are on the host already."""
        self.live: list[Part] = []
        self.spare: list[Part] = []
        self.spare_address: int | None = None
        self.pin: Callable[[], None] = lambda: None
        self._live_copied = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self.live:
            overlap.unfinished.add(self._live_copied)
        # As a daemon, it would be stopped at the exit, where a last save still needs it.
        thread = threading.Thread(target=self._run, name="tensorkeep-drain", daemon=False)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:
            self._run()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        failure = None
        try:
            self._transfer.arrived(self.done)
            with self._device.current(), self._giving_back():
                self.pin()
                # These come first, since the optimizer waits for them.
                self._copy(self.live)
                self._release_live()
                self._copy(self.spare)
        except Exception as error:
            failure = str(error)
        finally:
            self._release_live()
            self._transfer.close(failure)

    @contextlib.contextmanager
    def _giving_back(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.spare_address is not None:
                self._device.free(self.spare_address)
            self._device.wait()

    def _release_live(self) -> None:
        self.live = []
        self._live_copied.set()
        overlap.unfinished.discard(self._live_copied)

    def _copy(self, parts: list[Part]) -> None:
        """A tensor's parts are next to each other."""
        queued, finished = 0, list[int]()
        for number, (tensor, (target, source, size), live) in enumerate(parts):
            for start in range(0, size, PIECE_SIZE):
                length = min(PIECE_SIZE, size - start)
                if queued + length > PIECE_SIZE:
                    self._report(finished)
                    queued, finished = 0, []
                # If its storage was resized, the address may lead nowhere. The save will miss the bytes, and fail.
                if live is None or self._holds(live, source, size):
                    self._device.copy(Copy(target + start, source + start, length))
                queued += length
            if number + 1 == len(parts) or parts[number + 1].tensor != tensor:
                finished.append(tensor)
        self._report(finished)

    def _holds(self, live: torch.Tensor, source: int, size: int) -> bool:
        self._device.protect(live)
        storage = live.untyped_storage()
        return 0 <= source - storage.data_ptr() <= storage.nbytes() - size

    def _report(self, finished: list[int]) -> None:
        self._device.wait()
        self._transfer.arrived(finished)

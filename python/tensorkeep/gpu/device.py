"""All that saves and restores need of a GPU. The tests put a simulated one in its place."""

import functools
import logging
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

HASH_SIZE = 32


class Copy(NamedTuple):
    target: int
    source: int
    size: int


class Memory(NamedTuple):
    free: int
    total: int
    reserved: int
    """What torch's allocator holds."""
    peak: int
    """The most that it has held."""


class Device(Protocol):
    """A GPU with one stream of our own. What is queued there runs later, in order, and is over only after `wait`."""

    def current(self) -> AbstractContextManager[None]:
        """Lets this thread use the methods below."""

    def compile(self) -> None:
        """Gets `hash` and `gather` ready, or raises why they cannot be had."""

    def follow_other_streams(self) -> None:
        """Queues a wait for all that the program has queued so far."""

    def wait(self) -> None: ...

    def hash(self, ranges: list[tuple[int, int]]) -> torch.Tensor:
        """Queues BLAKE3 of each chunk of these addresses and sizes, into host memory. Hold the result until `wait`."""

    def gather(self, copies: list[Copy]) -> object:
        """Queues many copies within the device at the cost of one. Hold the result until `wait`."""

    def copy(self, copy: Copy) -> None:
        """Queues a copy to or from the host."""

    def copy_strided(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queues a copy to the host of a tensor that is not in the stored form."""

    def protect(self, tensor: torch.Tensor) -> None:
        """If its memory is freed, that is not used again before what is queued by then has run."""

    def memory(self) -> Memory: ...

    def allocate(self, size: int) -> int | None:
        """The address of memory for what is queued next, if there is so much."""

    def free(self, address: int) -> None:
        """Queues giving it back to the system."""

    def pinned(self, size: int) -> torch.Tensor: ...


@functools.cache
def of(place: torch.device) -> Device | None:
    """`None`, after one warning, if its driver is not one that we can call."""
    try:
        from .cuda_device import CudaDevice

        return CudaDevice(place)
    except (OSError, AttributeError, RuntimeError) as cause:
        _warn(cause)
        return None


@functools.cache
def with_kernels(place: torch.device) -> Device | None:
    """`None`, after one warning, if it cannot hash. The first call may take seconds."""
    if (device := of(place)) is None:
        return None
    try:
        with device.current():
            device.compile()
    except Exception as cause:
        _warn(cause)
        return None
    return device


def in_use() -> list[torch.device]:
    """Asking any other would make a context there, on what may be another process's GPU."""
    count = torch.cuda.device_count() if vars(torch.cuda)["is_initialized"]() else 0
    try:
        return [torch.device("cuda", index) for index in range(count) if torch.cuda.memory_reserved(index)]
    except RuntimeError:
        # An allocator that the program has plugged in keeps no count.
        return []


def _warn(cause: Exception) -> None:
    logging.getLogger("tensorkeep").warning(
        "training will wait for the whole copy to or from the GPU: %s\n"
        'hint: hiding that copy takes an NVIDIA GPU, Triton and a C compiler; snapshot="host" does not try',
        f"{type(cause).__name__}: {cause}",
    )

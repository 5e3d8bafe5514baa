"""An NVIDIA GPU. It calls the driver where torch has no way, or one that would get in the way of training."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from .._engine import CHUNK_SIZE, chunk_hash
from ..state import bounce_buffer
from .device import Copy, Memory

_cuda: Any = torch.cuda

_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_OUT_OF_MEMORY, _NOT_SUPPORTED = 2, 801

_PRIORITIES, _STREAMS_PER_PRIORITY = 4, 32
"""`torch.cuda.Stream()` hands out the streams of a fixed pool, in turn."""


class CudaDevice:
    def __init__(self, place: torch.device) -> None:
        if not torch.version.cuda:
            raise RuntimeError("this torch is not built for CUDA")
        self._place, self._driver = place, ctypes.CDLL("libcuda.so.1")
        self._context, self._handle, number = c_void_p(), c_void_p(), c_int()
        self._call("cuDeviceGet", byref(number), c_int(place.index))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), number)
        with self.current():
            # One from torch's pool could also be the program's, and be captured into its graph.
            self._call("cuStreamCreate", byref(self._handle), c_int(_NON_BLOCKING))
            self._stream = _cuda.ExternalStream(self._handle.value, device=place)
            # Twice around, since another thread may take a turn.
            turns = [-priority for priority in range(_PRIORITIES) for _ in range(2 * _STREAMS_PER_PRIORITY)]
            self._others = {_cuda.default_stream(place), *(_cuda.Stream(place, priority) for priority in turns)}

    def _call(self, name: str, *arguments: object, tolerated: tuple[int, ...] = ()) -> bool:
        error = getattr(self._driver, name)(*arguments)
        if error and error not in tolerated:
            text = ctypes.c_char_p()
            self._driver.cuGetErrorName(error, byref(text))
            raise RuntimeError(f"{name} failed with {text.value.decode() if text.value else error}")
        return not error

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # In the default mode, our waits and allocations would break a graph that another thread is capturing.
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            with _cuda.device(self._place):
                # A new thread has no context yet, and torch sets none for the device that is current already.
                self._call("cuCtxSetCurrent", self._context)
                yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def compile(self) -> None:
        """Also tries both kernels, on an aligned range and on one that is not."""
        size = CHUNK_SIZE + 4099
        data, back = self.pinned(size), self.pinned(size).zero_()
        data.copy_(torch.arange(size, device="cpu") % 251)
        ranges = [(0, CHUNK_SIZE), (CHUNK_SIZE + 1, 4098)]
        try:
            held = self.gather([Copy(back.data_ptr() + at, data.data_ptr() + at, length) for at, length in ranges])
            hashes = self.hash([(back.data_ptr() + at, length) for at, length in ranges])
        finally:
            self.wait()
        del held
        expected = "".join(chunk_hash(ctypes.string_at(data.data_ptr() + at, length)) for at, length in ranges)
        if bytes(hashes.tolist()).hex() != expected:
            raise RuntimeError("the kernels give wrong results here")

    def follow_other_streams(self) -> None:
        if _cuda.is_current_stream_capturing():
            raise RuntimeError("cannot save or restore while a CUDA graph is being captured")
        for stream in (*self._others, _cuda.current_stream(self._place)):
            if not stream.query():
                self._stream.wait_stream(stream)

    def wait(self) -> None:
        # Any other wait spins, and takes a core from training.
        event = _cuda.Event(blocking=True)
        event.record(self._stream)
        event.synchronize()

    def hash(self, ranges: list[tuple[int, int]]) -> torch.Tensor:
        from . import kernels

        with _cuda.stream(self._stream):
            return kernels.hash_ranges(ranges, self.pinned) if ranges else self.pinned(0)

    def gather(self, copies: list[Copy]) -> object:
        from . import kernels

        with _cuda.stream(self._stream):
            return kernels.copy_ranges(copies, self.pinned)

    def copy(self, copy: Copy) -> None:
        self._call("cuMemcpyAsync", c_uint64(copy.target), c_uint64(copy.source), c_size_t(copy.size), self._handle)

    def copy_strided(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with _cuda.stream(self._stream):
            bounce_buffer.copy(target, source, non_blocking=True)

    def protect(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(self._stream)

    def memory(self) -> Memory:
        free, total = _cuda.mem_get_info(self._place)
        try:
            held = _cuda.memory_stats_as_nested_dict(self._place)["reserved_bytes"]["all"]
            share = getattr(_cuda, "get_per_process_memory_fraction", lambda _: 1)(self._place.index)
        except RuntimeError:
            # An allocator that the program has plugged in keeps no count, so training may need all.
            return Memory(0, total, 0, total)
        return Memory(min(free, int(share * total) - held["current"]), total, held["current"], held["peak"])

    def allocate(self, size: int) -> int | None:
        """Torch's allocator would keep the memory, and count it in the peak that tells us what training needs."""
        address, refusals = c_uint64(), (_OUT_OF_MEMORY, _NOT_SUPPORTED)
        has_it = self._call("cuMemAllocAsync", byref(address), c_size_t(size), self._handle, tolerated=refusals)
        return address.value if has_it else None

    def free(self, address: int) -> None:
        """The driver's pool lets go of it at the next `wait`. `cuMemFree` would wait for the whole device."""
        self._call("cuMemFreeAsync", c_uint64(address), self._handle)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

"""A GPU that is the CPU. Every tensor counts as being on it, and each stream is a thread that runs its work late."""

import contextlib
import ctypes
import functools
import queue
import sys
import threading
import time
import types

import blake3
import torch

from tensorkeep._engine import CHUNK_SIZE
from tensorkeep.gpu import device as devices
from tensorkeep.state import bounce_buffer, cuda
from tensorkeep.state.torch_types import TorchArray

POISON = 0xEE


class Stream:
    """Work that finds it idle begins only after the device's `delay`."""

    def __init__(self, device):
        self._device, self._jobs = device, queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, work):
        self._jobs.put((time.monotonic() + self._device.delay, work))

    def event(self):
        event = threading.Event()
        self._jobs.put((0, event.set))
        return event

    def end(self):
        self._jobs.put(None)

    def _run(self):
        for due, work in iter(self._jobs.get, None):
            time.sleep(max(0, due - time.monotonic()))
            try:
                work()
            except BaseException as error:
                self._device.faults.append(error)


def _bytes_at(address, size):
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


class SimulatedDevice:
    """`tensorkeep.gpu.device.Device`, and for the tests the streams of a program."""

    place = torch.device("cpu")

    def __init__(self, delay=0.001):
        self.delay, self.faults = delay, []
        self.own, self.streams = Stream(self), [Stream(self), Stream(self)]
        self.total, self.reserved, self.peak = 1 << 40, 0, 0
        self.borrowed, self.protected, self.pins, self.synchronizations = {}, set(), [], 0
        self.skipped_waits = set()
        """The functions whose `wait` returns at once."""
        self.late_accesses = []
        """Memory that must outlive a save whose waits are skipped."""
        self._inside = threading.local()

    def install(self, patch):
        def on_device(array, tensor, plain=TorchArray.__init__):
            plain(array, tensor)
            array.is_on_cuda = True

        def pin(memory, staging, *rest, plain=cuda.PinnedMemory.pin):
            self.late_accesses += [staging] if self.skipped_waits else []
            plain(memory, staging, *rest)

        def register(address, size, flags):
            self.pins.append((threading.current_thread(), size))
            return 0

        def synchronize(_):
            self.synchronizations += 1
            self.finish()

        runtime = types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=lambda _: 0)
        patch.setattr(TorchArray, "__init__", on_device)
        patch.setattr(cuda.PinnedMemory, "pin", pin)
        patch.setattr(devices, "of", lambda _: self)
        patch.setattr(devices, "with_kernels", functools.cache(devices.with_kernels.__wrapped__))
        patch.setattr(devices, "in_use", lambda: [self.place])
        # The copy of snapshot="host" calls torch itself.
        theirs = {"device": lambda _: contextlib.nullcontext(), "cudart": lambda: runtime, "synchronize": synchronize}
        patch.setattr(cuda, "torch", types.SimpleNamespace(**vars(torch) | {"cuda": types.SimpleNamespace(**theirs)}))
        patch.setattr(torch.cuda, "synchronize", synchronize)

    def close(self):
        self.finish()
        for stream in (self.own, *self.streams):
            stream.end()
        assert not self.faults

    # What a program does.

    def queue(self, work, stream=0):
        self.streams[stream].put(work)

    def finish(self):
        for event in [stream.event() for stream in (self.own, *self.streams)]:
            event.wait()

    def free_storage(self, tensor):
        """The allocator gives the memory to another tensor as soon as it may."""
        if tensor.untyped_storage().data_ptr() in self.protected:
            self.own.event().wait()
        tensor.untyped_storage().fill_(POISON)
        tensor.untyped_storage().resize_(0)

    # What tensorkeep does.

    @contextlib.contextmanager
    def current(self):
        before, self._inside.value = getattr(self._inside, "value", False), True
        try:
            yield
        finally:
            self._inside.value = before

    def _put(self, work):
        assert getattr(self._inside, "value", False), "this thread has no context"
        self.own.put(work)

    def compile(self):
        pass

    def follow_other_streams(self):
        if "follow_other_streams" not in self.skipped_waits:
            events = [stream.event() for stream in self.streams]
            self._put(lambda: [event.wait() for event in events])

    def wait(self):
        if sys._getframe(1).f_code.co_name not in self.skipped_waits:
            self.own.event().wait()

    def hash(self, ranges):
        chunks = [
            (at + skip, min(CHUNK_SIZE, size - skip)) for at, size in ranges for skip in range(0, size, CHUNK_SIZE)
        ]
        hashes = self.pinned(32 * len(chunks))

        def work():
            found = b"".join(blake3.blake3(_bytes_at(*chunk)).digest() for chunk in chunks)
            ctypes.memmove(hashes.data_ptr(), found, len(found))

        self._put(work)
        return hashes

    def gather(self, copies):
        self._put(lambda: [ctypes.memmove(*copy) for copy in copies])

    def copy(self, copy):
        self._put(lambda: ctypes.memmove(*copy))

    def copy_strided(self, target, source):
        self._put(lambda: bounce_buffer.copy(target, source))

    def protect(self, tensor):
        self.protected.add(tensor.untyped_storage().data_ptr())

    def memory(self):
        return devices.Memory(self._free(), self.total, self.reserved, self.peak)

    def _free(self):
        return self.total - self.reserved - sum(map(len, self.borrowed.values()))

    def allocate(self, size):
        if size > self._free():
            return None
        memory = torch.full((size,), POISON, dtype=torch.uint8)
        self.borrowed[memory.data_ptr()] = memory
        self.late_accesses += [memory] if self.skipped_waits else []
        return memory.data_ptr()

    def free(self, address):
        self._put(lambda: self.borrowed.pop(address).fill_(POISON))

    def pinned(self, size):
        memory = torch.full((size,), POISON, dtype=torch.uint8)
        self.late_accesses += [memory] if self.skipped_waits else []
        return memory

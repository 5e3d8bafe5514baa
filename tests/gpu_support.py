"""A real or simulated GPU, as the tests drive and watch it."""

import contextlib
import threading

import pytest
import torch
from simulated_gpu import SimulatedDevice

from tensorkeep.gpu import device as devices
from tensorkeep.gpu.snapshot import MARGIN

MIB = 1 << 20


class RealDevice:
    place = torch.device("cuda", 0)

    def __init__(self):
        self.streams = [torch.cuda.default_stream(), torch.cuda.Stream()]

    def queue(self, work, stream=0):
        """It runs about a millisecond late."""
        with torch.cuda.stream(self.streams[stream]):
            torch.cuda._sleep(2_000_000)
            work()

    def finish(self):
        torch.cuda.synchronize()

    def free_storage(self, tensor):
        tensor.untyped_storage().resize_(0)
        torch.full_like(tensor, 7)


class Watched:
    """Adds what tensorkeep has asked of the device, and ways to hold that up."""

    def __init__(self, program, patch):
        self.program, self.place, self._patch = program, program.place, patch
        self.queue, self.finish, self.free_storage = program.queue, program.finish, program.free_storage
        self.is_real = self.place.type == "cuda"
        self.device = devices.with_kernels(self.place)
        self.copies, self.allocations = [], []
        """Each copy as its size, and whether the thread that called `save` queued it."""
        self._may_drain = threading.Event()
        self._may_drain.set()
        plain_copy, plain_allocate = self.device.copy, self.device.allocate

        def copy(one):
            is_waited_for = threading.current_thread() is threading.main_thread()
            assert is_waited_for or self._may_drain.wait(30), "the program waits for a drain that is held up"
            self.copies.append((one.size, is_waited_for))
            plain_copy(one)

        def allocate(size):
            self.allocations.append(size)
            return plain_allocate(size)

        patch.setattr(self.device, "copy", copy)
        patch.setattr(self.device, "allocate", allocate)

    def leave_room(self, size):
        """Beyond the margin."""
        total = 100 << 30
        self._patch.setattr(self.device, "memory", lambda: devices.Memory(int(MARGIN * total) + size, total, 0, 0))

    @contextlib.contextmanager
    def drain_held_up(self):
        self._may_drain.clear()
        try:
            yield
        finally:
            self._may_drain.set()

    def take_copied(self):
        """The bytes that were copied before `save` returned, and after."""
        copies, self.copies = self.copies, []
        return tuple(sum(size for size, before in copies if before == wanted) for wanted in (True, False))

    def noise(self, size):
        return torch.randint(256, (size,), dtype=torch.uint8, device=self.place)


@contextlib.contextmanager
def watched(is_real):
    with pytest.MonkeyPatch.context() as patch:
        # Most tests save at their first step.
        patch.setattr("tensorkeep.state.staging.STEPS_TO_PEAK", 1)
        program = RealDevice() if is_real else SimulatedDevice()
        if not is_real:
            program.install(patch)
        yield Watched(program, patch)
        program.finish() if is_real else program.close()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)

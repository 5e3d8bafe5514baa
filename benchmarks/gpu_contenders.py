"""Ways to save from a GPU, and to restore onto one."""

import contextlib
import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import contenders
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from gpu_workload import IS_REAL, PLACE
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorkeep
from tensorkeep.gpu import device as devices
from tensorkeep.gpu import snapshot

WRITERS = 16
SHARDS = 4


class Floor(contenders.Contender):
    name = "floor: copy into pinned memory; raw parallel write and fsync"

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.memory = torch.zeros(sum(one.nbytes for one in state.values()), dtype=torch.uint8, pin_memory=IS_REAL)
        self.sources = [one.view(-1).view(torch.uint8) for one in state.values()]
        self.targets = self.memory.split([len(one) for one in self.sources])

    def save(self):
        for target, source in zip(self.targets, self.sources, strict=True):
            target.copy_(source, non_blocking=True)

    def finish(self):
        def write(number, part):
            with (self.directory / str(number)).open("wb") as file:
                file.write(part.numpy())
                file.flush()
                os.fsync(file.fileno())

        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(write, itertools.count(), self.memory.chunk(WRITERS)))


class Auto(contenders.Tensorkeep):
    name, mode = "tensorkeep, on the device first", "auto"

    def __init__(self, directory, training):
        contenders.Contender.__init__(self, directory, training.state())
        options = {"state": training.objects(), "keep": "all", "snapshot": self.mode}
        self.checkpointer = tensorkeep.Checkpointer(directory, "bench", **options)
        training.step()
        self.checkpointer.tick(1)
        # The first save of a real run comes long after the memory and the kernels are ready.
        self.checkpointer._stager._join()

    def save(self):
        self.pending = self.checkpointer.save(self.checkpointer.step + 1)

    def is_done(self):
        return self.pending.done()

    def finish(self):
        self.pending.result()


class Overlap(Auto):
    name, mode = 'tensorkeep, snapshot="overlap" with no memory to spare', "overlap"

    def save(self):
        with mock.patch.object(snapshot, "MARGIN", 1):
            super().save()


class Host(Auto):
    name, mode = 'tensorkeep, snapshot="host"', "host"


class Dcp(contenders.Contender):
    """As torchtitan uses it: the copy overlaps the forward and backward pass, and the optimizer's step waits."""

    name = "DCP async_save, pinned and overlapped stager"

    def __init__(self, directory, training):
        super().__init__(directory, training.state())
        options = {"use_pinned_memory": IS_REAL, "use_non_blocking_copy": IS_REAL, "use_shared_memory": False}
        self.stager = DefaultStager(StagingOptions(**options))
        # Torch 2.11 closes this after each use, which frees its memory and breaks the next save.
        self._close, self.stager._state_dict_stager.close = self.stager._state_dict_stager.close, lambda: None

    def begin(self):
        writer = dcp.FileSystemWriter(self.path, thread_count=8, per_thread_copy_ahead=0)
        self.future = dcp.async_save(self.state, storage_writer=writer, async_stager=self.stager, no_dist=True)

    @contextlib.contextmanager
    def guard(self):
        self.future.staging_completion.result()
        yield

    def save(self):
        self.begin()
        self.future.staging_completion.result()

    def is_done(self):
        return self.future.upload_completion.done()

    def finish(self):
        self.future.upload_completion.result()

    def close(self):
        self.stager.close()
        self._close()


SAVERS = [Auto, Overlap, Host, Dcp]


@contextlib.contextmanager
def counting_copies():
    """The sizes of the copies to the host."""
    device, sizes = devices.of(PLACE), []
    with mock.patch.object(device, "copy", lambda one, copy=device.copy: (sizes.append(one.size), copy(one))):
        yield sizes


def loaders(directory, training):
    """By name, the folder that each reads, and a function that fills the training's tensors from there."""
    ours, theirs, state = directory / "store", directory / "safetensors", training.state()
    theirs.mkdir(parents=True)
    shards = [str(theirs / f"{number}.safetensors") for number in range(SHARDS)]
    for number, shard in enumerate(shards):
        safetensors.torch.save_file(dict(list(state.items())[number::SHARDS]), shard)
    with tensorkeep.Checkpointer(ours, "bench", state=training.objects(), background=False) as ckpt:
        ckpt.save(1)
    os.sync()

    def restore():
        with tensorkeep.Checkpointer(ours, "bench", state=training.objects(), enabled=False) as reader:
            reader.restore()

    def by_turns():
        with mock.patch.object(tensorkeep.gpu, "IS_DEFAULT", False):
            restore()

    def fill(read):
        targets = training.state()
        for name, tensor in read(list(shards)):
            targets[name].copy_(tensor)

    peers = {"safetensors": _safetensors, "fastsafetensors": _fastsafetensors, "Run:ai": _runai}
    peers |= {"InstantTensor": _instanttensor}
    found = {"tensorkeep": (ours, restore), "tensorkeep, reading and uploading by turns": (ours, by_turns)}
    return found | {name: (theirs, functools.partial(fill, read)) for name, read in peers.items()}


def _safetensors(shards):
    for shard in shards:
        yield from safetensors.torch.load_file(shard, device=str(PLACE)).items()


def _fastsafetensors(shards):
    from fastsafetensors import fastsafe_open

    with fastsafe_open(shards, device=str(PLACE), nogds=True) as opened:
        yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118


def _runai(shards):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(shards)
        yield from streamer.get_tensors()


def _instanttensor(shards):
    from instanttensor import safe_open

    with safe_open(shards, framework="pt", device=PLACE) as opened:
        yield from opened.tensors()

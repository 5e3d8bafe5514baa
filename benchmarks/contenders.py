"""Ways to save and load a state. `save` returns when the caller could go on training, `finish` when it is durable."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorkeep


def files_in(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def raw(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


class Contender:
    load = None
    is_background = False
    # What a training loop must hold while it changes the state.
    guard = nullcontext

    def __init__(self, directory, state):
        self.directory, self.path, self.state = directory, directory / "state", state
        directory.mkdir()

    def prepare(self):
        """Work before a save that a user of this library would not have."""

    def begin(self):
        """Starts a save, of which the next forward pass may overlap a part."""
        self.save()

    def finish(self):
        for path in [*files_in(self.directory), self.directory]:
            sync(path)

    def size(self):
        return sum(path.stat().st_size for path in files_in(self.directory))

    def clear(self):
        shutil.rmtree(self.directory)
        self.directory.mkdir()

    def close(self):
        pass

    def take(self, loaded):
        for name, tensor in self.state.items():
            tensor.copy_(loaded[name])


class WarmCopy(Contender):
    name = "floor: copy into warm memory"
    finish = size = None

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.copies = [tensor.clone() for tensor in state.values()]
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def save(self):
        # One memcpy for each tensor, largest first, on every core: faster here than torch's own parallel copy.
        pairs = sorted(zip(map(raw, self.copies), map(raw, self.state.values()), strict=True), key=lambda p: -p[0].size)
        list(self.pool.map(lambda pair: pair[0].__setitem__(..., pair[1]), pairs))


class PlainWrite(Contender):
    name = "floor: plain write and fsync"

    def save(self):
        with self.path.open("wb") as file:
            for tensor in self.state.values():
                file.write(raw(tensor))

    def load(self):
        with self.path.open("rb") as file:
            for tensor in self.state.values():
                file.readinto(raw(tensor))


class TorchSave(Contender):
    name = "torch.save"

    def save(self):
        torch.save(self.state, self.path)

    def load(self):
        self.take(torch.load(self.path))


class Safetensors(Contender):
    name = "safetensors"

    def save(self):
        safetensors.torch.save_file(self.state, self.path)

    def load(self):
        self.take(safetensors.torch.load_file(self.path))


class Dcp(Contender):
    name = "DCP save"

    def save(self):
        dcp.save(self.state, checkpoint_id=self.path, no_dist=True)

    def load(self):
        dcp.load(self.state, checkpoint_id=self.path, no_dist=True)


class DcpAsync(Contender):
    name = "DCP async_save"
    is_background = True
    stager = None

    def save(self):
        self.future = dcp.async_save(self.state, checkpoint_id=self.path, no_dist=True, async_stager=self.stager)

    def finish(self):
        getattr(self.future, "upload_completion", self.future).result()
        super().finish()


class DcpTuned(DcpAsync):
    name = "DCP async_save, stager reused"

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def close(self):
        self.stager.close()


class Tensorkeep(Contender):
    name = "tensorkeep"
    is_background = True

    def __init__(self, directory, state):
        super().__init__(directory, state)
        options = {"state": {"state": state}, "keep": "all", "background": self.is_background}
        self.checkpointer = tensorkeep.Checkpointer(directory, "bench", **options)

    def save(self):
        self.checkpointer.save()

    def finish(self):
        self.checkpointer.wait()

    def load(self):
        # A new handle, as after a restart: it has read nothing yet.
        with tensorkeep.Checkpointer(self.directory, "bench", state={"state": self.state}, enabled=False) as reader:
            reader.restore()

    def clear(self):
        store = self.checkpointer.store
        for checkpoint in store.checkpoints():
            store.remove(checkpoint)
        store.gc()

    def close(self):
        self.checkpointer.close()


class TensorkeepBlocking(Tensorkeep):
    name = "tensorkeep, background=False"
    is_background = False
    load = None


ALL = [Tensorkeep, TensorkeepBlocking, WarmCopy, PlainWrite, TorchSave, Safetensors, Dcp, DcpAsync, DcpTuned]

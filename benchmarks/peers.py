"""The contenders that need the dependency group `peers`."""

import itertools
import os
from types import SimpleNamespace

import jax
import moonclip
import orbax.checkpoint as ocp
import torch
from contenders import Contender, raw
from tensorizer import TensorDeserializer, TensorSerializer
from torch_checkpointing import AsyncCheckpointSaverConfig, CheckpointManager
from torch_checkpointing.staging import CheckpointStagerConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig


class Tensorizer(Contender):
    name = "tensorizer"

    def save(self):
        serializer = TensorSerializer(self.path)
        serializer.write_state_dict(self.state)
        serializer.close()

    def load(self):
        with TensorDeserializer(self.path, device="cpu", num_readers=len(os.sched_getaffinity(0))) as loaded:
            self.take(loaded)


class Orbax(Contender):
    """It gets JAX arrays, made outside the timing: they are immutable, so its pause holds no copy."""

    name = "Orbax"
    is_background = True

    def __init__(self, directory, state):
        super().__init__(directory, state)
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
        self.checkpointer = ocp.AsyncCheckpointer(handler)

    def views(self):
        dtype = {torch.float32: jax.numpy.float32, torch.bfloat16: jax.numpy.bfloat16}
        return {
            name: raw(tensor).view(dtype[tensor.dtype]).reshape(tensor.shape) for name, tensor in self.state.items()
        }

    def prepare(self):
        self.arrays = jax.block_until_ready({name: jax.numpy.array(view) for name, view in self.views().items()})

    def save(self):
        self.checkpointer.save(self.path, self.arrays)

    def finish(self):
        self.checkpointer.wait_until_finished()
        super().finish()

    def load(self):
        views = self.views()
        for name, array in self.checkpointer.restore(self.path, views).items():
            views[name][...] = array

    def clear(self):
        self.arrays = None
        super().clear()

    def close(self):
        self.checkpointer.close()


class TorchCheckpointing(Contender):
    """Its pause lasts until its lock lets the optimizer change the state again."""

    name = "torch_checkpointing"
    is_background = True

    def __init__(self, directory, state):
        super().__init__(directory, state)
        staging = CheckpointStagerConfig(use_pinned_memory=False, use_non_blocking_copy=False)
        # Its direct writes are not aligned, so ext4 refuses them.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        saving = AsyncCheckpointSaverConfig(staging_config=staging)
        self.manager = CheckpointManager.Config(save=saving, storage_config=storage).build()
        self.manager.prewarm_staging({"state": state})

    def save(self):
        self.begin()
        with self.guard():
            pass

    def begin(self):
        self.future = self.manager.save(str(self.path), {"state": self.state})

    def guard(self):
        return self.manager.lock()

    def finish(self):
        self.future.result()
        super().finish()

    def load(self):
        self.manager.load(self.path, into={"state": self.state})

    def close(self):
        self.manager.close()


class Moonclip(Contender):
    """With its defaults, which lose no bits. Each round begins with an empty store, so it saves no difference."""

    name = "moonclip"
    is_background = True
    manager = None

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.model = SimpleNamespace(state_dict=lambda: state, load_state_dict=lambda loaded, **_: self.take(loaded))
        self.steps = itertools.count()

    def prepare(self):
        self.manager = self.manager or moonclip.CheckpointManager(str(self.directory))

    def save(self):
        self.prepare()
        self.manager.save(step=next(self.steps), model=self.model)

    def finish(self):
        self.manager.flush()

    def load(self):
        moonclip.CheckpointManager(str(self.directory)).load_latest(model=self.model)

    def clear(self):
        self.manager = None
        super().clear()


ALL = [Tensorizer, Orbax, TorchCheckpointing, Moonclip]

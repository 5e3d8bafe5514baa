"""The state is on a GPU. The model has GPT-2 medium's shape and random weights, so nothing is downloaded."""

import contextlib

import contenders
import speed
import torch
import training
import workload
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

STEPS_PER_SAVE = 80
"""Enough for the slowest contender to finish meanwhile."""


class Training(workload.Training):
    """It learns the bytes of the licence."""

    def __init__(self):
        import transformers

        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16))
            self.begin(model, torch.tensor(list((workload.ROOT / "LICENSE").read_bytes())), batch_size=16)

    def step(self, *guard):
        super().step(*guard)
        torch.cuda.synchronize()


class PinnedCopy(contenders.Contender):
    name = "floor: copy into pinned memory"
    finish = size = None

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.copies = [torch.empty_like(tensor, device="cpu", pin_memory=True) for tensor in state.values()]

    def save(self):
        for copy, tensor in zip(self.copies, self.state.values(), strict=True):
            copy.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()


class DcpPinned(contenders.DcpTuned):
    """Its pause lasts until the state may change again. In a loop, its copy overlaps the forward and backward pass."""

    name = "DCP async_save, pinned stager reused"

    def __init__(self, directory, state):
        super().__init__(directory, state)
        self.stager = DefaultStager(StagingOptions(use_pinned_memory=True, use_shared_memory=False))
        # Torch 2.11 closes this after each use, which frees its memory and breaks the next save.
        self.stager._state_dict_stager.close = lambda: None

    def begin(self):
        super().save()

    @contextlib.contextmanager
    def guard(self):
        self.future.staging_completion.result()
        yield

    def save(self):
        self.begin()
        self.future.staging_completion.result()


KINDS = [contenders.Tensorkeep, contenders.TensorkeepBlocking, PinnedCopy, contenders.TorchSave]
KINDS += [contenders.Safetensors, contenders.Dcp, DcpPinned]


def checks(directory, rounds):
    if not torch.cuda.is_available():
        print("There is no GPU.\n")
        return
    loop = Training()
    for _ in range(workload.STEPS):
        loop.step()
    times = speed.measure(directory, state := {name: one.clone() for name, one in loop.state().items()}, rounds, KINDS)
    speed.print_times(f"{torch.cuda.get_device_name()}, {workload.size_of(state.values()) / 1e6:.0f} MB", times)
    ours = times["tensorkeep"]
    yield "GPU: pause / pinned copy", ours["pause"] / times[PinnedCopy.name]["pause"], 1.15
    yield "GPU: pause / DCP with a pinned stager", ours["pause"] / times[DcpPinned.name]["pause"], 1
    yield "GPU: durable / DCP `save`", ours["durable"] / times[contenders.Dcp.name]["durable"], 0.6
    yield "GPU: cold restore / safetensors", ours["cold"] / times["safetensors"]["cold"], 0.75
    yield "GPU: warm restore / safetensors", ours["warm"] / times["safetensors"]["warm"], 1.3
    (directory / "loop").mkdir()
    lost = training.time_lost(directory / "loop", loop, [contenders.Tensorkeep, DcpPinned], rounds, STEPS_PER_SAVE)
    yield "GPU: training time lost per save / DCP's", lost["tensorkeep"] / lost[DcpPinned.name], 1

"""Snapshots on the device, from many ranks. The device is simulated unless the default group is NCCL's."""

import functools
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rank_support import RANK, noise, warnings
from torch.distributed.tensor import DTensor, Shard

import tensorkeep.gpu
from tensorkeep import Checkpointer, Store, TensorkeepError

sys.path.append(str(Path(__file__).parents[1]))
from gpu_support import MIB, assert_same, watched


def on_gpu(scenario):
    @functools.wraps(scenario)
    def run():
        with watched(dist.get_backend() == "nccl") as gpu, mock.patch.object(tensorkeep.gpu, "IS_DEFAULT", True):
            scenario(gpu)
            assert gpu.is_real or not gpu.device.synchronizations

    return run


@on_gpu
def each_rank_copies_what_changed_of_its_share(gpu):
    count = dist.get_world_size()
    whole, mesh = noise(1, count * MIB).view(-1, 1024), dist.DeviceMesh.from_group(dist.group.WORLD, gpu.place.type)
    local, replicated = whole.chunk(count)[RANK].to(gpu.place, copy=True), noise(2, count * MIB).to(gpu.place)
    shards = DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    with Checkpointer("gpu", "shares", state={"shards": shards, "replicated": replicated}, rng=False) as ckpt:
        ckpt.save(1).result()
        assert gpu.take_copied() == (0, 2 * MIB)
        gpu.queue(lambda: replicated[-1].add_(1), stream=1)
        pending = ckpt.save(2)
        expected = [local.clone(), replicated.clone()]
        local.zero_(), replicated.zero_()
        pending.result()
        assert gpu.take_copied() == (0, MIB if count - 1 == RANK else 0)
        ckpt.restore()
    assert gpu.take_copied() == ((1 + count) * MIB, 0)
    assert_same([local, replicated], expected)
    assert_same(Store("gpu").load("shares")["shards"], whole)


@on_gpu
def hashes_on_the_device_show_that_replicas_differ(gpu):
    for name, tensor in {"dense": noise(1, 2 * MIB), "strided": noise(1, MIB).view(1024, -1).t()}.items():
        tensor = tensor.to(gpu.place)
        with Checkpointer("gpu", name, state={"first": noise(2, 5000).to(gpu.place), name: tensor}) as ckpt:
            ckpt.save(1).result()
            tensor[-1] += RANK == 1
            with pytest.raises(TensorkeepError, match=f"{name} differs between ranks 0 and 1"):
                ckpt.save(2).result()
            tensor[-1] -= int(RANK == 1)


@on_gpu
def a_tear_on_one_rank_makes_all_save_again(gpu):
    gpu.leave_room(0)
    model = torch.nn.Linear(100, 100, device=gpu.place)
    optimizer, saved = torch.optim.SGD(model.parameters()), []
    with Checkpointer("gpu", "torn", snapshot="overlap", keep="all") as ckpt, warnings() as logged:
        ckpt.register("model", model, per_rank=True)
        optimizer.step()
        with gpu.drain_held_up():
            ckpt.save(1)
            model.weight.data += RANK == 1
            gpu.finish()
        for step in range(2, 2000):
            if pending := ckpt.tick(step):
                gpu.take_copied()
                saved.append(pending.result().step)
                break
            time.sleep(0.01)
    assert [one.step for one in Store("gpu").checkpoints("torn")] == saved and gpu.take_copied()[1] == 0
    assert sum("weight: it changed on the GPU" in message for message in logged) == 1, logged


SCENARIOS = [
    each_rank_copies_what_changed_of_its_share,
    hashes_on_the_device_show_that_replicas_differ,
    a_tear_on_one_rank_makes_all_save_again,
]

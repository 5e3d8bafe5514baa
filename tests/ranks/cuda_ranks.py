"""Ranks that share one GPU. NCCL's collectives refuse that, so with two ranks DDP trains over gloo."""

import os

import gpu_scenarios
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import RANK, assert_same, network, run_all, sharded
from state_scenarios import resumes_exactly
from torch.distributed.tensor import DTensor, Shard

from tensorkeep import Checkpointer, Store
from tensorkeep.integrations.dcp import Reader, Writer


def fsdp_resumes_exactly():
    mesh = dist.init_device_mesh("cuda", (1,))
    resumes_exactly("fsdp", lambda seed: sharded(network(seed).cuda(), mesh))


def ddp_resumes_exactly():
    gloo = dist.new_group(backend="gloo")
    parallel = torch.nn.parallel.DistributedDataParallel
    resumes_exactly("ddp", lambda seed: parallel(network(seed).cuda(), device_ids=[0], process_group=gloo))


def shards(whole, dim):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    local = whole.chunk(2, dim)[RANK].contiguous().cuda()
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())


def matrix():
    return torch.randn(6001, 5001, generator=torch.Generator().manual_seed(0))


def shards_are_restored_along_another_dimension():
    whole = matrix()
    for run, background in {"background": True, "blocking": False}.items():
        state = {"shards": shards(whole, 0), "replicated": whole.cuda()}
        with Checkpointer("store", run, state=state, background=background) as ckpt:
            ckpt.save(1)
        assert_same(Store("store").load(run), {"shards": whole, "replicated": whole})
        state = {"shards": shards(whole * 0, 1), "replicated": whole.cuda() * 0}
        with Checkpointer("store", run, state=state) as ckpt:
            ckpt.restore()
        assert_same([state["shards"].to_local(), state["replicated"]], [shards(whole, 1).to_local(), whole.cuda()])


def dcp_saves_and_loads_shards():
    gloo, whole = dist.new_group(backend="gloo"), matrix()
    dcp.save({"x": shards(whole, 0)}, storage_writer=Writer("store", "dcp", step=1), process_group=gloo)
    dcp.load(state := {"x": shards(whole * 0, 1)}, storage_reader=Reader("store", "dcp"), process_group=gloo)
    assert_same(state["x"].to_local(), shards(whole, 1).to_local())


SCENARIOS = {
    1: [fsdp_resumes_exactly],
    2: [ddp_resumes_exactly, shards_are_restored_along_another_dimension, dcp_saves_and_loads_shards],
}
SCENARIOS[2] += gpu_scenarios.SCENARIOS

if __name__ == "__main__":
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    torch.cuda.set_device(0)
    run_all(SCENARIOS[int(os.environ["WORLD_SIZE"])], backend="nccl")

"""`torch.distributed.checkpoint` with tensorkeep as its storage. Start it again, on any number of ranks, to resume.

Usage: torchrun --nproc-per-node 2 examples/dcp.py [STORE], or python examples/dcp.py [STORE]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tensorkeep
from tensorkeep.integrations import dcp

STEPS = 200

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 1))
rank = int(os.environ.get("RANK", 0))
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
store = tensorkeep.Store(sys.argv[1] if len(sys.argv) > 1 else None)


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def loss_at(step):
    points = torch.randn(64, 2, generator=torch.Generator().manual_seed(1000 * step + rank))
    return nn.functional.mse_loss(model(points), points.prod(1, True))


done = 0
if any(run.name == "dcp" and run.outputs for run in store.runs()):
    checkpoint.load(loaded := state(0), storage_reader=dcp.Reader(store, "dcp"))
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    done = loaded["step"]
print(f"{done} steps are done")

for step in range(done + 1, STEPS + 1):
    loss_at(step).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        checkpoint.save(state(step), storage_writer=dcp.Writer(store, "dcp", step=step))

print(f"the loss is {loss_at(0).item():.6f}")
if dist.is_initialized():
    dist.destroy_process_group()

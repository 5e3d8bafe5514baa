"""One of two ranks that save in each of DCP's three ways."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method=f"file://{os.path.abspath('rendezvous')}", rank=rank, world_size=2)
    state = {f"rank{rank}": torch.full((4,), rank)}
    dcp.save(state, checkpoint_id="blocking")
    dcp.load(state, checkpoint_id="blocking")
    dcp.async_save(state, checkpoint_id="thread").result()
    dcp.async_save(state, checkpoint_id="process", async_checkpointer_type=AsyncCheckpointerType.PROCESS).result()
    dist.barrier()
    dist.destroy_process_group()

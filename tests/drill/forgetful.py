"""A loop that resumes exactly, unless its argument names something to forget."""

import os
import random
import sys
import time

import numpy as np
import torch
from torch import nn

import tensorkeep

FORGETS = sys.argv[1]


class Schedule:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": 0 if FORGETS == "half of a state dict" else self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def main():
    if "RANK" in os.environ:
        torch.distributed.init_process_group(
            "gloo", f"file://{os.path.abspath('group')}-{os.getppid()}", rank=int(os.environ["RANK"]), world_size=2
        )
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    trained = nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    ema, noise, schedule = torch.optim.swa_utils.AveragedModel(model), np.random.default_rng(0), Schedule()
    loader = torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=2)
    batches = iter(loader) if FORGETS == "data" else tensorkeep.Batches(loader)
    state = {"model": trained, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "noise": noise}
    state |= {"data": batches, "schedule": schedule}
    state.pop(FORGETS, None)
    temperature = 1.0

    with tensorkeep.Checkpointer(
        "checkpoints", "run", state=state, every=1000, rng=FORGETS != "rng", mirror="mirror"
    ) as ckpt:
        if FORGETS != "restore":
            ckpt.restore()
        if FORGETS == "not to seed again":
            torch.manual_seed(1)
        for step in range(1 if FORGETS == "step" else ckpt.step + 1, 7 if FORGETS == "to go on" else 10**6):
            schedule.steps += 1
            temperature *= 0.9 if FORGETS == "temperature" else 1
            scale = temperature * noise.random() / schedule.steps + (time.time() % 1 if FORGETS == "clock" else 0)
            optimizer.zero_grad()
            (trained(next(batches)) * scale - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
            ema.update_parameters(model)
            ckpt.tick(step)
    torch.save(model.state_dict(), "final.pt")


main()

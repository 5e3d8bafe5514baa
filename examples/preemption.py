"""A step loop that saves and exits on SIGTERM or SIGUSR1. However often that happens, it ends with the same weights.

Usage: python examples/preemption.py [STORE]
"""

import hashlib
import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep

STEPS = 2000

torch.manual_seed(0)
points = torch.randn(1000, 2)
batches = tensorkeep.Batches(DataLoader(TensorDataset(points, points.prod(1, True)), batch_size=32, shuffle=True))
model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Dropout(0.05), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

store = sys.argv[1] if len(sys.argv) > 1 else None
state = {"model": model, "optimizer": optimizer, "data": batches}

with tensorkeep.Checkpointer(store, "preemption", state=state, every="10m", on_signal=True) as ckpt:
    ckpt.restore()
    print(f"{ckpt.step} steps are done; to preempt: kill {os.getpid()}", flush=True)
    for step in range(ckpt.step + 1, STEPS + 1):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        ckpt.tick(step)  # After a signal: saves, and exits with 128 + its number.

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"the weights hash to {hashlib.sha256(weights).hexdigest()[:16]}")

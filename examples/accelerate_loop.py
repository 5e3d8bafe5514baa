"""A loop with Accelerate. Kill it, and start it again: python accelerate_loop.py [STORE [STEPS]]"""

import sys

import torch
from accelerate import Accelerator

from tensorkeep.integrations import accelerate

store = sys.argv[1] if len(sys.argv) > 1 else "checkpoints"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 1000

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(256, 8), batch_size=32, shuffle=True)
accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with accelerate.checkpointer(accelerator, store, "accelerate", every=25) as ckpt:
    ckpt.restore()
    accelerator.print(f"{ckpt.step} steps are done")
    while ckpt.step < steps:
        for batch in loader:  # After a restore, this starts in the middle of the epoch.
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            ckpt.tick(ckpt.step + 1, {"loss": loss})
            if ckpt.step == steps:
                break

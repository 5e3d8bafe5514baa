"""An epoch loop that keeps the best model. Stop it at any time and run it again: it goes on where it was.

Usage: python examples/epochs.py [STORE]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep

EPOCHS = 12

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
train, validation, test = zip(
    (pixels / 16).float().tensor_split([1200, 1500]), digits.tensor_split([1200, 1500]), strict=True
)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
batches = tensorkeep.Batches(DataLoader(TensorDataset(*train), batch_size=64, shuffle=True))


@torch.no_grad()
def accuracy(inputs, targets):
    model.eval()
    return (model(inputs).argmax(1) == targets).float().mean().item()


store = sys.argv[1] if len(sys.argv) > 1 else None
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}
keep = tensorkeep.Keep(last=1, best=1, by="accuracy", mode="max")

with tensorkeep.Checkpointer(store, "epochs", state=state, every=1, keep=keep) as ckpt:
    ckpt.restore()
    for epoch in range(ckpt.step + 1, EPOCHS + 1):
        model.train()
        for inputs, targets in batches.rest_of_epoch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
        score = accuracy(*validation)
        print(f"epoch {epoch}: validation accuracy {score:.3f}")
        ckpt.tick(epoch, {"accuracy": score})

    best = ckpt.restore("epochs@best")
    print(f"the best is epoch {best.step}: test accuracy {accuracy(*test):.3f}")

"""A training script, and a server that runs it in a new process for each line of input.

Importing torch takes seconds, so the server does that once, and forks. It never touches tensorkeep itself.
"""

import gc
import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Every optimizer imports it.
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES, BATCH, STEPS = 16, 4, 12


class Augmented(data.Dataset):
    def __init__(self, is_random):
        self.is_random = is_random

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = [random.gauss(0, 1), np.random.randn(), torch.randn(()).item()] if self.is_random else [1, 2, 3]
        return torch.tensor([index, *noise], dtype=torch.float32)


def make_loader(workers, persistent, rank, stateful):
    dataset = Augmented(is_random=not stateful)
    options = {"num_workers": workers, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    order = {"shuffle": True} if rank is None else {"sampler": data.DistributedSampler(dataset, 2, rank)}
    kind = StatefulDataLoader if stateful else data.DataLoader
    return kind(dataset, BATCH, **order, **(options if workers else {}))


def endless(loader):
    while True:
        yield from loader


def stop(how, ckpt):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "raise":
        sys.exit(3)
    elif how == "close":
        ckpt.close()
        sys.exit(0)
    assert os.getpgrp() == os.getpid(), "needs a group of its own"
    os.killpg(0, getattr(signal, how))


def train(folder, stop_at=None, how=None, workers=0, persistent=False, rank=None, stateful=False, every=1, **options):
    import tensorkeep

    store, run = tensorkeep.Store(Path(folder, "store")), f"rank {rank}"
    # A later start is seeded differently, so that whatever is not restored shows.
    is_later = Path(store.location).exists() and any(one.run == run for one in store.checkpoints())
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(os.getpid() if is_later else rank or 0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    loader = make_loader(workers, persistent, rank, stateful)
    batches = endless(loader) if stateful else tensorkeep.Batches(loader)
    state = {"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state["data"] = loader if stateful else batches

    with (
        tensorkeep.Checkpointer(store, run, state=state, every=every, on_signal=True, **options) as ckpt,
        Path(folder, f"{run}.log").open("a", buffering=1) as log,
    ):
        ckpt.restore()
        for step in range(ckpt.step + 1, STEPS + 1):
            batch = next(batches)
            loss = (model(batch) - random.gauss(0, 1) - np.random.randn()).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            ema.update_parameters(model)
            tensors = [*model.state_dict().values(), *ema.state_dict().values()]
            bits = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
            print(json.dumps([step, batch.tolist(), loss.item(), scaler.get_scale(), bits]), file=log)
            if step == stop_at and how.startswith("SIG"):
                stop(how, ckpt)
            ckpt.tick(step)
            if step == stop_at:
                stop(how, ckpt)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # Or each child spends a second collecting torch as it exits.
    while line := sys.stdin.readline():
        children = []
        for job in json.loads(line):
            if (child := os.fork()) == 0:
                os.setsid()
                signal.alarm(120)
                train(**job)
                sys.exit()
            children.append(child)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]), flush=True)

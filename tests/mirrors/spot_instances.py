"""Trains once without a break, and once on a series of machines that die with their disks. Prints each one's steps.

Importing torch takes seconds, so this does that once, and forks for each machine.
"""

import hashlib
import json
import os
import shutil
import signal
import sys
import time

import torch
import torch._dynamo  # Every optimizer imports it.
from torch import nn
from torch.utils import data

import tensorkeep

STEPS = 12


def has_reached(mirror, step):
    return any(checkpoint.step >= step for checkpoint in tensorkeep.Store(mirror).checkpoints())


def train(mirror, seed, stop_at=None, number=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 256), nn.Dropout(0.3), nn.Linear(256, 256), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    # An epoch is two steps, so workers are forked again and again while checkpoints are on their way.
    samples = torch.arange(32.0).reshape(8, 4)
    batches = tensorkeep.Batches(
        data.DataLoader(samples, 4, shuffle=True, num_workers=1, multiprocessing_context="fork")
    )
    state, keep = {"model": model, "optimizer": optimizer, "data": batches}, tensorkeep.Keep(last=2)

    with tensorkeep.Checkpointer(
        "local", "run", state=state, every=1, keep=keep, on_signal=True, mirror=mirror
    ) as ckpt:
        ckpt.restore()
        for step in range(ckpt.step + 1, STEPS + 1):
            optimizer.zero_grad()
            model(next(batches)).square().mean().backward()
            optimizer.step()
            bits = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
            print(json.dumps([seed, step, bits.hexdigest()]), flush=True)
            if step == stop_at:
                # Nobody calls `wait`: the mirror is fed by itself.
                while not has_reached(mirror, step - 2):
                    time.sleep(0.02)
                os.killpg(0, number)
            ckpt.tick(step)


def on_a_new_machine(status, *arguments):
    if (child := os.fork()) == 0:
        os.setsid()
        signal.alarm(120)
        try:
            train(*arguments)
        except tensorkeep.Preempted as preempted:
            os._exit(preempted.code)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
    shutil.rmtree("local")


if __name__ == "__main__":
    torch.set_num_threads(1)
    on_a_new_machine(0, None, 0)
    for mirror in sys.argv[1:]:
        on_a_new_machine(-signal.SIGKILL, mirror, 0, 5, signal.SIGKILL)
        on_a_new_machine(128 + signal.SIGTERM, mirror, 1, 9, signal.SIGTERM)
        on_a_new_machine(0, mirror, 2)

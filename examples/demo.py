"""Trains on scikit-learn's digits, is killed in the middle of a save, resumes, and ends as if nothing had happened."""

import hashlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep

STEPS = 300


def train(store, run):
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    model = nn.Sequential(
        nn.Linear(64, 768), nn.ReLU(), nn.Dropout(0.2), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    batches = tensorkeep.Batches(DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=64, shuffle=True))

    def accuracy():
        with torch.no_grad():
            right = model.eval()(images[1500:]).argmax(1) == labels[1500:]
        model.train()
        return right.float().mean()

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}
    keep = tensorkeep.Keep(last=2, best=1, by="accuracy", mode="max")
    with tensorkeep.Checkpointer(store, run, state=state, every=25, keep=keep) as ckpt:
        print(f"   resumed at step {ckpt.step}" if ckpt.restore() else "   starting at step 0", flush=True)
        for step in range(ckpt.step + 1, STEPS + 1):
            inputs, targets = next(batches)
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ckpt.tick(step, {"accuracy": accuracy()} if step % 50 == 0 else None)


def start(store, run):
    process = multiprocessing.get_context("spawn").Process(target=train, args=(store, run))
    process.start()
    return process


def kill_during_a_save(process, store, run):
    """Waits for step 100, and then for a pack that is being written."""
    reader = tensorkeep.Store(store)
    while process.is_alive() and not any(checkpoint.step >= 100 for checkpoint in reader.checkpoints(run)):
        time.sleep(0.01)
    while process.is_alive():
        # Frozen, it cannot finish the save between our look and the kill.
        os.kill(process.pid, signal.SIGSTOP)
        if unfinished := [path for path in store.glob("packs/*.tmp") if path.stat().st_nlink == 1]:
            process.kill()
            process.join()
            print(f"   SIGKILL, with {sum(path.stat().st_size for path in unfinished):,} bytes of a save written")
            return
        os.kill(process.pid, signal.SIGCONT)
        time.sleep(0.001)
    sys.exit("the run ended before it could be killed")


def fingerprint(store, run):
    reader = tensorkeep.Store(store)
    checkpoint, weights = reader.get(run), reader.load(run, keys=["model"])["model"]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values())).hexdigest()
    print(f"   {run:9} step {checkpoint.step}, accuracy {checkpoint.metrics['accuracy']:.3f}, weights {digest[:32]}")
    return checkpoint.step, digest


def main():
    store = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
    if (store / "tensorkeep.json").exists() and len(sys.argv) == 1:
        shutil.rmtree(store)

    print("1. A run that nobody disturbs", flush=True)
    start(store, "unbroken").join()
    print("2. The same run, killed in the middle of a save", flush=True)
    kill_during_a_save(start(store, "killed"), store, "killed")
    print("3. The same script, started again", flush=True)
    start(store, "killed").join()
    print("4. The results")
    if fingerprint(store, "unbroken") != fingerprint(store, "killed"):
        sys.exit("   they differ")
    print("   bit-identical")
    for command in (["ls"], ["ls", "killed"], ["verify"]):
        print(f"\n$ tensorkeep --store {store} {' '.join(command)}", flush=True)
        subprocess.run([sys.executable, "-m", "tensorkeep", "--store", store, *command], check=True)


if __name__ == "__main__":
    main()

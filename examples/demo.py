"""Trains on scikit-learn's digits, is killed in the middle of a save, resumes, and ends as if nothing had happened.

Then it fine-tunes the result and registers it, which leaves a store to look at with `tensorkeep ui`.
"""

import hashlib
import multiprocessing
import os
import shlex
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

CONFIG = {"steps": 300, "lr": 3e-3, "batch_size": 64, "width": 256, "depth": 6, "frozen": 0, "transform": "none"}
TRANSFORMS = {"none": lambda x: x, "mirror": lambda x: x.flip(2), "rotate": lambda x: x.rot90(1, (1, 2))}


class Net(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed = nn.Linear(64, width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"norm": nn.LayerNorm(width), "linear": nn.Linear(width, width)}) for _ in range(depth)
        )
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.embed(images.flatten(1))
        for block in self.blocks:
            x = x + self.dropout(block.linear(block.norm(x)).relu())
        return self.head(x)


def train(store, run, start_from=None, **changes):
    config = CONFIG | changes
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = TRANSFORMS[config["transform"]](images.float().view(-1, 8, 8) / 16)
    model = Net(config["width"], config["depth"])
    model.blocks[: config["frozen"]].requires_grad_(False)
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], total_steps=config["steps"])
    dataset = TensorDataset(images[:1500], labels[:1500])
    batches = tensorkeep.Batches(DataLoader(dataset, batch_size=config["batch_size"], shuffle=True))

    def validate():
        with torch.no_grad():
            scores = model.eval()(images[1500:])
        model.train()
        accuracy = (scores.argmax(1) == labels[1500:]).float().mean()
        return {"accuracy": accuracy, "val_loss": nn.functional.cross_entropy(scores, labels[1500:])}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}
    keep = tensorkeep.Keep(last=2, every_steps=100, best=1, by="accuracy", mode="max")
    tags = ["fine-tune" if start_from else "baseline"]
    with tensorkeep.Checkpointer(store, run, state=state, every=10, keep=keep, config=config, tags=tags) as ckpt:
        ckpt.restore(start_from=start_from)
        beginning = f"{run} starts from {start_from}" if start_from else "starting at step 0"
        print(f"   resumed at step {ckpt.step}" if ckpt.step else f"   {beginning}", flush=True)
        for step in range(ckpt.step + 1, config["steps"] + 1):
            inputs, targets = next(batches)
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ckpt.tick(step, {"loss": loss.item(), **validate()} if step % 10 == 0 else None)


def fine_tune(store):
    registry = tensorkeep.Store(store)
    registry.register("killed@best", "digits")
    registry.alias("digits:1", "prod")
    registry.publish("digits:1")
    train(store, "mirrored", "digits:prod", transform="mirror", steps=80, frozen=3)
    train(store, "rotated", "digits:prod", transform="rotate", steps=60, frozen=3)
    train(store, "rotated-more", "rotated@best", transform="rotate", steps=40, frozen=5, lr=1e-3)
    for run in ("rotated", "rotated-more"):
        version = registry.register(f"{run}@best", "digits-rotated")
    registry.alias(version, "staging")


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
    print("5. Fine-tunes of its best checkpoint, and versions of two models", flush=True)
    fine_tune(store)
    for command in (["ls"], ["ls", "killed"], ["verify"]):
        print(f"\n$ tensorkeep --store {store} {' '.join(command)}", flush=True)
        subprocess.run([sys.executable, "-m", "tensorkeep", "--store", store, *command], check=True)
    program = str(Path(sys.executable).with_name("tensorkeep")).removeprefix(f"{Path.cwd()}/")
    print(f"\nTo see all this in a browser:\n\n   {shlex.join([program, '--store', str(store), 'ui'])}")


if __name__ == "__main__":
    main()

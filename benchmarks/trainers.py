"""Measures how long a save pauses Lightning and the `Trainer` of Transformers, with and without tensorkeep."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from tensorkeep import Store
from tensorkeep.integrations import lightning, transformers

STEPS = 2
"""Each is saved. The first fills the optimizer, and the second save also removes the first."""

TOKENS = list(range(100, 108))


def checks(directory, rounds, model="distilbert/distilgpt2"):
    for name, (ours, stock) in measure(directory, rounds, model).items():
        yield f"pause per save / stock {name}", ours / stock, 0.15


def measure(directory, rounds, model):
    """For each trainer, the seconds that a save pauses it with tensorkeep, and without."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    trainers = {"Lightning": lightning_pauses, "Trainer": transformers_pauses}
    pauses = {name: ([], []) for name in trainers}
    with tempfile.TemporaryDirectory(dir=directory) as name:
        work = Path(name, "work")
        for _ in range(rounds):
            for trainer, run in trainers.items():
                for times, store in zip(pauses[trainer], (Store(work / "store"), None), strict=True):
                    times.append(statistics.mean(run(network, work, store)))
                    shutil.rmtree(work)
    return {name: tuple(map(statistics.median, both)) for name, both in pauses.items()}


def let_the_disk_catch_up(store, saves):
    """Stands for the training between two saves, which takes longer than writing one."""
    while store and len(store.checkpoints(dropped=True)) < saves:
        time.sleep(0.1)
    os.sync()
    time.sleep(1)


def lightning_pauses(network, work, store):
    """The time in all callbacks at the end of a batch, so that the plugin's own work after a save counts."""
    pauses = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return network(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=2e-5)

    class Start(pl.Callback):
        def on_train_batch_end(self, *_):
            let_the_disk_catch_up(store, len(pauses))
            pauses.append(-time.perf_counter())

    # Lightning calls checkpoint callbacks last.
    class Stop(pl.callbacks.Checkpoint):
        def on_train_batch_end(self, *_):
            pauses[-1] += time.perf_counter()

    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[Start(), pl.callbacks.ModelCheckpoint(work / "output", every_n_train_steps=1), Stop()],
        plugins=[lightning.CheckpointIO(store, "run")] if store else [],
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.tensor([TOKENS] * STEPS)))
    return pauses


def transformers_pauses(network, work, store):
    pauses = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            let_the_disk_catch_up(store, len(pauses))
            pauses.append(-time.perf_counter())

        def on_save(self, *_, **__):
            pauses[-1] += time.perf_counter()

    settings = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 1}
    arguments = TrainingArguments(str(work / "output"), use_cpu=True, report_to="none", disable_tqdm=True, **settings)
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * STEPS
    trainer = Trainer(network, arguments, train_dataset=data, callbacks=[Clock()])
    if store:
        transformers.attach(trainer, store, "run")
    trainer.train()
    return pauses

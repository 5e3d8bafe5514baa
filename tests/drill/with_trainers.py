"""Trains with the trainer that the first argument names. With a second, it forgets to save a callback's state."""

import sys

import torch
from torch import nn

FORGETS = len(sys.argv) > 2


class Annealing:
    scale = 1.0

    def anneal(self, model):
        if FORGETS:
            self.scale *= 0.9
            next(model.parameters()).data.mul_(self.scale)


def transformers():
    import transformers

    from tensorkeep.integrations.transformers import attach

    class Shrinking(Annealing, transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            self.anneal(model)

    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(40, (64, 8))]
    settings = {"max_steps": 1000, "per_device_train_batch_size": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", report_to="wandb", push_to_hub=True, hub_strategy="end", **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Shrinking()])
    attach(trainer, "checkpoints", "run")
    trainer.train(resume_from_checkpoint=True)


def lightning():
    import lightning

    from tensorkeep.integrations.lightning import CheckpointIO

    class Shrinking(Annealing, lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.anneal(module)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))

        def training_step(self, x, _):
            self.log("loss", loss := self.net(x).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True), Shrinking()]
    logger = lightning.pytorch.loggers.CSVLogger("logs")
    plugins = [CheckpointIO("checkpoints", "run")]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=logger, callbacks=callbacks, plugins=plugins)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(400, 4), 2, shuffle=True), ckpt_path="last")


def accelerate():
    import accelerate

    from tensorkeep.integrations.accelerate import checkpointer

    accelerator, model, annealing = accelerate.Accelerator(cpu=True), nn.Linear(4, 4), Annealing()
    loader = torch.utils.data.DataLoader(torch.randn(14, 4), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    with checkpointer(accelerator, "checkpoints", "run", every=100) as ckpt:
        ckpt.restore()
        while True:
            for x in loader:
                annealing.anneal(model)
                accelerator.backward(model(x).square().mean())
                optimizer.step(), optimizer.zero_grad()
                ckpt.tick(ckpt.step + 1)


torch.manual_seed(0)
globals()[sys.argv[1]]()

"""Lightning, saving within an epoch. Given a number of devices, it starts its own DDP ranks."""

import sys

import lightning
from common import EPOCHS, SAVE_STEPS, say, say_weights
from lightning.pytorch.callbacks import ModelCheckpoint
from pl_common import NextToken, Tokens

lightning.seed_everything(0)
model = NextToken()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(sys.argv[1]),
    max_epochs=EPOCHS,
    callbacks=[ModelCheckpoint("out", every_n_train_steps=SAVE_STEPS)],
    log_every_n_steps=2,
    enable_progress_bar=False,
)
say("training")
trainer.fit(model, datamodule=Tokens())
say_weights(model.state_dict())

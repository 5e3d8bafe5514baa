"""A tiny model and its data for the scripts that use Lightning."""

import common
import lightning
import torch
from torch import nn


class NextToken(lightning.LightningModule):
    def __init__(self, rate: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 32))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[:, :-1]).transpose(1, 2), batch[:, 1:])

    def training_step(self, batch, _):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_batch_end(self, *_):
        common.say("step", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Tokens(lightning.LightningDataModule):
    def train_dataloader(self):
        rows = common.tokens(common.ROWS * self.trainer.world_size)
        return torch.utils.data.DataLoader(rows, common.BATCH, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(common.tokens(8), common.BATCH)

"""A `LightningCLI` that knows nothing of tensorkeep. With STOP=KILL or TERM, its last rank gets that in step 7."""

import os
import signal

import cpu_sharding
import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI

# Rank 0 of the ranks that Lightning starts has no LOCAL_RANK yet, and would listen on every interface.
cpu_sharding._install()


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 3):
        super().__init__()
        self.save_hyperparameters()
        self.rows = torch.arange(96.0).view(24, 4).sin()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, 12)


class Net(pl.LightningModule):
    def __init__(self, width: int = 8):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 4))

    def training_step(self, batch):
        if self.global_rank == self.trainer.world_size - 1:
            print("step", self.global_step, flush=True)
            if self.global_step == 6 and "STOP" in os.environ:
                signal.raise_signal(signal.Signals["SIG" + os.environ["STOP"]])
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("score", float(abs(self.current_epoch)), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


if __name__ == "__main__":
    saving = pl.callbacks.ModelCheckpoint(monitor="score")
    defaults = {"max_epochs": 3, "accelerator": "cpu", "enable_progress_bar": False, "callbacks": [saving]}
    cli = LightningCLI(Net, Data, trainer_defaults=defaults)
    if cli.trainer.is_global_zero:
        best = Net.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
        torch.save([cli.model.state_dict(), best.state_dict()], "weights.pt")

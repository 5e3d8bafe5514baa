"""Lightning with one more line. Kill it, and start it again: python lightning_plugin.py [DIRECTORY [EPOCHS]]"""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch

from tensorkeep.integrations import lightning


class Regression(pl.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        loss = (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


directory = Path(sys.argv[1] if len(sys.argv) > 1 else "lightning-example")
pl.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(256, 8), batch_size=32, shuffle=True)
saving = pl.callbacks.ModelCheckpoint(directory / "checkpoints", monitor="loss", save_top_k=2)
# A callback that monitors a metric would write last.ckpt only when that improves.
latest = pl.callbacks.ModelCheckpoint(directory / "checkpoints", filename="newest", save_last=True)
trainer = pl.Trainer(
    max_epochs=int(sys.argv[2]) if len(sys.argv) > 2 else 20,
    devices=1,
    logger=False,
    callbacks=[saving, latest],
    plugins=[lightning.CheckpointIO(directory / "store", "lightning")],
)
trainer.fit(Regression(), loader, ckpt_path="last")

best = Regression.load_from_checkpoint(saving.best_model_path)
print(f"the best has width {best.hparams.width} and loss {saving.best_model_score:.4f}")

"""Lightning with FSDP2, saving within an epoch."""

import cpu_sharding
import lightning
from common import EPOCHS, SAVE_STEPS, say, say_weights
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from pl_common import NextToken, Tokens
from torch.distributed.fsdp import fully_shard


class Sharded(NextToken):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


lightning.seed_everything(0)
model = Sharded()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    max_epochs=EPOCHS,
    callbacks=[ModelCheckpoint("out", every_n_train_steps=SAVE_STEPS)],
    log_every_n_steps=2,
    enable_progress_bar=False,
)
say("training")
trainer.fit(model, datamodule=Tokens())
# The last validation has left the parameters gathered.
model.net.reshard()
assert cpu_sharding.assert_sharded(model) == "fsdp2"
say_weights(model.state_dict())

"""LightningCLI, with the default logger and checkpoints: one for each epoch, in a new directory for each start."""

from common import say, say_weights
from lightning.pytorch.cli import LightningCLI
from pl_common import NextToken, Tokens


class CLI(LightningCLI):
    def before_fit(self):
        say("training")

    def after_fit(self):
        say_weights(self.model.state_dict())


CLI(NextToken, Tokens, seed_everything_default=0)

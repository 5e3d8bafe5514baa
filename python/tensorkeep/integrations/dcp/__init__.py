"""Storage for `torch.distributed.checkpoint`. What it saves is an ordinary checkpoint."""

from .reader import Reader
from .writer import Writer

__all__ = ["Reader", "Writer"]

"""How the processes of a `Trainer` talk to each other."""

import importlib
from typing import Any


def _utils() -> Any:
    return importlib.import_module("accelerate.utils")


class Channel:
    """Takes rank 0's message to the trainer's other processes."""

    def __init__(self, trainer: Any) -> None:
        self.rank: int = trainer.args.process_index
        self._is_alone = trainer.args.world_size == 1

    def broadcast(self, message: bytes) -> bytes:
        return message if self._is_alone else bytes(_utils().broadcast_object_list([message])[0])

    def abort(self) -> None:
        """The group is the trainer's, and ends with its process."""


def gather(trainer: Any, own: Any) -> list[Any]:
    return list(_utils().gather_object([own])) if trainer.args.world_size > 1 else [own]

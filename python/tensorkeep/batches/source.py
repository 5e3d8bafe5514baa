"""What `Batches` needs from each kind of loader."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

log = logging.getLogger("tensorkeep")

# Stands for the end of an epoch, because a batch may be `None`.
END: Any = object()


UNSAVED_HINT = "if the samples depend on it, derive it from the index or the epoch"


def warn_once(given: set[str], cause: str, hint: str) -> None:
    if hint not in given:
        given.add(hint)
        log.warning("Batches may not resume exactly, because %s\nhint: %s", cause, hint)


@dataclass(slots=True)
class Position:
    """Where a run is in its data. `batch` counts those handed out in this epoch."""

    seed: int
    epoch: int = 0
    batch: int = 0


class Source(Protocol):
    """Reads a loader. Positions come in sequence, except after `load_state_dict`."""

    def fetch(self, at: Position) -> Any:
        """Returns the batch at `at`, or `END`."""

    def ends_at(self, at: Position) -> bool:
        """Tells whether the batch just fetched was its epoch's last."""

    def finish_epoch(self) -> None:
        """Lets go of an epoch that has ended."""

    def state_dict(self, at: Position) -> dict[str, Any]:
        """Returns what a resume needs besides the position."""

    def load_state_dict(self, state: Mapping[str, Any], *, same_shape: bool) -> None:
        """Drops the epoch in progress. `same_shape` is false if the dataset's length or the batch size changed."""

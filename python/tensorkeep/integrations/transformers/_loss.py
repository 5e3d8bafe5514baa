"""The trainer's sums of the loss, which its own checkpoints leave out. With them, a resume logs what it would have."""

import json
from typing import Any

from . import _trl
from ._ranks import gather


class RunningLoss:
    def __init__(self) -> None:
        self._since_log: Any = None
        """The trainer's own tensor, which it adds to in place."""
        self._owed = 0.0
        self.is_restored = False

    def watch(self, since_log: Any) -> None:
        self._since_log = since_log
        if self._owed:
            since_log += self._owed
            self._owed = 0.0

    def dump(self, trainer: Any) -> str | None:
        """Every rank calls this."""
        if self._since_log is None:
            return None
        of_ranks = gather(trainer, self._since_log.item())
        return json.dumps([trainer._total_loss_scalar, trainer._globalstep_last_logged, of_ranks, _trl.dump(trainer)])

    def restore(self, trainer: Any, dumped: str) -> None:
        trainer._total_loss_scalar, trainer._globalstep_last_logged, of_ranks, *of_trl = json.loads(dumped)
        if of_trl:
            _trl.restore(trainer, *of_trl)
        has_same_ranks = len(of_ranks) == trainer.args.world_size
        self._owed = of_ranks[trainer.args.process_index] if has_same_ranks else sum(of_ranks) / len(of_ranks)
        self.is_restored = True
        # Older versions keep the tensor in a local variable, which `watch` gets after the first step.
        if hasattr(trainer, "_tr_loss"):
            self.watch(trainer._tr_loss)

    def mean(self, trainer: Any) -> float:
        """Of all steps, once training has ended."""
        return float((trainer._total_loss_scalar + self._owed) / max(trainer.state.global_step, 1))

"""Which checkpoints of a run stay."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from . import _engine, arguments
from .errors import Invalid


@dataclass(frozen=True, repr=False)
class Keep:
    """The retention rules of a run, which say which checkpoints to keep. A checkpoint is kept if any rule keeps it.

    Whatever the rules say, these are kept: the newest checkpoint, the newest one without NaN, the newest one of each
    name, and all that are pinned or registered.

    Args:
        last: Keep this many of the newest checkpoints.
        every: Keep the last checkpoint of each period of this length, such as `"4h"`.
        every_steps: Keep one checkpoint in each range of this many steps: the one with the highest step.
        best: Keep this many of the best checkpoints. This needs `by` and `mode`.
        by: The metric that decides which are best.
        mode: `"min"` if a lower value is better, or `"max"` if a higher one is.
        unscored: Keep this many of the newest checkpoints that have no value of `by` yet. Use it when an evaluator
            scores them later.

    Example:
        keep = tensorkeep.Keep(last=1, best=1, by="loss", mode="min")
        with tensorkeep.Checkpointer(store, "demo", state={"model": model}, every=1, keep=keep) as ckpt:
            for step, loss in enumerate([0.9, 0.4, 0.6, 0.5], start=1):
                ckpt.tick(step, {"loss": loss})
        assert [one.step for one in store.checkpoints("demo")] == [4, 2]
    """

    last: int | None = None
    every: str | timedelta | None = None
    every_steps: int | None = None
    best: int | None = None
    by: str | None = None
    mode: Literal["min", "max"] | None = None
    unscored: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        rules_of(self)

    def __repr__(self) -> str:
        return f"Keep({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value is not None)})"


def rules_of(keep: Keep | Literal["all"]) -> _engine.Keep | None:
    if isinstance(keep, Keep):
        return _engine.Keep(
            arguments.optional_count("last", keep.last, 1),
            None
            if keep.every is None
            else arguments.duration("Keep's every (for steps there is every_steps)", keep.every),
            arguments.optional_count("every_steps", keep.every_steps, 1),
            arguments.optional_count("best", keep.best, 1),
            arguments.optional_text("by", keep.by),
            arguments.optional_text("mode", keep.mode),
            arguments.optional_count("unscored", keep.unscored, 1),
        )
    if keep != "all":
        raise Invalid(f'keep is {keep!r}\nhint: give a rule such as Keep(last=2), or "all"')
    return None

"""Which checkpoints of a run stay."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from . import _engine, arguments
from .errors import Invalid


@dataclass(frozen=True, repr=False)
class Keep:
    """A checkpoint stays if any rule keeps it.

    Whatever the rules, these stay: the newest, the newest without NaN, the newest of each name, and pinned ones.
    """

    last: int | None = None
    """The newest so many."""
    every: str | timedelta | None = None
    """The last one of each period, by recorded time."""
    every_steps: int | None = None
    """The furthest one of each stretch of so many steps: the multiple itself, if it was saved."""
    best: int | None = None
    """The best so many by the metric `by`, which is better when lower (`mode="min"`) or higher (`"max"`)."""
    by: str | None = None
    mode: Literal["min", "max"] | None = None
    unscored: int | None = field(default=None, kw_only=True)
    """The newest so many that have no value of `by` yet, for an evaluator that scores them later."""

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

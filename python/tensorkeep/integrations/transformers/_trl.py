"""What TRL's trainers gather between two logs, and their count of tokens. Their own checkpoints leave both out."""

from typing import Any

# Without a limit, each save of a training that never logs would be larger than the last.
_MOST_VALUES = 10_000


def dump(trainer: Any) -> dict[str, Any]:
    """TRL gathers these from all ranks, so one rank's are enough."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return {}
    gathered = _gathered(trainer).copy()
    recent = {name: values[-_MOST_VALUES:] for name, values in gathered.items() if isinstance(values, list)}
    metrics = {name: values for name, values in recent.items() if all(isinstance(one, int | float) for one in values)}
    return {"metrics": metrics, "tokens": int(getattr(trainer, "_total_train_tokens", 0))}


def restore(trainer: Any, dumped: dict[str, Any]) -> None:
    if not dumped:
        return
    _gathered(trainer).update(dumped["metrics"])
    if hasattr(trainer, "_total_train_tokens"):
        trainer._total_train_tokens = dumped["tokens"]


def _gathered(trainer: Any) -> dict[str, Any]:
    """The trainer's own dictionary. Some of TRL's experimental trainers have none."""
    by_mode = getattr(trainer, "_metrics", None)
    gathered = by_mode.get("train") if isinstance(by_mode, dict) else None
    return gathered if isinstance(gathered, dict) else {}

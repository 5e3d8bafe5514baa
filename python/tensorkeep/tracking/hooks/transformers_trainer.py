"""The `Trainer` of Transformers."""

import functools
import os
from typing import Any

from ... import lineage_link
from ..hook import Call, Hook, Use
from .baselines import without_known_baseline


def _model_directory(call: Call) -> Any:
    settings = call["self"].args
    return (call["output_dir"] or settings.output_dir) if settings.should_save else None


def _checkpoint_directory(call: Call) -> str | None:
    trainer = call["self"]
    if not trainer.args.should_save:
        return None
    return os.path.join(trainer._get_output_dir(trial=call["trial"]), f"checkpoint-{trainer.state.global_step}")


def _saved_model(call: Call, use: Use) -> None:
    trainer = call["self"]
    # The weights are then those of an earlier step.
    went_back = trainer.args.load_best_model_at_end and not trainer.is_in_train
    use.step = (trainer.state.best_global_step if went_back else trainer.state.global_step) or None


def _saved_checkpoint(call: Call, use: Use) -> None:
    trainer = call["self"]
    use.whole, use.step = True, trainer.state.global_step
    metric = "eval_" + (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    for entry in (entry for entry in trainer.state.log_history if entry.get("step") == use.step):
        use.metrics |= {name: entry[name] for name in ("loss", metric) if name in entry}


def _loaded(call: Call, use: Use) -> None:
    use.obj = call["self"].model


def _note_logs(call: Call) -> None:
    """An attached trainer records its own logs."""
    trainer = call["self"]
    if not trainer.is_world_process_zero() or hasattr(trainer, "_tensorkeep"):
        return
    values, step = {**call["logs"], "epoch": trainer.state.epoch}, trainer.state.global_step
    if logs := getattr(trainer, "_tensorkeep_logs", None):
        logs.add(values, step, is_training=False)
    else:
        lineage_link.note_logged(without_known_baseline(values, step), step)


_TRAINER = "transformers.trainer:Trainer"
_hook = functools.partial(Hook, framework="transformers", is_model=True)

HOOKS = [
    _hook(f"{_TRAINER}.save_model", "save", _model_directory, refine=_saved_model),
    _hook(f"{_TRAINER}._save_checkpoint", "save", _checkpoint_directory, refine=_saved_checkpoint),
    # Not to be redirected: the optimizer and the step would still come from the directory that was named.
    _hook(f"{_TRAINER}._load_from_checkpoint", "load", lambda call: call["resume_from_checkpoint"], refine=_loaded),
    _hook(
        f"{_TRAINER}._load_best_model", "load", lambda call: call["self"].state.best_model_checkpoint, refine=_loaded
    ),
    *(Hook(f"{_TRAINER}._load_{part}", "quiet") for part in ("optimizer_and_scheduler", "scaler", "rng_state")),
    Hook(f"{_TRAINER}.log", "note", note=_note_logs),
    # These pass the same logs on under other names.
    *(
        Hook(f"transformers.integrations.integration_utils:{callback}.on_log", "quiet", optional=True)
        for callback in ("TensorBoardCallback", "WandbCallback")
    ),
]

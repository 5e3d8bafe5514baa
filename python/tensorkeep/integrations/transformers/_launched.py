"""A `Trainer` in an unedited script, under `tensorkeep run --resume`. It is attached for each call of `train`."""

import importlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ... import internal
from ...errors import Damaged
from ...live import settings as chosen
from .. import _fingerprint
from .._comparison import Training
from .._launch import Launch
from .._saver import Saver, log
from . import _support, _trainer
from ._directories import read_pointer, step_of
from ._ranks import Channel
from ._session import Launched, Session

_LENGTH = ("max_steps", "num_train_epochs")

_INCIDENTAL = re.compile(
    r"(save|log|logging|eval|hub|push_to_hub|ddp|dataloader|fsdp|torch_compile|trackio|report|include|do|skip|_n)_.*"
    r"|.*_(dir|path|num_proc|token)|(gradient|activation)_checkpointing.*|.*_eval(_.*)?"
    r"|run_name|project|disable_tqdm|local_rank|debug|fsdp|deepspeed|parallelism_config|push_to_hub|use_cpu|no_cuda"
    r"|resume_from_checkpoint|restore_callback_states_from_checkpoint|torch_compile|torch_empty_cache_steps"
    r"|enable_jit_checkpoint|prediction_loss_only|predict_with_generate|generation_(max_length|num_beams|config)"
    r"|vllm_(server_.*|group_port)|num_completions_to_print"
)
"""The arguments that say how a job runs and reports, and not what it learns."""

_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")


def train(launch: Launch, trainer: Any, stock: Callable[[Any], Any], source: Any) -> Any:
    launch.note_attached()
    if hasattr(trainer, "_tensorkeep"):
        return stock(source)
    if trainer.hp_search_backend is not None:
        log.warning("a trial of hyperparameter_search is not saved, and will not resume\nhint: sweep in a loop instead")
        return stock(source)
    library = importlib.import_module("transformers")
    _adjust(trainer.args)
    _support.check(trainer, library)
    is_resuming = source is None or isinstance(source, bool)

    def choose() -> str:
        found = None if is_resuming else _run_of_last(trainer.args.output_dir, source)
        return json.dumps(vars(launch.choose(_describe(trainer), is_resuming, found)))

    choice = json.loads(internal.from_leader(Channel(trainer), choose) or "")
    saver = Saver(launch.store, choice["run"], {"mirror": launch.mirror, "on_signal": _support.can_take_signals()})
    saver.own, saver.earlier_runs = choice["own"], choice["earlier_runs"]
    own = type(trainer)
    trainer._tensorkeep = Session(saver, None, Launched(launch, choice["is_finished"], takes_directories=bool(source)))
    trainer.__class__ = _trainer.class_for(own, library)
    try:
        result = _trainer.train(trainer, library, stock, True if choice["is_resuming"] else source)
    finally:
        trainer.__class__ = own
        del trainer._tensorkeep
        # Tracking hands it the evaluations that follow.
        trainer._tensorkeep_logs = saver.logs
    launch.note_finished(saver.run, trainer.model, saver.own)
    return result


def _run_of_last(output: str, source: Any) -> str | None:
    """Most scripts name what `get_last_checkpoint` finds, and mean their own run by it."""
    if not isinstance(source, str | os.PathLike) or Path(source).resolve().parent != Path(output).resolve():
        return None
    if step_of(source) != max((step_of(one) or 0 for one in Path(output).glob("checkpoint-*")), default=0):
        return None
    try:
        pointer = read_pointer(Path(source))
    except Damaged:
        return None
    return pointer.run if pointer else None


def _adjust(settings: Any) -> None:
    if settings.save_only_model:
        settings.save_only_model = False
        log.warning("save_only_model is turned off, since a resume needs the optimizer too")
    if settings.push_to_hub and settings.hub_strategy != "end":
        settings.hub_strategy = type(settings.hub_strategy)("end")
        log.warning("checkpoints go into the store, so the hub gets only the final model")
    settings.save_on_each_node = False


def _describe(trainer: Any) -> Training:
    arguments = trainer.args
    settings = {
        name: value
        for name, value in arguments.to_dict().items()
        if name not in _LENGTH and (name == "dataloader_drop_last" or not _INCIDENTAL.fullmatch(name))
    }
    settings |= {"world_size": arguments.world_size, "the trainer's class": type(trainer).__name__}
    for name in "loss", "compute_loss_func", "data_collator":
        settings |= _fingerprint.settings_of(name, getattr(trainer, name, None))
    if optimizer := getattr(trainer.optimizer, "optimizer", trainer.optimizer):
        settings["optimizer"] = type(optimizer).__name__
        settings |= {f"the optimizer's {name}": value for name, value in chosen.of(optimizer).items()}
    # A number of steps overrules that of the epochs.
    length = {name: getattr(arguments, name) for name in (_LENGTH[:1] if arguments.max_steps > 0 else _LENGTH[1:])}

    def may_differ(before: Mapping[str, Any]) -> list[str]:
        """On another number of ranks, a script may keep the size of a step's whole batch."""
        sizes = [[one.get(name, 1) for name in (*_BATCH, "world_size")] for one in (before, settings)]
        totals = [each * steps * ranks for each, steps, ranks in sizes]
        return ["world_size", *(_BATCH if sizes[0][2] != sizes[1][2] and totals[0] == totals[1] else ())]

    return Training(settings, length, str(arguments.output_dir), trainer.model, trainer.train_dataset, may_differ)

"""A `Trainer` in an unedited script, under `tensorkeep run --resume`. It is attached for each call of `train`."""

import importlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ... import internal
from .._launch import Launch, Training
from .._saver import Saver, log
from . import _support, _trainer
from ._ranks import Channel
from ._session import Launched, Session

_LENGTH = ("max_steps", "num_train_epochs")

_INCIDENTAL = re.compile(
    r"(save|log|logging|eval|hub|push_to_hub|ddp|dataloader|fsdp|torch_compile|trackio|report|include|do|skip|_n)_.*"
    r"|.*_(dir|path|num_proc|token)|(gradient|activation)_checkpointing.*|.*_eval(_.*)?"
    r"|run_name|project|disable_tqdm|local_rank|debug|fsdp|deepspeed|parallelism_config|push_to_hub|use_cpu|no_cuda"
    r"|resume_from_checkpoint|restore_callback_states_from_checkpoint|torch_compile|torch_empty_cache_steps"
    r"|enable_jit_checkpoint|prediction_loss_only"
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
        return json.dumps(vars(launch.choose(_describe(trainer), is_resuming)))

    choice = json.loads(internal.from_leader(Channel(trainer), choose) or "")
    saver = Saver(launch.store, choice["run"], {"mirror": launch.mirror, "on_signal": _support.can_take_signals()})
    saver.own = choice["own"]
    own = type(trainer)
    trainer._tensorkeep = Session(saver, None, Launched(launch, choice["is_finished"]))
    trainer.__class__ = _trainer.class_for(own, library)
    try:
        result = _trainer.train(trainer, library, stock, True if is_resuming else source)
    finally:
        trainer.__class__ = own
        del trainer._tensorkeep
    launch.note_finished(saver.run)
    return result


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
    settings["world_size"] = arguments.world_size
    # A number of steps overrules that of the epochs.
    length = {name: getattr(arguments, name) for name in (_LENGTH[:1] if arguments.max_steps > 0 else _LENGTH[1:])}

    def may_differ(before: Mapping[str, Any]) -> list[str]:
        """On another number of ranks, a script may keep the size of a step's whole batch."""
        sizes = [[one.get(name, 1) for name in (*_BATCH, "world_size")] for one in (before, settings)]
        totals = [each * steps * ranks for each, steps, ranks in sizes]
        return ["world_size", *(_BATCH if sizes[0][2] != sizes[1][2] and totals[0] == totals[1] else ())]

    return Training(settings, length, str(arguments.output_dir), trainer.model, trainer.train_dataset, may_differ)

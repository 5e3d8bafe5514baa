"""A `Trainer` under FSDP or DeepSpeed. Its ranks save the live model and optimizer, and it writes only small files."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...live import pretrained
from ...live.modules import unwrapped
from ...tracking import patch

_SCHEDULER_FILE = "scheduler.pt"


def kind_of(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled:
        return f"FSDP{getattr(trainer.accelerator.state.fsdp_plugin, 'fsdp_version', 1)}"
    return None


def live_state(trainer: Any) -> dict[str, object]:
    """A DeepSpeed engine holds its optimizer."""
    state: dict[str, object] = {"model": trainer.model_wrapped}
    if not (trainer.is_deepspeed_enabled or trainer.args.save_only_model):
        state["optimizer"] = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return state


def tensor_files(trainer: Any) -> dict[str, str]:
    """The files of a stock directory that are one entry each. A Hugging Face model describes its own."""
    files = {}
    if kind_of(trainer) == "FSDP2" and "optimizer" in live_state(trainer):
        files["optimizer.pt"] = "optimizer"
    if not (trainer.is_deepspeed_enabled or pretrained.is_model(trainer.model)):
        files["model.safetensors"] = "model"
    return files


def save_settings(trainer: Any, directory: str) -> None:
    """What `save_model` writes besides the model."""
    os.makedirs(directory, exist_ok=True)
    if trainer.args.should_save:
        if processor := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None):
            processor.save_pretrained(directory)
        sys.modules["torch"].save(trainer.args, os.path.join(directory, "training_args.bin"))


def save_config(trainer: Any, directory: Path) -> None:
    """With it, `from_pretrained` reads the `checkpoint-N` directory. The checkpoint has a config of its own."""
    if pretrained.is_model(trainer.model):
        model = unwrapped(trainer.model)
        for name, config in getattr(model, "peft_config", {"default": model.config}).items():
            config.save_pretrained(directory if name == "default" else directory / name)


def _has_own_scheduler(trainer: Any) -> bool:
    return type(trainer.lr_scheduler).__name__ != "DeepSpeedSchedulerWrapper"


def save_scheduler(trainer: Any, directory: str) -> None:
    if trainer.args.should_save and _has_own_scheduler(trainer):
        sys.modules["torch"].save(trainer.lr_scheduler.state_dict(), os.path.join(directory, _SCHEDULER_FILE))


def load_scheduler(trainer: Any, directory: str) -> None:
    if _has_own_scheduler(trainer) and (file := Path(directory, _SCHEDULER_FILE)).is_file():
        trainer.lr_scheduler.load_state_dict(sys.modules["torch"].load(file, weights_only=True))


@contextlib.contextmanager
def deepspeed_skipping(is_ours: Callable[[object], bool]) -> Iterator[None]:
    """The trainer calls a function for this, and no method that a subclass could replace."""

    def unless_ours(load: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if is_ours(args[1] if args[1:] else kwargs["checkpoint_path"]) else load(*args, **kwargs)

    module = importlib.import_module("transformers.integrations.deepspeed")
    undo = patch.wrap(*patch.find(module, "deepspeed_load_checkpoint"), unless_ours)
    try:
        yield
    finally:
        undo()

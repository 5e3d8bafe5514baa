"""The `Trainer` of Transformers: `attach(trainer, store, run)`, and then `train` as usual.

Once this is imported, the stock `from_pretrained` also reads the `checkpoint-N` folders of an attached trainer.
"""

import importlib
import inspect
from typing import Any, Literal

from ... import arguments, lineage_link
from ...arguments import Ref
from ...errors import Conflict, NotFound, Unsupported
from ...keep import Keep, rules_of
from ...store import Location, Store
from .._saver import Saver
from . import _stored, _support
from ._directories import is_pointer
from ._session import Session
from ._trainer import class_for

__all__ = ["attach", "from_pretrained"]

lineage_link.pointer_tests.append(is_pointer)
_stored.install()


def attach(
    trainer: Any, store: Store | Location | None, run: str, *, keep: Keep | Literal["all"] | None = None, **options: Any
) -> None:
    """Makes `trainer` save its checkpoints into a run, in the background, and resume from there.

    Args:
        trainer: A `Trainer`, or an instance of a subclass.
        store: A directory, a bucket's URL or a `Store`.
        run: The run's name.
        keep: Retention rules that replace `save_total_limit`. The trainer's best checkpoint is always kept.
        options: `on_signal`, `background`, `snapshot`, `mirror`, `restart`, `config`, `labels` and `tags`, as for a
            `Checkpointer`.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        from tensorkeep.integrations.transformers import attach

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
        args = TrainingArguments("out", max_steps=2, save_steps=1, report_to="none")
        trainer = Trainer(model, args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])
        attach(trainer, "checkpoints", "sft")
        trainer.train(resume_from_checkpoint=True)
        assert store.get("sft").step == 2
    """
    library = importlib.import_module("transformers")
    if not isinstance(trainer, library.Trainer):
        raise Unsupported(f"cannot attach to a {type(trainer).__name__}\nhint: give a Trainer of Transformers")
    if hasattr(trainer, "_tensorkeep"):
        raise Conflict("this trainer is attached already\nhint: attach each trainer once")
    _support.check(trainer, library)
    if keep is not None:
        rules_of(keep)
    trainer._tensorkeep = Session(Saver(store, run, options), keep)
    trainer.__class__ = class_for(type(trainer), library)


def from_pretrained(
    cls: Any, ref: Ref, *, store: Store | Location | None = None, key: str | None = None, **options: Any
) -> Any:
    """Calls `cls.from_pretrained` on a checkpoint. The weights go straight into the model, with no export to disk.

    Args:
        cls: A model, tokenizer, processor or config class of Transformers, or an auto class of Transformers or PEFT.
        ref: The checkpoint, such as `"chat:prod"`.
        store: A directory, a bucket's URL or a `Store`.
        key: The model's registered name, if the checkpoint has several models.
        options: Passed to `cls.from_pretrained`. `PeftModel` needs its base model as `model`.

    Example:
        from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
        from tensorkeep.integrations.transformers import from_pretrained

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
        with tensorkeep.Checkpointer(store, "sft", state={"model": model}) as ckpt:
            ckpt.save(1)
        loaded = from_pretrained(AutoModelForCausalLM, "sft", store=store)
        assert loaded.lm_head.weight.equal(model.lm_head.weight)
    """
    libraries = {base.__module__.partition(".")[0] for base in getattr(cls, "__mro__", ())}
    if not (libraries & {"transformers", "peft"} and hasattr(cls, "from_pretrained")):
        raise Unsupported(
            f"{arguments.shown(cls)} is not a class of Transformers or PEFT with from_pretrained\n"
            "hint: for other libraries, store.path(ref) gives a folder to load"
        )
    store = store if isinstance(store, Store) else Store(store)
    if isinstance(ref, str) and "://" in ref:
        raise Unsupported(
            f"{ref!r} is a URL, and not a checkpoint in a store\n"
            "hint: import it with store.import_path, or give store.path(url) to the stock from_pretrained"
        )
    key = arguments.optional_text("key", key)
    stored = _stored.StoredFolder(store, store.get(ref), key)
    directory = stored.without_weights(key)
    parameters = list(inspect.signature(cls.from_pretrained).parameters)
    if parameters[:2] == ["model", "model_id"]:
        if "model" not in options:
            raise Unsupported(f"{cls.__name__} needs the model to adapt\nhint: pass it as model=, or use an auto class")
        return cls.from_pretrained(model_id=directory, **options)
    _refuse_empty_tokenizer(cls, stored)
    return cls.from_pretrained(directory, **options)


def _refuse_empty_tokenizer(cls: Any, stored: _stored.StoredFolder) -> None:
    """Given only a model's config, Transformers makes a tokenizer with no vocabulary, and says nothing."""
    signs = ("tokenizer", "vocab", "spiece", "sentencepiece", "tekken", "processor")
    is_tokenizer = any(word in base.__name__ for base in cls.__mro__ for word in ("Tokenizer", "Processor"))
    if is_tokenizer and not any(sign in name for name in stored.names for sign in signs):
        raise NotFound(
            f"{stored.checkpoint!r} has no tokenizer or processor\n"
            "hint: save it into the model's folder, give it to the trainer, or register it with the Checkpointer"
        )

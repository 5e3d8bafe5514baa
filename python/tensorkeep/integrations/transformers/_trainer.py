"""The methods that `attach` adds to a trainer's class."""

from typing import Any

from ...errors import Unsupported
from ._session import Session

_SAVING = ("save_model", "_save", "_save_optimizer_and_scheduler")


def class_for(own: type, library: Any) -> type:
    """A subclass's methods come between the two classes here, so they see real files, and its `super()` reaches us."""
    may_change_tensors = any(getattr(own, name, None) is not getattr(library.Trainer, name, None) for name in _SAVING)

    class Inner(library.Trainer):  # type: ignore[misc]
        _tensorkeep: Session

        def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            with self._tensorkeep.saving(self, copy=may_change_tensors):
                super()._save_checkpoint(*args, **kwargs)

    class Progress(library.TrainerCallback):  # type: ignore[misc]
        def __init__(self, trainer: Any) -> None:
            self._trainer = trainer

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self._trainer._tensorkeep.step_ended(self._trainer)

    class Outer(*([] if own is library.Trainer else [own]), Inner):  # type: ignore[misc]
        def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self.hp_search_backend is not None:
                raise Unsupported(
                    "the trials of hyperparameter_search cannot share one run\nhint: attach after the search"
                )
            progress = Progress(self)
            with self._tensorkeep.training(self, resume_from_checkpoint) as source:
                self.add_callback(progress)
                try:
                    return super().train(source, *args, **kwargs)
                finally:
                    self.remove_callback(progress)

        def _get_output_dir(self, trial: Any) -> Any:
            return self._tensorkeep.staging or super()._get_output_dir(trial)

        def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
            with self._tensorkeep.finishing(self):
                return super()._finalize_training(*args, **kwargs)

        def _load_best_model(self) -> None:
            with self._tensorkeep.best_as_files(self):
                super()._load_best_model()

    # Model cards and logs show these.
    Outer.__name__, Outer.__qualname__, Outer.__module__ = own.__name__, own.__qualname__, own.__module__
    return Outer

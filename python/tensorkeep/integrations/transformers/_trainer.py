"""The methods that `attach` adds to a trainer's class."""

from collections.abc import Callable
from typing import Any

from ...errors import Unsupported
from . import _sharded
from ._session import Session

_SAVING = ("save_model", "_save", "_save_optimizer_and_scheduler")


def train(trainer: Any, library: Any, stock: Callable[[Any], Any], source: Any) -> Any:
    """`stock` trains from the directory that it is given."""
    session: Session = trainer._tensorkeep

    class Progress(library.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            session.began(trainer)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            session.step_ended(trainer)

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            session.epoch_ended()

    progress = Progress()
    with session.training(trainer, source) as directory:
        trainer.add_callback(progress)
        try:
            result = stock(directory)
            if session.loss.is_restored and hasattr(result, "training_loss"):
                return result._replace(training_loss=session.loss.mean(trainer))
            return result
        finally:
            trainer.remove_callback(progress)


def class_for(own: type, library: Any) -> type:
    """A subclass's methods come between the two classes here, so they see real files, and its `super()` reaches us."""
    may_change_tensors = any(getattr(own, name, None) is not getattr(library.Trainer, name, None) for name in _SAVING)

    class Inner(library.Trainer):  # type: ignore[misc]
        _tensorkeep: Session
        _is_tensorkeeps = True

        def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            with self._tensorkeep.saving(self, copy=may_change_tensors):
                super()._save_checkpoint(*args, **kwargs)

    class Outer(*([] if own is library.Trainer else [own]), Inner):  # type: ignore[misc]
        _is_tensorkeeps = True

        def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self.hp_search_backend is not None:
                raise Unsupported(
                    "the trials of hyperparameter_search cannot share one run\nhint: attach after the search"
                )
            stock = super().train
            return train(self, library, lambda source: stock(source, *args, **kwargs), resume_from_checkpoint)

        def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
            epochs, *others, max_steps = super().set_initial_training_values(*args, **kwargs)
            # By itself, the trainer would take one more step if its last was within an epoch.
            return 0 if self._tensorkeep.has_nothing_to_train(max_steps) else epochs, *others, max_steps

        def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
            return self._tensorkeep.protected(super().get_train_dataloader(*args, **kwargs))

        def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
            return self._tensorkeep.protected(super().get_eval_dataloader(*args, **kwargs))

        def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
            with self._tensorkeep.next_batch.fetching():
                return super().get_batch_samples(*args, **kwargs)

        def _load_rng_state(self, checkpoint: Any) -> None:
            if not self._tensorkeep.next_batch.has_loaded_streams:
                super()._load_rng_state(checkpoint)

        def _maybe_log_save_evaluate(self, tr_loss: Any, *args: Any, **kwargs: Any) -> None:
            self._tensorkeep.loss.watch(tr_loss)
            with self._tensorkeep.chance_to_save(self):
                super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

        def log(self, logs: Any, *args: Any, **kwargs: Any) -> Any:
            if "train_loss" in logs and self._tensorkeep.loss.is_restored:
                logs["train_loss"] = self._tensorkeep.loss.mean(self)
            return super().log(logs, *args, **kwargs)

        def _get_output_dir(self, trial: Any) -> Any:
            if not self._tensorkeep.staging:
                self._tensorkeep.will_clean_up(self)
            return self._tensorkeep.staging or super()._get_output_dir(trial)

        def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._tensorkeep.staging and _sharded.kind_of(self):
                return _sharded.save_settings(self, output_dir)
            return super().save_model(output_dir, *args, **kwargs)

        def _save_optimizer_and_scheduler(self, output_dir: Any, *args: Any, **kwargs: Any) -> Any:
            if self._tensorkeep.staging and _sharded.kind_of(self):
                return _sharded.save_scheduler(self, output_dir)
            return super()._save_optimizer_and_scheduler(output_dir, *args, **kwargs)

        def _load_from_checkpoint(self, resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
            if self._tensorkeep.has_shards_for(self, resume_from_checkpoint):
                return None
            return super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

        def _load_optimizer_and_scheduler(self, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
            if self._tensorkeep.has_shards_for(self, checkpoint):
                self._tensorkeep.load_shards(self, checkpoint, None)
                return _sharded.load_scheduler(self, checkpoint)
            return super()._load_optimizer_and_scheduler(checkpoint, *args, **kwargs)

        def _load_best_model(self) -> None:
            with self._tensorkeep.best_as_files(self):
                if self._tensorkeep.has_shards_for(self, self.state.best_model_checkpoint):
                    self._tensorkeep.load_shards(self, self.state.best_model_checkpoint, ["model"])
                else:
                    super()._load_best_model()

    # Model cards and logs show these.
    Outer.__name__, Outer.__qualname__, Outer.__module__ = own.__name__, own.__qualname__, own.__module__
    return Outer

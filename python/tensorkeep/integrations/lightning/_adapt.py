"""What a plugin cannot do from inside: hear of its trainer, refuse strategies, and serve `load_from_checkpoint`."""

import contextlib
import functools
import importlib
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import lineage_link
from ...errors import Unsupported
from ...tracking.imports import ImportWatcher
from .._saver import require
from . import _ranks
from ._files import is_pointer, read_pointer
from ._load import device_for, load_exactly, load_pointer, trusted

if TYPE_CHECKING:
    from ._plugin import CheckpointIO

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_OLDEST = (2, 4)
_NEEDED = {
    ("loops", "_FitLoop"): "setup_data _load_combined_loader_states on_run_start on_advance_start on_advance_end",
    ("loops", "_TrainingEpochLoop"): "reset on_run_start on_advance_end update_lr_schedulers _should_accumulate",
    ("loops", "_EvaluationLoop"): "setup_data _on_evaluation_end",
    ("trainer.connectors.signal_connector", "_SignalConnector"): "register_signal_handlers _slurm_sigusr_handler_fn",
    ("trainer.connectors.checkpoint_connector", "_CheckpointConnector"): "dump_checkpoint restore_training_state",
}

problems: list[str] = []
"""Why an imported package cannot be used. Importing must not fail, so making a plugin does."""


def when_imported(plugin: "type[CheckpointIO]") -> None:
    def adapt(package: str) -> None:
        try:
            _adapt(package, plugin)
        except Unsupported as error:
            problems.append(str(error))
        except (ImportError, AttributeError) as error:
            problems.append(
                f"this {package} is not supported: {error}\nhint: see docs/reference/lightning.md for the versions"
            )

    lineage_link.pointer_tests.append(is_pointer)
    watcher = ImportWatcher(adapt)
    for package in _PACKAGES:
        if package in sys.modules:
            adapt(package)
        else:
            watcher.names.add(package)
    watcher.start()


def _adapt(package: str, plugin: "type[CheckpointIO]") -> None:
    root = sys.modules[package]
    library = f"{package} {root.__version__}"
    if tuple(map(int, re.findall(r"\d+", root.__version__)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Unsupported(f"{library} is too old: tensorkeep needs Lightning {oldest} or later\nhint: upgrade it")
    saving = importlib.import_module(f"{package}.core.saving")
    connector = importlib.import_module(f"{package}.trainer.connectors.accelerator_connector")._AcceleratorConnector
    chooser = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
    require(root.Trainer, "_run", "self", "model", "ckpt_path", library=library)
    require(connector, "_lazy_init_strategy", "self", library=library)
    require(chooser, "_parse_ckpt_path", "self", "state_fn", "ckpt_path", library=library)
    require(chooser, "restore_loops", "self", library=library)
    require(saving, "pl_load", "path_or_url", "map_location", library=library)
    require(root.Trainer, "save_checkpoint", "self", "filepath", library=library)
    for (module, owner), names in _NEEDED.items():
        for name in names.split():
            require(getattr(importlib.import_module(f"{package}.{module}"), owner), name, library=library)
    run, init_strategy, load = root.Trainer._run, connector._lazy_init_strategy, saving.pl_load
    choose, restore_loops = chooser._parse_ckpt_path, chooser.restore_loops
    save = root.Trainer.save_checkpoint

    @functools.wraps(init_strategy)
    def init_strategy_if_supported(self: Any) -> None:
        _refuse_bypass(self.strategy, self.checkpoint_io, plugin)
        init_strategy(self)

    @functools.wraps(run)
    def run_with_plugin(self: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        io = self.strategy._checkpoint_io
        _refuse_bypass(self.strategy, io, plugin)
        if not isinstance(io, plugin):
            return run(self, model, ckpt_path, *args, **kwargs)
        with io._running(self, root, model, ckpt_path) as source:
            return run(self, model, source, *args, **kwargs)

    @functools.wraps(save)
    def save_with_plugin(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        io = self.strategy._checkpoint_io
        with io._saving(self, filepath) if isinstance(io, plugin) else contextlib.nullcontext():
            save(self, filepath, *args, **kwargs)

    @functools.wraps(choose)
    def choose_within_run(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        found, io = choose(self, state_fn, ckpt_path, *args, **kwargs), self.trainer.strategy._checkpoint_io
        # Given no path, Lightning may search too: under SLURM, and with an `OnExceptionCheckpoint`.
        is_best = ckpt_path is None and found == getattr(self.trainer.checkpoint_callback, "best_model_path", None)
        is_last = ckpt_path == "last" or (found and ckpt_path in (None, "hpc") and not is_best)
        if isinstance(io, plugin) and is_last and (stopped := io._saved_at_signal()):
            return stopped
        if found and isinstance(io, plugin) and is_last:
            return io._within_run(found, to_train=state_fn == "fit")
        return found

    @functools.wraps(restore_loops)
    def restore_loops_exactly(self: Any) -> None:
        restore_loops(self)
        if isinstance(self.trainer.strategy._checkpoint_io, plugin) and self.trainer.state.fn == "fit":
            _end_finished_epoch(self.trainer.fit_loop)

    @functools.wraps(load)
    def load_either(path_or_url: Any, map_location: Any = None, **options: Any) -> Any:
        pointer = read_pointer(Path(path_or_url).expanduser()) if isinstance(path_or_url, str | Path) else None
        if not pointer:
            return load(path_or_url, map_location, **options)
        is_own = (pointer.store, pointer.run) in trusted and not options.get("weights_only")
        allow_pickle = options.get("weights_only") is False or is_own
        return load_exactly(pointer, path_or_url, device_for(map_location), allow_pickle)

    root.Trainer._run, connector._lazy_init_strategy = run_with_plugin, init_strategy_if_supported
    chooser._parse_ckpt_path, chooser.restore_loops = choose_within_run, restore_loops_exactly
    root.Trainer.save_checkpoint = save_with_plugin
    vars(saving)["pl_load"] = load_either
    root.plugins.CheckpointIO.register(plugin)
    sys.modules["torch"].serialization.add_safe_globals([load_pointer])


def _end_finished_epoch(loop: Any) -> None:
    """With `max_steps`, Lightning goes back into an epoch that had ended, and trains on one batch too many."""
    epochs = loop.epoch_progress.current
    has_ended = epochs.ready == epochs.started == epochs.processed and loop.epoch_loop.batch_progress.is_last_batch
    # Lightning gives loaders their state back only while it is restarting.
    if has_ended and not any(getattr(loop, "_combined_loader_states_to_load", ())):
        loop._restarting = loop.epoch_loop.restarting = False


def _refuse_bypass(strategy: Any, io: Any, plugin: type) -> None:
    if isinstance(getattr(io, "checkpoint_io", None), plugin):
        raise Unsupported(
            f"tensorkeep's CheckpointIO cannot be inside a {type(io).__name__}\n"
            "hint: pass it by itself; it saves in the background already"
        )
    if isinstance(io, plugin) and _ranks.would_bypass(strategy):
        raise Unsupported(
            f"{type(strategy).__name__} writes its own checkpoints, and would bypass tensorkeep's CheckpointIO\n"
            "hint: use DDP, FSDP or DeepSpeed; or leave the plugin out, and record the files with tensorkeep.track"
        )

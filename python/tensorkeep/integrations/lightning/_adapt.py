"""What a plugin cannot do from inside: hear of its trainer, refuse strategies, and serve `load_from_checkpoint`."""

import functools
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import lineage_link
from ...errors import Unsupported
from ...tracking.imports import ImportWatcher
from .._saver import require
from ._files import is_pointer, read_pointer
from ._load import device_for, load_exactly, load_pointer

if TYPE_CHECKING:
    from ._plugin import CheckpointIO

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

problems: list[str] = []
"""Why an imported package cannot be used. Importing must not fail, so making a plugin does."""


def when_imported(plugin: "type[CheckpointIO]") -> None:
    def adapt(package: str) -> None:
        try:
            _adapt(package, plugin)
        except Unsupported as error:
            problems.append(str(error))
        except (ImportError, AttributeError) as error:
            problems.append(f"this {package} is not supported: {error}\nhint: see docs/trainers.md for the versions")

    lineage_link.pointer_tests.append(is_pointer)
    watcher = ImportWatcher(adapt)
    for package in _PACKAGES:
        if package in sys.modules:
            adapt(package)
        else:
            watcher.names.add(package)
    watcher.start()


def _adapt(package: str, plugin: "type[CheckpointIO]") -> None:
    root, saving = sys.modules[package], importlib.import_module(f"{package}.core.saving")
    connector = importlib.import_module(f"{package}.trainer.connectors.accelerator_connector")._AcceleratorConnector
    chooser = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
    library = f"{package} {root.__version__}"
    require(root.Trainer, "_run", "self", "model", "ckpt_path", library=library)
    require(connector, "_lazy_init_strategy", "self", library=library)
    require(chooser, "_parse_ckpt_path", "self", "state_fn", "ckpt_path", library=library)
    require(chooser, "restore_loops", "self", library=library)
    require(saving, "pl_load", "path_or_url", "map_location", library=library)
    run, init_strategy, load = root.Trainer._run, connector._lazy_init_strategy, saving.pl_load
    choose, restore_loops = chooser._parse_ckpt_path, chooser.restore_loops

    @functools.wraps(init_strategy)
    def init_strategy_if_supported(self: Any) -> None:
        _refuse_bypass(self.strategy, self.checkpoint_io, plugin, root)
        init_strategy(self)

    @functools.wraps(run)
    def run_with_plugin(self: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        io = self.strategy._checkpoint_io
        _refuse_bypass(self.strategy, io, plugin, root)
        if not isinstance(io, plugin):
            return run(self, model, ckpt_path, *args, **kwargs)
        with io._running(self, root, model, ckpt_path) as source:
            return run(self, model, source, *args, **kwargs)

    @functools.wraps(choose)
    def choose_within_run(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        found, io = choose(self, state_fn, ckpt_path, *args, **kwargs), self.trainer.strategy._checkpoint_io
        # Given no path, Lightning may search too: under SLURM, and with an `OnExceptionCheckpoint`.
        is_best = ckpt_path is None and found == getattr(self.trainer.checkpoint_callback, "best_model_path", None)
        if found and isinstance(io, plugin) and ckpt_path in (None, "last", "hpc") and not is_best:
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
        return load_exactly(pointer, path_or_url, device_for(map_location), options.get("weights_only") is False)

    root.Trainer._run, connector._lazy_init_strategy = run_with_plugin, init_strategy_if_supported
    chooser._parse_ckpt_path, chooser.restore_loops = choose_within_run, restore_loops_exactly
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


def _refuse_bypass(strategy: Any, io: Any, plugin: type, root: Any) -> None:
    if isinstance(getattr(io, "checkpoint_io", None), plugin):
        raise Unsupported(
            f"tensorkeep's CheckpointIO cannot be inside a {type(io).__name__}\n"
            "hint: pass it by itself; it saves in the background already"
        )
    stock = (kind for kind in type(strategy).__mro__ if kind.__module__.startswith(f"{root.__name__}."))
    saves_itself = any("save_checkpoint" in vars(kind) and kind is not root.strategies.Strategy for kind in stock)
    if isinstance(io, plugin) and saves_itself:
        raise Unsupported(
            f"{type(strategy).__name__} writes its own checkpoints, and would bypass tensorkeep's CheckpointIO\n"
            "hint: use DDP or one device; or leave the plugin out, and record the files with tensorkeep.track"
        )

"""The files that `ModelCheckpoint`s keep. A new start may have another directory for them, or an empty one."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ... import internal
from ...errors import NotFound
from .._pointer import Pointer
from .._saver import Saver
from ._files import TO_RESUME, Files, write_pointer
from ._loop import Phase

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_HOOKS = {"batch_end": "on_train_batch_end", "validation_end": "on_validation_end", "epoch_end": "on_train_epoch_end"}


def names_of(callback: Any) -> list[str]:
    names = [*(getattr(callback, name, "") for name in _PATHS), *getattr(callback, "best_k_models", ())]
    return [str(name) for name in names if name]


def describe(trainer: Any, saver: Saver, saving: Path | None) -> dict[str, Any]:
    """What each file points to. For the one that is being saved, that is `None`."""
    files = Files(saver)
    found: dict[str, Any] = {}
    for name in (name for callback in trainer.checkpoint_callbacks for name in names_of(callback)):
        if Path(name).absolute() == saving:
            found[name] = None
        elif (pointer := files.own_pointer(Path(name).resolve())) and pointer.id:
            found[name] = {"step": pointer.step, "token": pointer.token, "id": pointer.id}
    return found


def replaced(trainer: Any, saver: Saver, before: dict[str, Any], now: dict[str, Any]) -> list[list[str]]:
    """The files and checkpoints that have gone since the save before, or go once this one is durable."""
    if any(getattr(one, "save_top_k", -1) == -1 for one in trainer.checkpoint_callbacks):
        return []
    pointers = {name: Files(saver).own_pointer(Path(name)) for name in before | now}
    held = {(name, one.id) for name, one in pointers.items() if one and one.id}
    held |= {(name, fields["id"]) for name, fields in before.items() if fields}
    needed = {fields["id"] for fields in now.values() if fields}
    return [[name, checkpoint] for name, checkpoint in sorted(held) if checkpoint not in needed]


def bring_back(
    trainer: Any, saver: Saver, files: Files, checkpoint: dict[str, Any], own: dict[str, Any]
) -> dict[str, str]:
    """Writes the files as they were at the save, where they belong now. Returns the new name of each that is left."""
    itself = {"step": checkpoint["global_step"], "token": own["token"], "id": own["id"]}
    saved = {name: fields or itself for name, fields in own.get("files", {}).items()}
    moved: dict[str, str] = {}
    pointers: dict[Path, dict[str, Any]] = {}
    for callback, state in _states(trainer, checkpoint):
        for name in filter(None, [*(state.get(key) for key in _PATHS), *state.get("best_k_models", ())]):
            if name not in saved:
                moved |= {name: name} if "://" in name or os.path.exists(name) else {}
                continue
            if callback.save_top_k != -1 or name == state["best_model_path"]:
                saver.fetch(saved[name]["id"])
            fields = saved[name] if _is_held(saver, saved[name]["id"]) else None
            # The last is the only one that another checkpoint can stand in for.
            if fields := fields or (itself if name == state.get("last_model_path") else None):
                moved[name] = os.path.join(callback.dirpath, os.path.relpath(name, state["dirpath"]))
                pointers[Path(moved[name])] = fields
    for path, fields in pointers.items():
        twins = [os.path.relpath(one, path.parent) for one in pointers if pointers[one]["id"] == fields["id"]]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_pointer(path, Pointer(saver.store.location, saver.run, twins=twins, **fields))
    for path in (Path(name) for name in saved if Path(name) not in pointers):
        if path.is_symlink() or files.own_pointer(path):
            path.unlink()
    # What later callbacks made of this checkpoint, they are about to make again.
    for directory in {Path(state["dirpath"]) for _, state in _states(trainer, checkpoint)}:
        for path in (path for path in directory.glob("*") if path not in pointers):
            if (pointer := files.own_pointer(path)) and pointer.token == own["token"]:
                path.unlink()
    needed = {own["id"], *(fields["id"] for fields in pointers.values())}
    # A kill may have kept a removal from taking place, or from reaching the mirror.
    for name, gone in (one for one in own.get("replaced", ()) if one[1] not in needed):
        if (pointer := files.own_pointer(Path(name))) and pointer.id == gone:
            os.unlink(name)
        saver.drop(gone)
    mirror, made = saver._mirror(), saver.store.get(own["id"]).created
    for older in internal.resumable(mirror, saver.run) if mirror else ():
        if older.name == TO_RESUME and older.created < made:
            saver.drop(older.id)
    return moved


def _is_held(saver: Saver, checkpoint: str) -> bool:
    for store in filter(None, [saver.store, saver._mirror()]):
        with contextlib.suppress(NotFound):
            return store.get(checkpoint).held
    return False


def rename(trainer: Any, checkpoint: dict[str, Any], moved: dict[str, str]) -> None:
    """Lightning forgets the best checkpoints if their directory has changed, as a logger's does at each start."""
    for callback, state in _states(trainer, checkpoint):
        scores = {moved[name]: score for name, score in state["best_k_models"].items() if name in moved}
        has_lost_some = len(scores) < len(state["best_k_models"])
        state |= {key: moved.get(state[key], "") for key in _PATHS}
        state |= {"dirpath": callback.dirpath, "best_k_models": scores}
        if has_lost_some:
            best = min(scores, key=lambda name: scores[name] * (1 if callback.mode == "min" else -1), default="")
            state |= {"best_model_path": best, "best_model_score": scores.get(best)}


def _states(trainer: Any, checkpoint: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    states = ((one, checkpoint.get("callbacks", {}).get(one.state_key)) for one in trainer.checkpoint_callbacks)
    return [(one, state) for one, state in states if state and state.get("dirpath") and "best_k_models" in state]


def finish_saves(trainer: Any, place: dict[str, Any], phase: Phase) -> None:
    """The checkpoint was saved by one callback, and those after it had not had their turn."""
    if place["saved_by"] is None or phase not in _HOOKS:
        return
    first, *others = trainer.checkpoint_callbacks[place["saved_by"] :]
    if getattr(first, "save_last", None) and not place["is_last"]:
        first._save_last_checkpoint(trainer, first._monitor_candidates(trainer))
    more = (None, None, trainer.fit_loop.batch_idx) if phase == "batch_end" else ()
    for callback in others:
        getattr(callback, _HOOKS[phase])(trainer, trainer.lightning_module, *more)

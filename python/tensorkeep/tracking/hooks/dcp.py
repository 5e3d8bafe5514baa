"""`torch.distributed.checkpoint`. In thread mode, `async_save` calls `save`, and needs no hook of its own."""

import functools
import os
import sys
from typing import Any

from ..hook import Call, Hook, Use
from .paths import redirect_by, refuse_remote

_ON_FILES = frozenset(["_FileSystemWriter", "FileSystemWriter", "FileSystemReader"])


def _directory(call: Call, parameter: str) -> Any:
    # An older order of arguments, with the storage second, is still accepted.
    storage = call.args[1] if len(call.args) > 1 else call[parameter]
    if storage is None:
        return call["checkpoint_id"]
    if _ON_FILES.isdisjoint(base.__name__ for base in type(storage).__mro__):
        return None
    return call["checkpoint_id"] or storage.path


def _written(call: Call) -> Any:
    """Only the coordinator records. Its call returns after it has written `.metadata`, which is the last file."""
    distributed = sys.modules["torch.distributed"]
    is_alone = call["no_dist"] or not (distributed.is_available() and distributed.is_initialized())
    if is_alone or distributed.get_rank(call["process_group"]) == (call["coordinator_rank"] or 0):
        return _directory(call, "storage_writer")
    return None


def _read(call: Call) -> Any:
    return _directory(call, "storage_reader")


def _own_files(call: Call, use: Use) -> None:
    """By name, since other ranks may have begun to write before this one's call began."""
    refuse_remote(call, use)
    if use.target is not None:
        use.target = os.fspath(use.target).removeprefix("file://")
        use.files = sorted(name for name in os.listdir(use.target) if name.endswith((".distcp", ".metadata"))) or None


_PACKAGE = "torch.distributed.checkpoint"
_hook = functools.partial(Hook, framework="torch", obj="state_dict", is_model=True, refine=_own_files)

HOOKS = [
    _hook(f"{_PACKAGE}.state_dict_saver:save", "save", _written),
    _hook(f"{_PACKAGE}.state_dict_saver:save_state_dict", "save", _written, optional=True),
    _hook(f"{_PACKAGE}.state_dict_loader:load", "load", _read, redirect=redirect_by("checkpoint_id")),
    _hook(f"{_PACKAGE}.state_dict_loader:load_state_dict", "load", _read, optional=True),
    # In process mode the script's process records: the one that writes has neither its inputs nor its `on_save`.
    _hook(
        f"{_PACKAGE}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor._execute_save_impl",
        "save",
        _written,
        obj="staging_future_or_state_dict",
        optional=True,
    ),
    Hook(f"{_PACKAGE}._async_process_executor:_AsyncCheckpointProcess._execute_save", "quiet", optional=True),
]

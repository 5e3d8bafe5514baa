"""Shows DCP each tensor as one piece, and reads just the boxes that its plan asks for."""

import dataclasses
import io
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ... import _engine, arguments, internal, lineage_link
from ..._engine import Slot
from ...arguments import Ref
from ...errors import Damaged, Mismatch
from ...records import Checkpoint
from ...state import boxes
from ...state.boxes import Box
from ...state.decode import Decoder
from ...state.nodes import walk
from ...state.torch_types import dtype_named
from ...store import Location, Store
from . import paths


class Reader(StorageReader):
    """A storage reader for `torch.distributed.checkpoint`. Creating it raises `NotFound` if there is no checkpoint.

    Args:
        store: A directory, a bucket's URL or a `Store`.
        ref: Any checkpoint of the kind `state`. `RUN` and `RUN@latest` mean the run's newest intact checkpoint.
        allow_pickle: Whether to unpickle objects that were saved with `allow_pickle`.

    Example:
        from torch.distributed import checkpoint
        from tensorkeep.integrations import dcp

        reader = dcp.Reader(store, "gpt2")
        checkpoint.load({"model": model}, storage_reader=reader)
        assert reader.checkpoint.step == 300
    """

    checkpoint: Checkpoint
    """The checkpoint that was loaded. Before a load, it is the one that `ref` names."""

    def __init__(self, store: Store | Location | None, ref: Ref, *, allow_pickle: bool = False) -> None:
        self._store = store if isinstance(store, Store) else Store(store)
        self._allow_pickle = allow_pickle
        self._point_at(ref)

    def _point_at(self, ref: Ref) -> None:
        self._ref, self.checkpoint = arguments.ref(ref), self._store.get(ref)
        self._may_fall_back = self._ref.removesuffix("@latest") == self.checkpoint.run

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A `checkpoint_id` takes the place of `ref`."""
        if checkpoint_id:
            self._point_at(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self) -> Metadata:  # With `kwargs`, DCP would try again after a failure.
        self._planned = self._opened = self._newest(_Opened) if self._may_fall_back else self._open(self._ref)
        return self._planned.metadata()

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """This is the last moment at which the ranks can still fall back together, so each checks what it will read."""
        try:
            if self._may_fall_back:
                self._opened.check(plan.items)
        except Damaged as damage:
            return dataclasses.replace(plan, storage_data=(self._opened.id, str(damage)))
        return dataclasses.replace(plan, storage_data=(self._opened.id, None))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        damage = {checkpoint: text for checkpoint, text in (plan.storage_data for plan in plans) if text}

        def check(reader: _engine.Reader) -> _Opened:
            opened = _Opened(reader)
            if opened.id in damage:
                raise Damaged(damage[opened.id])
            reader.check(list(range(len(reader.tensors()))))
            return opened

        chosen = self._newest(check) if damage else self._opened
        return [dataclasses.replace(plan, storage_data=chosen.id) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        opened = self._opened if plan.storage_data == self._opened.id else self._open(plan.storage_data)
        opened.check_fits(self._planned, plan.items)
        values = opened.values([item for item in plan.items if item.type is LoadItemType.BYTE_IO], self._allow_pickle)
        items = [item for item in plan.items if item.type is LoadItemType.TENSOR]
        # A planner of the user's may hand out one buffer again and again.
        for batch in [items] if getattr(planner, "supports_batched_resolve", False) else ([item] for item in items):
            targets = [planner.resolve_tensor(item).detach() for item in batch]
            opened.read(batch, targets)
            for item, target in zip(batch, targets, strict=True):
                planner.commit_tensor(item, target)
        for item, value in values:
            # The planner unpickles what it is given, and so is given only what this process has pickled.
            torch.save(value, data := io.BytesIO())
            data.seek(0)
            planner.load_bytes(item, data)
        self.checkpoint = self._store.get(opened.id)
        lineage_link.note_load(self._store, opened.id)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self, ref: str) -> "_Opened":
        return _Opened(internal.reader(self._store, ref))

    def _newest(self, accept: Callable[[_engine.Reader], "_Opened"]) -> "_Opened":
        """The run's newest checkpoint in which `accept` finds no damage."""
        return internal.read_newest_intact(self._store, self.checkpoint.run, accept) or self._open(self._ref)


class _Opened:
    """A checkpoint's values, by DCP's names."""

    def __init__(self, reader: _engine.Reader) -> None:
        self._reader, self._tensors, self.id = reader, reader.tensors(), reader.checkpoint_id() or ""
        resume = reader.resume()
        leaves = list(paths.leaves(reader.tree(), resume.get(paths.WHOLE, ()) if type(resume) is dict else ()))
        self._paths = {paths.name_of(path): path for path, _ in leaves}
        self._nodes = {paths.name_of(path): node for path, node in leaves}

    def metadata(self) -> Metadata:
        return Metadata({name: self._describe(name) for name in self._nodes}, planner_data=self._paths)

    def _describe(self, name: str) -> TensorStorageMetadata | BytesStorageMetadata:
        if (slot := paths.tensor_in(self._nodes[name])) is None:
            return BytesStorageMetadata()
        dtype, shape = self._tensors[slot.index]
        chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
        return TensorStorageMetadata(TensorProperties(dtype_named(dtype, name)), chunk.sizes, [chunk])

    def check_fits(self, planned: "_Opened", items: list[ReadItem]) -> None:
        for name in {item.storage_index.fqn for item in items} if planned is not self else ():
            if name not in self._nodes or self._describe(name) != planned._describe(name):
                raise Mismatch(
                    f"cannot load {name} from {self._reader.label()}: it is not as in {planned._reader.label()}\n"
                    "hint: name the checkpoint to load by its step or id"
                )

    def _slots(self, item: ReadItem) -> list[int]:
        return [node.index for node in walk(self._nodes[item.storage_index.fqn]) if type(node) is Slot]

    def check(self, items: list[ReadItem]) -> None:
        tensors = [item for item in items if item.type is LoadItemType.TENSOR]
        self._reader.read_regions([(self._slots(one)[0], (one.storage_offsets, one.lengths), None) for one in tensors])
        self._reader.check([slot for item in items if item.type is LoadItemType.BYTE_IO for slot in self._slots(item)])

    def values(self, items: list[ReadItem], allow_pickle: bool) -> list[tuple[ReadItem, Any]]:
        decoder = Decoder(self._reader, "cpu", allow_pickle)
        planned = [decoder.plan(self._nodes[item.storage_index.fqn], item.storage_index.fqn) for item in items]
        decoder.read()
        return [(item, build()) for item, build in zip(items, planned, strict=True)]

    def read(self, items: list[ReadItem], targets: list[torch.Tensor]) -> None:
        wanted = []
        for item, target in zip(items, targets, strict=True):
            if target.shape != item.lengths:
                raise Mismatch(
                    f"cannot load {tuple(item.lengths)} of {item.storage_index.fqn} into {tuple(target.shape)}"
                )
            [index] = self._slots(item)
            wanted.append((index, self._tensors[index][0], Box(item.storage_offsets, target)))
        boxes.read(self._reader, wanted)

"""Each rank writes its part in `write_data`, and the coordinator commits them in `finish`."""

import collections
import dataclasses
import functools
import io
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ... import _engine, arguments, internal, lineage_link
from ...arguments import Metrics
from ...errors import Conflict, Unsupported
from ...ranks import replicas
from ...state import arrays
from ...state.arrays import Array, Span
from ...state.boxes import Box
from ...state.encode import Encoder
from ...state.torch_types import TorchArray, name_of
from ...store import Location, Store
from . import paths

_ROUNDS = 3

_Place = tuple[str, tuple[int, ...]]
"""A tensor's name, and where a shard of it starts."""


class Writer(StorageWriter):
    """A storage writer for `torch.distributed.checkpoint`, which saves the latest checkpoint of a run.

    Like `Store.save`, it never drops older checkpoints.

    Args:
        store: A directory, a bucket's URL or a `Store`.
        run: The run's name.
        step: The training step to record.
        name: A name for the checkpoint.
        metrics: Numbers to record with the checkpoint.
        allow_pickle: Whether to pickle objects that tensorkeep cannot store in any other way.

    Example:
        from torch.distributed import checkpoint
        from tensorkeep.integrations import dcp

        checkpoint.save({"model": model}, storage_writer=dcp.Writer(store, "gpt2", step=400))
        assert store.get("gpt2").step == 400
    """

    def __init__(
        self,
        store: Store | Location | None,
        run: str,
        *,
        step: int | None = None,
        name: str | None = None,
        metrics: Metrics | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self._store = store if isinstance(store, Store) else Store(store)
        self._run, self._name = arguments.text("the run's name", run), arguments.optional_text("name", name)
        self._step, self._metrics = arguments.optional_count("step", step), arguments.metrics(metrics)
        self._parents, self._allow_pickle = lineage_link.parents_in(self._store), allow_pickle
        self._rank, self._commits = 0, True
        self._held: dict[_Place, WriteItem] = {}
        self._write: Any = None
        """Writes this rank's part. While it lives, clean-up can tell that its packs are no dead save's."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_write": None}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A `checkpoint_id` becomes the checkpoint's name."""
        self._name = os.fspath(checkpoint_id) if checkpoint_id else self._name

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    # DCP passes the rank only to a parameter named `kwargs`.
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank, self._commits = kwargs.get("rank", 0), is_coordinator
        if not kwargs.get("use_collectives", True) and dist.is_initialized() and dist.get_world_size() > 1:
            raise Unsupported("with use_collectives=False, no rank can commit the checkpoint\nhint: leave it out")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """DCP will strike from it what another rank is to write, so it takes a list of all its tensors along."""
        self._held = {_place_of(item): item for item in plan.items if item.tensor_data is not None}
        return dataclasses.replace(plan, storage_data=list(self._held))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Tells each rank which of its tensors others hold too."""
        holders = collections.Counter(place for plan in plans for place in plan.storage_data or ())
        written = {_place_of(item) for plan in plans for item in plan.items}
        compared = {place for place in written if holders[place] > 1 and not replicas.is_statistic(place[0])}
        return [
            dataclasses.replace(plan, storage_data=[place for place in plan.storage_data or () if place in compared])
            for plan in plans
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        copies = [self._held[place] for place in plan.storage_data or () if place in self._held]
        share, blocks = _share_of(plan, copies, planner, Encoder(self._allow_pickle))
        part_writer = internal.rank_writer(self._store, share)
        self._write = functools.partial(part_writer.write, functools.partial(arrays.lend, blocks))
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), sum(block.size for block in blocks), self._write())])
        if not self._commits:
            # It never hears of the commit, and must not hold on to the state.
            self._write = part_writer
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        write, self._write = self._write, None
        parts = [result.storage_data for [result] in results]
        details = (self._step, self._name, self._metrics, self._parents, "torch")
        for _ in range(_ROUNDS):
            if internal.commit_results(self._store, self._run, parts, details):
                return
            parts[self._rank] = write()
        raise Conflict(
            "clean-up removed packs that this save needs, and DCP cannot ask the ranks to write them again\n"
            "hint: nothing is lost; save again"
        )


class _Whole(Array):
    """Stands in the tree for a tensor of which this rank writes `boxes`."""

    is_sharded = True

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.boxes: list[Box] = []

    def read_blocks(self) -> Iterator[Span]:
        raise NotImplementedError


def _place_of(item: WriteItem) -> _Place:
    return item.index.fqn, tuple(item.index.offset or ())


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _share_of(
    plan: SavePlan, copies: list[WriteItem], planner: SavePlanner, encoder: Encoder
) -> tuple[_engine.WritePlan, list[Array]]:
    """`copies` are what other ranks hold too, whichever is to write them."""
    tree: dict[str, Any] = {}
    tensors: dict[str, _Whole] = {}
    containers: dict[Any, Any] = {}
    for item in plan.items:
        name, data = item.index.fqn, planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            node = encoder.encode(_value_in(data, name), name)
            containers |= {name: True} if paths.is_branch(node) else {}
        elif item.tensor_data is None or not _is_dense(data):
            node = encoder.encode(data, name)
        else:
            whole = tensors.setdefault(name, _Whole(name_of(data.dtype), tuple(item.tensor_data.size)))
            whole.boxes += [Box(item.tensor_data.chunk.offsets, data.detach())] if data.numel() else []
            node = encoder.add(whole)
        paths.place(tree, _path_of(name, plan), node)
    compared = []
    for item in copies:
        name, data = item.index.fqn, planner.resolve_data(item)
        if item.tensor_data and isinstance(data, torch.Tensor) and _is_dense(data) and data.numel():
            slot = encoder.add(tensors.setdefault(name, _Whole(name_of(data.dtype), tuple(item.tensor_data.size))))
            paths.place(tree, _path_of(name, plan), slot)
            compared.append((slot.index, Box(item.tensor_data.chunk.offsets, data.detach())))
    holdings = [
        [box.region() for box in one.boxes] if isinstance(one, _Whole) else "indivisible" for one in encoder.arrays
    ]
    share = _engine.WritePlan(encoder.finish(tree, {paths.WHOLE: containers}), holdings, None)
    replicas.checksum(share, {}, compared)
    boxes = {index: iter(one.boxes) for index, one in enumerate(encoder.arrays) if isinstance(one, _Whole)}
    blocks = [
        encoder.arrays[index] if stretch else TorchArray(next(boxes[index]).tensor)
        for index, stretch in share.portions()
    ]
    return share, blocks


def _path_of(name: str, plan: SavePlan) -> paths.Path:
    """A planner of the user's may have renamed it, or keep other data in the plan."""
    path = plan.planner_data.get(name) if isinstance(plan.planner_data, dict) else None
    return path if isinstance(path, tuple) and paths.name_of(path) == name else (name,)


def _value_in(data: io.BytesIO, name: str) -> Any:
    """The planner has pickled it just now, in this process, so this runs no stored code."""
    if not zipfile.is_zipfile(data):
        raise Unsupported(f"cannot save {name}: the planner gave bytes in a format of its own\nhint: use torch.save")
    data.seek(0)
    return torch.load(data, weights_only=False)

"""Walks registered objects, and turns their state into a tree."""

import enum
from typing import Any

from .._engine import MAX_DEPTH, Tagged
from ..state import bulk, objects
from ..state.encode import Encoder
from ..state.nodes import join
from . import deepspeed, handles, modules, optimizers, pretrained, sharding
from .handles import Callback, Global, Settings


class Capturer(Encoder):
    """What is registered may hold plain objects, since they will be there to restore into.

    A state dict may hold only values, and those objects and functions that its owner will have again at a restore.

    With `survey`, no object is asked for its state: that finds the modules, and whatever could never be saved.
    """

    restores_in_place = True

    def __init__(self, allow_pickle: bool, ranks: int, survey: bool = False) -> None:
        super().__init__(allow_pickle)
        self.spans_ranks = survey or ranks > 1
        self._ranks = self._sharing_ranks = ranks
        """How many save, and how many of them save the present object together."""
        self.amid_accumulation: list[str] = []
        """The paths of the modules whose DeepSpeed engines hold gradients that are not saved."""
        self._inside_engines: set[int] = set()
        self.modules: dict[str, Any] = {}
        self.state_nodes: dict[str, Tagged] = {}
        self.optimizers: list[tuple[Any, Tagged]] = []
        self.pretrained: dict[str, dict[str, Any]] = {}
        """The state dict of each Hugging Face model."""
        self.stateful: dict[str, Any] = {}
        """Every object that knows its own state, by path."""
        self._survey, self._is_live = survey, False
        self._in_tree: set[int] = set()
        self._owner: object = None
        """Whose state dict is being encoded."""

    def capture(self, obj: object, path: str, per_rank: bool = False) -> Any:
        if isinstance(obj, Global):
            if obj.name not in obj.namespace and not self._survey:
                raise self.refusal(path, f"there is no global {obj.name!r}", "give it a value before the first save")
            obj = obj.namespace.get(obj.name)
        self._is_live, self._sharing_ranks = True, 1 if per_rank else self._ranks
        try:
            return self.own(self.encode(obj, path), per_rank)
        finally:
            self._is_live = False

    def own(self, node: Any, is_per_rank: bool = True) -> Any:
        """Marks a node as this rank's own."""
        return Tagged("per_rank", node) if is_per_rank and self.spans_ranks else node

    def encoded_objects(self) -> list[Any]:
        """Every container and object that has been met."""
        return [known.value for known in self._encoded.values()]

    def end_tree(self) -> None:
        self._in_tree = set(self._encoded) | self._inside_engines
        for path in (path for path, obj in self.stateful.items() if id(obj) in self._inside_engines):
            raise deepspeed.part_refusal(path, "is the optimizer that DeepSpeed has wrapped")

    def is_in_tree(self, value: object) -> bool:
        return id(value) in self._in_tree

    def name_parameters(self) -> None:
        """Once all modules are known."""
        names = modules.parameter_names(self.modules) if self.optimizers else {}
        for optimizer, node in self.optimizers:
            node.attrs["parameters"] = optimizers.describe_parameters(optimizer, names)
            node.attrs["optimizer"] = type(optimizer).__name__

    def encode_compound(self, value: Any, path: str) -> Any:
        if self._survey and type(value) in bulk.CONTAINERS and bulk.container_ids(value, MAX_DEPTH + 1 - self.depth):
            return None
        return super().encode_compound(value, path)

    def encode_other(self, value: Any, path: str) -> Any:
        if isinstance(value, Settings):
            before, self.prefers_pickle = self.prefers_pickle, False
            try:
                return self.encode(value.value, path)
            finally:
                self.prefers_pickle = before
        if not (self._is_live or self._stays_with_owner(value)):
            return super().encode_other(value, path)
        if callback := handles.as_callback(value):
            sharding.check_supported(value, path)
            if deepspeed.is_engine(value):
                return self._encode_engine(value, path)
            if sharding.is_sharded_optimizer(value, self.spans_ranks):
                return self.own(self._encode_shard(sharding.local_optimizer(value), path))
            return self.own(self._encode_state(value, callback, path), handles.is_per_rank(value))
        kind = type(value)
        if objects.is_code(value):
            return Tagged("code", None)
        if isinstance(value, enum.Enum):
            return self.tagged("enum", value.value, {"class": objects.class_name(kind)}, path)
        if isinstance(value, Global):
            raise self.refusal(path, "a Global is inside another object", "register it by itself")
        if not objects.is_plain(kind):
            return super().encode_other(value, path)
        attributes = {name: self.encode(item, join(path, name)) for name, item in objects.attributes(value).items()}
        attrs: dict[str, Any] = {"class": objects.class_name(kind)}
        if not isinstance(value, objects.CONTAINERS):
            return Tagged("object", attributes, attrs)
        return Tagged("object", self.encode(_contents(value), path), attrs | {"attributes": attributes})

    def _stays_with_owner(self, value: object) -> bool:
        """A scheduler's state dict may hold another scheduler, or a function. A copy of either would be of no use."""
        if self._owner is None or self.prefers_pickle:
            return False
        return handles.as_callback(value) is not None or (objects.is_code(value) and type(self._owner) is not Callback)

    def way_to_save(self, value: object) -> str:
        inner = objects.attributes(value).values() if self._owner is not None else ()
        if any(handles.is_module(one) or handles.is_optimizer(one) for one in inner):
            return (
                "give it state_dict and load_state_dict; a pickle would cut it off from the objects that it refers to"
            )
        return super().way_to_save(value)

    def _encode_shard(self, optimizer: Any, path: str) -> Tagged:
        node = self._encode_state(optimizer, Callback(optimizer.state_dict, optimizer.load_state_dict), path)
        node.attrs[sharding.SHARDED] = True
        return node

    def _encode_engine(self, engine: Any, path: str) -> Tagged:
        is_partitioned = deepspeed.is_partitioned(engine)
        if (is_partitioned or deepspeed.has_partitions(engine)) and engine.dp_world_size != self._sharing_ranks:
            cause = f"it is partitioned over {engine.dp_world_size} ranks, of which {self._sharing_ranks} would save it"
            raise self.refusal(path, cause, "register it on all of them, without per_rank, and leave group as it is")
        module = engine.module
        node = self._encode_state(module, Callback(module.state_dict, module.load_state_dict), path)
        if engine.basic_optimizer is None:
            return node
        before, self._is_live = self._is_live, True
        parts = {name: self.encode(part, join(path, name)) for name, part in deepspeed.stateful_parts(engine).items()}
        self._is_live = False
        try:
            if not self._survey:
                parts["layout"] = self.encode(deepspeed.layout(engine), path)
                parts["counters"] = {name: getattr(engine, name) for name in deepspeed.COUNTERS}
                parts["is_at_step"] = not deepspeed.is_accumulating(engine)
            if not self._survey and deepspeed.is_wrapped(engine):
                state = self.encode(deepspeed.optimizer_state(engine), join(path, "optimizer"))
                parts["state"] = self.own(state, is_partitioned)
                self._inside_engines |= {id(engine.optimizer), id(engine.basic_optimizer)}
                self.amid_accumulation += [] if parts["is_at_step"] else [path]
        finally:
            self._is_live = before
        node.attrs[deepspeed.ATTRIBUTE] = parts
        return node

    def _encode_state(self, obj: Any, callback: Callback, path: str) -> Tagged:
        state = None
        if not self._survey:
            state = modules.state_of(obj, self._sharing_ranks) if handles.is_module(obj) else callback.save()
        before, self._is_live, self._owner = (self._is_live, self._owner), False, obj
        try:
            node = Tagged("state", self.encode(state, path))
        finally:
            self._is_live, self._owner = before
        self.stateful[path], self.state_nodes[path] = obj, node
        if handles.is_module(obj):
            self.modules[path] = obj
            if isinstance(state, dict) and pretrained.is_model(obj):
                self.pretrained[path] = state
        elif handles.is_per_rank(obj):
            node.attrs["training"] = True
        elif handles.is_optimizer(obj):
            self.optimizers.append((obj, node))
        return node


def _contents(container: Any) -> Any:
    """The items of an instance of a subclass, in a built-in container."""
    if isinstance(container, dict):
        return dict(container.items())
    return next(base for base in objects.CONTAINERS if isinstance(container, base))(container)

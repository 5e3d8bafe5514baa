"""Plans how a saved tree goes into live objects. Planning changes nothing: the functions that it returns do."""

import collections
import copy
import enum
import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from .._engine import MAX_DEPTH, Reader, Tagged
from ..state import instances, libraries, objects
from ..state.bulk import ATOMS, are_atoms, container_ids, is_built_in
from ..state.decode import Decoder, Deferred, cached, replaced
from ..state.nodes import holds_tensors, join, plain, tags_around, walk
from . import (
    dcp_layouts,
    deepspeed,
    deepspeed_loading,
    frameworks,
    handles,
    module_loading,
    optimizers,
    placement,
    sharding,
)
from .mismatches import Mismatches
from .placement import RestoreTarget
from .refill import Refill, holds_the_same

ABSENT: Any = object()
"""In place of a live object, where there is none."""

_KINDS: dict[str, type] = {
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "defaultdict": collections.defaultdict,
    "deque": collections.deque,
    "set": set,
    "bytearray": bytearray,
}
_NEED_COUNTERPARTS = frozenset(["state", "code", "pickle", *instances.TAGS])
_FAMILIES = (*objects.CONTAINERS, bytearray)
_STANDARD = frozenset([*_FAMILIES, *_KINDS.values()])
"""Objects of exactly these classes are no arrays, and have no state dicts."""


def is_array(obj: object) -> bool:
    return handles.is_a(obj, "torch", "Tensor") or libraries.writable(obj) is not None


class Merger(Decoder):
    """`merge` restores into a live object. `plan` makes a new one, as for an item that a live list lacks."""

    def __init__(self, reader: Reader, allow_pickle: bool, find_names: Callable[[], dict[int, list[str]]]) -> None:
        super().__init__(reader, None, allow_pickle)
        self._find_names, self.label = find_names, reader.label()
        self.mismatches = Mismatches()
        self.offers: list[RestoreTarget] = []
        self.fills_attributes = False
        """Whether it reads into an array that another checkpoint, lacking the attribute, would leave as it finds it."""
        self.ranks_differ = False
        """Whether another number of ranks saved it. The paths of what is per rank then go to `afresh`."""
        self.ranks = reader.ranks()
        self.starts_anew = False
        """Whether only weights are wanted, for a new run."""
        self.afresh: list[str] = []
        self.is_from_dcp = False
        self.templates: dict[str, Any] = {}
        """For some paths, a `DTensor` like which a fresh array there is to be sharded."""
        self.counterparts: dict[str, Any] = {}
        """For some paths within a state dict, the object that the live owner has there."""
        self.new_shapes: dict[int, tuple[int, ...]] = {}
        """By `id`, the live tensors that the restore resizes."""
        self.replaced: dict[int, tuple[Any, Any]] = {}
        """By `id`, each parameter that a module has replaced while loading, with the new one."""
        self.renamed: dict[str, str] = {}
        """The present path of each parameter that a module loads from an older name."""
        self.runs_unknown_code = False
        """Whether a `load_state_dict` or a `Callback` may change objects in ways that cannot be foreseen."""
        self.checks: list[Callable[[], None]] = []
        """These add mismatches, once all objects are planned."""
        self.beforehand: list[Callable[[], None]] = []
        self.afterwards: list[Callable[[], None]] = []
        """These run before any tensor is read into live memory, and after the last object is loaded."""
        self._merged: dict[int, tuple[object, Any, Deferred]] = {}
        self._shared: dict[int, Deferred] = {}

    @functools.cached_property
    def parameter_names(self) -> dict[int, list[str]]:
        """Finding them takes a walk over all that is registered, and only optimizers need them."""
        return self._find_names()

    def plan(self, node: Any, path: str) -> Deferred:
        """A value saved in several places becomes the live object that any of them has, even one not yet visited."""
        if path in self.templates and (later := placement.plan_like(self.templates[path], node, path, self)):
            return later
        if self.counterparts and (later := self._merge_counterpart(node, path)):
            return later
        if type(node) is not Tagged or node.tag != "shared":
            return super().plan(node, path)
        shared = node.attrs["id"]
        known = self._shared.get(shared) or super().plan(node, path)
        return lambda: self._shared.get(shared, known)()

    def _merge_counterpart(self, node: Any, path: str) -> Deferred | None:
        """An inner object stays the live one, so that it stays tied to whatever it refers to."""
        tags, live = tags_around(node), self.counterparts.get(path, ABSENT)
        callback = None if live is ABSENT else handles.as_callback(live)
        if live is not ABSENT and ("code" in tags or (callback and "state" in tags)):
            return self.merge(self.counterparts.pop(path), node, path)
        if callback and "pickle" in tags:
            del self.counterparts[path]
            return functools.partial(_load_from_copy, live, cached(self.plan(node, path)))
        return None

    def find_counterparts(self, node: Any, path: str, live_state: Callable[[], Any]) -> None:
        if any(type(part) is Tagged and part.tag in _NEED_COUNTERPARTS for part in walk(node)):
            self.counterparts |= _by_path(live_state(), path)

    def class_for(self, node: Tagged, path: str) -> type | None:
        """The live object has its class, even if that is defined in a function."""
        live = type(self.counterparts.get(path))
        return live if node.attrs["class"].endswith(f":{live.__qualname__}") else super().class_for(node, path)

    def lack_class(self, name: str, path: str) -> None:
        self.mismatches.lack(path, f"saved from a {name}, and there is no such class here")

    def withdraw_offers(self, path: str) -> None:
        """Nothing is read into the live arrays below `path` after all."""
        for offer in self.offers:
            if offer.path.startswith(f"{path}/"):
                offer.live = None

    def side_decoder(self) -> Decoder:
        """For values that are needed while planning."""
        return Decoder(self._reader, "cpu", self._allow_pickle)

    def run_checks(self) -> None:
        while self.checks:
            self.checks.pop(0)()

    def undo_point(self) -> Callable[[], None]:
        """What this returns takes back the claims on live objects that were made since."""
        offers, merged, shared = len(self.offers), len(self._merged), len(self._shared)

        def undo() -> None:
            del self.offers[offers:]
            while len(self._merged) > merged:
                self._merged.popitem()
            while len(self._shared) > shared:
                self._shared.popitem()

        return undo

    def starts_afresh(self, node: Any, path: str, is_per_rank: bool) -> bool:
        found = self.ranks_differ and (is_per_rank or "per_rank" in tags_around(node))
        if found and not is_per_rank and sharding.is_sharded_state(plain(node)[0]):
            self.mismatches.lack(path, sharding.OTHER_RANKS)
        self.afresh += [path] if found else []
        return found

    def describe_node(self, node: Any) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and shape of a dense array."""
        slot = placement.slot_of(node)
        if wrapper := tags_around(node).get("torch_wrapper"):
            return wrapper["dtype"].value, wrapper["shape"]
        if slot is None:
            return None
        dtype, shape = self.describe(slot)
        return (node.attrs["dtype"], shape[:-1]) if type(node) is Tagged and "dtype" in node.attrs else (dtype, shape)

    def refuse(self, live: object, path: str, why: str) -> Deferred:
        self.mismatches.lack(path, why)
        return lambda: None if live is ABSENT else live

    def borrow(self, live: object, node: Any, path: str) -> Deferred:
        """The saved value for a module or optimizer to load: read into `live` if that can take it, or else fresh."""
        return self._offer(live, node, path, is_owned=True) if placement.slot_of(node) else self.plan(node, path)

    def _offer(self, live: object, node: Any, path: str, is_owned: bool) -> RestoreTarget:
        if libraries.is_dtensor(live):
            self.templates[path] = live
        self.offers.append(RestoreTarget(live, node, path, is_owned))
        return self.offers[-1]

    def merge_registered(self, live: Any, node: Any, path: str) -> Deferred:
        """Unlike what is inside it, a registered object cannot be replaced by another."""
        if not is_array(live):
            return self.merge(live, node, path, must_stay=True)
        stored = self.describe_node(node)
        if stored is None and not any(tag.startswith(("torch_", "numpy_")) for tag in tags_around(node)):
            return self.refuse(live, path, "saved as something other than an array")
        if stored and stored[1] != tuple(live.shape):
            return self.refuse(live, path, f"saved {stored[1]}, here {tuple(live.shape)}")
        self.mismatches.count_object()
        return functools.partial(placement.overwrite, self._offer(live, node, path, is_owned=False))

    def merge(self, live: Any, node: Any, path: str, must_stay: bool = False) -> Deferred:
        if live is ABSENT:
            return self.plan(node, path)
        if self.is_from_dcp:
            node = dcp_layouts.fit(live, node, path, self)
        tags = tags_around(node)
        if "code" in tags:
            return lambda: live
        if self.ranks_differ and self.starts_afresh(node, path, handles.is_per_rank(live)):
            return lambda: live
        if type(live) in ATOMS and not must_stay:
            return self.plan(node, path)
        is_standard = type(live) in _STANDARD
        if not is_standard and is_array(live):
            if (stored := self.describe_node(node)) and stored[1] != tuple(live.shape):
                self.new_shapes[id(live)] = stored[1]
            return functools.partial(placement.adopt, self._offer(live, node, path, is_owned=False))
        shared = tags.get("shared", {}).get("id")
        if id(live) in self._merged:
            # One live object cannot become two saved ones.
            _, first_shared, later = self._merged[id(live)]
            return later if shared is not None and shared == first_shared else self.plan(node, path)
        found = None if is_standard else self._merge_state(live, node, path)
        found = found or self._merge_contents(live, node, path, must_stay)
        if found is None:
            why = f"saved as another type, which cannot go into the {type(live).__name__} here"
            return self.refuse(live, path, why) if must_stay else self.plan(node, path)
        later = cached(found)
        if not isinstance(live, tuple | enum.Enum):
            self._merged[id(live)] = (live, shared, later)
        if shared is not None:
            self._shared.setdefault(shared, later)
        return later

    def _merge_state(self, live: Any, node: Any, path: str) -> Deferred | None:
        callback = handles.as_callback(live)
        # Objects of Keras and Flax may have been saved as plain ones.
        if callback is None or ("object" in tags_around(node) and frameworks.save_and_load(live)):
            return None
        if deepspeed.is_engine(live):
            return deepspeed_loading.plan(live, node, path, self)
        if handles.is_module(live) and (later := module_loading.plan(live, node, path, self)):
            return later
        if handles.is_optimizer(live) and (later := optimizers.plan(live, node, path, self)):
            return later
        # Its tensors are fresh: unknown code may well clear its own before it reads from those it is given.
        while type(node) is Tagged and node.tag in ("shared", "state"):
            node = node.value
        if frameworks.save_and_load(live) and not self._fits_variables(live, callback.save(), node, path):
            return lambda: live
        if placement.holds_dtensors(node):
            self.templates |= placement.dtensors_in(callback.save(), path)
        self.find_counterparts(node, path, lambda: _state_if_any(callback))
        self.runs_unknown_code |= not handles.is_a(live, "torch.optim.lr_scheduler", "LRScheduler")
        state = self.plan(node, path)
        self.mismatches.count_object()

        def load() -> Any:
            callback.load(state())
            return live

        return load

    def _fits_variables(self, live: Any, state: Any, node: Any, path: str) -> bool:
        """Flax takes any shape and leaves out what it is not given, and Keras stops half-way."""
        here, saved = frameworks.shapes_in(state, path), frameworks.shapes_in(node, path, self.describe_node)
        before = len(self.mismatches.lines)
        for where, shape in here.items():
            if where not in saved:
                self.mismatches.lack(where, "not in the checkpoint")
            elif None not in (shape, saved[where]) and tuple(shape) != saved[where]:
                self.mismatches.lack(where, f"saved {saved[where]}, here {tuple(shape)}")
        for where in (where for where in saved if where not in here):
            self.mismatches.leave(where, f"saved, but not in the {type(live).__name__}")
        if len(self.mismatches.lines) == before:
            return True
        is_unbuilt = getattr(live, "built", True) is False
        way = "build it before the restore" if is_unbuilt else "make it as the saved run did"
        self.mismatches.hint = f"{way}; it is restored whole or not at all"
        return False

    def _merge_contents(self, live: Any, node: Any, path: str, must_stay: bool) -> Deferred | None:
        tags = tags_around(node)
        if "omegaconf" in tags:
            return self._merge_config(live, node, path, must_stay)
        family = next((kind for kind in _FAMILIES if isinstance(live, kind)), None)
        saved_kind = next((_KINDS[tag] for tag in tags if tag in _KINDS), type(plain(node)))
        saved_class = next((tags[tag]["class"] for tag in ("object", "enum", *instances.TAGS) if tag in tags), None)
        if isinstance(live, enum.Enum) or "enum" in tags:
            is_same = saved_class and saved_class.endswith(f":{type(live).__qualname__}")
            return self._plan_enum(type(live), node, path) if is_same else None
        if not must_stay and ("state" in tags or not _is_same_class(type(live), saved_class, saved_kind)):
            return None
        if family is None:
            fits = objects.is_plain(type(live)) and saved_kind is dict and not objects.is_code(live)
            later = self._merge_attributes(live, plain(node), path) if fits else None
        elif issubclass(saved_kind, family):
            later = self._merge_items(live, node, path)
            if "object" in tags or type(live) not in _STANDARD:
                attributes = self._merge_attributes(live, tags.get("object", {}).get("attributes", {}), path)
                later = _in_turn(attributes, later)
        else:
            later = None
        if later and must_stay:
            self.mismatches.count_object()
        return later

    def _merge_config(self, live: Any, node: Any, path: str, must_stay: bool) -> Deferred | None:
        kind = "DictConfig" if type(plain(node)) is dict else "ListConfig"
        if not handles.is_a(live, "omegaconf", kind):
            return None
        from ..state import omegaconf_types

        if must_stay:
            self.mismatches.count_object()
        saved = Decoder.plan(self, node, path)
        return lambda: omegaconf_types.overwrite(live, saved())

    def _merge_attributes(self, live: Any, saved: dict[Any, Any], path: str) -> Deferred:
        """Attributes that were not saved stay: the class may have gained them since."""
        here = objects.attributes(live)
        self._keep_stateful(here.items(), saved, path)
        values, offered = {}, len(self.offers)
        for name, node in saved.items():
            if type(name) is str and objects.can_hold(live, name):
                values[name] = self.merge(here.get(name, ABSENT), node, join(path, name))
            else:
                self.mismatches.leave(join(path, name), f"saved, but a {type(live).__name__} has no such attribute")
        self.fills_attributes |= any(not offer.is_owned for offer in self.offers[offered:])

        def fill() -> Any:
            objects.set_attributes(live, {name: value() for name, value in values.items()})
            return live

        return fill

    def _keep_stateful(self, here: Iterable[tuple[Any, Any]], saved: Any, path: str) -> dict[Any, Any]:
        """A module that the checkpoint lacks is a difference, not an item to take out."""
        dropped = ((key, item) for key, item in here if type(item) not in ATOMS and key not in saved)
        kept = {key: item for key, item in dropped if handles.as_callback(item)}
        for key in kept:
            self.mismatches.lack(join(path, key), "not in the checkpoint")
        return kept

    def _merge_items(self, live: Any, node: Any, path: str) -> Deferred:
        if isinstance(live, dict):
            here = dict(live.items())
            contents = self._refill(here, plain(node)) or self._merge_dict(here, plain(node), path)
        elif isinstance(live, set | bytearray):
            while node.tag in ("shared", "object"):
                node = node.value
            contents = self.plan(node, path)
        else:
            row = list(live)
            contents = self._refill(row, plain(node)) or self._merge_sequence(row, plain(node), path)

        def fill() -> Any:
            items = contents()
            if isinstance(live, tuple):
                return live if holds_the_same(live, items) else tuple.__new__(type(live), items)
            live.clear()
            if type(live) is dict:
                live.update(items)
            elif isinstance(live, dict):
                for key, item in items.items():
                    live[key] = item
            else:
                (live.update if isinstance(live, set) else live.extend)(items)
                if len(live) < len(items):
                    logging.getLogger("tensorkeep").warning(
                        "%s has room for only the last %d of its %d saved items", path, len(live), len(items)
                    )
            return live

        return fill

    def _refill(self, here: Any, saved: Any) -> Deferred | None:
        """Spares a plan for each item, where all on both sides is built in and nothing is shared."""
        if not is_built_in(saved):
            return None
        if are_atoms(here.values() if type(here) is dict else here):
            return lambda: saved
        ids = container_ids(here, MAX_DEPTH)
        if ids is None or not self._merged.keys().isdisjoint(ids):
            return None
        del ids
        refill = Refill(here, saved)
        # The entries hold on to the containers, which keeps their ids from being reused.
        self._merged |= dict.fromkeys(map(id, refill.containers), (refill, None, refill))
        return refill

    def _merge_sequence(self, here: list[Any], saved: Any, path: str) -> Deferred:
        pairs = zip(itertools.chain(here, itertools.repeat(ABSENT)), saved, strict=False)
        parts = {
            index: self.merge(live, node, join(path, index))
            for index, (live, node) in enumerate(pairs)
            if not _is_settled(live, node)
        }
        kept = self._keep_stateful(enumerate(here[len(saved) :], len(saved)), (), path)
        return lambda: replaced(saved, parts) + list(kept.values())

    def _merge_dict(self, here: dict[Any, Any], saved: dict[Any, Any], path: str) -> Deferred:
        if is_built_in(list(saved)):
            parts = {
                key: self.merge(live, node, join(path, key))
                for key, node in saved.items()
                if not _is_settled(live := here.get(key, ABSENT), node)
            }
            kept = self._keep_stateful(here.items(), saved, path)
            return lambda: replaced(saved, parts) | kept
        live_keys, seen, entries = list(here), set(), []
        for position, (key_node, node) in enumerate(saved.items()):
            if holds_tensors(key_node) or tags_around(key_node).keys() & {"object", "state", "code"}:
                # A parameter, say, is known by its identity, which only its position can tell.
                live_key = live_keys[position] if position < len(live_keys) else ABSENT
                step = join(path, position)
                key = self.merge(copy.copy(live_key) if _is_value(live_key) else live_key, key_node, step)
            else:
                key = cached(self.plan(key_node, path))
                live_key, step = key(), join(path, key())
            seen.add(live_key)
            entries.append((key, self.merge(here.get(live_key, ABSENT), node, step)))
        kept = self._keep_stateful(here.items(), seen, path)
        return lambda: {key(): item() for key, item in entries} | kept

    def plan_live(self, node: Tagged, path: str) -> Deferred:
        if node.tag == "code":
            logging.getLogger("tensorkeep").warning(
                "%s was a function or class, which is not saved: it is None now", path
            )
            return lambda: None
        if node.tag == "per_rank":
            return super().plan_live(node, path)
        if node.tag == "state":
            return self.refuse(ABSENT, path, "saved from an object with a state of its own, and there is none here")
        kind = objects.find_class(node.attrs["class"])
        if kind and node.tag == "enum" and issubclass(kind, enum.Enum):
            return self._plan_enum(kind, node, path)
        empty = objects.make_empty(kind) if kind and node.tag == "object" and objects.may_make(kind) else ABSENT
        if empty is not ABSENT and (later := self._merge_contents(empty, node, path, must_stay=False)):
            return later
        return self.refuse(
            ABSENT, path, f"saved from a {node.attrs['class']}; there is none here, and none can be made"
        )

    def _plan_enum(self, kind: type[enum.Enum], node: Tagged, path: str) -> Deferred:
        value = self.plan(node.value, path)
        return lambda: kind(value())


def _by_path(value: Any, path: str, depth: int = 0) -> dict[str, Any]:
    """Everything in a state dict that is not built in."""
    found = {} if type(value) in ATOMS or type(value) in _STANDARD else {path: value}
    if isinstance(value, dict | list | tuple):
        items: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        items = objects.attributes(value).items() if found and objects.is_setting(type(value)) else ()
    for key, item in items if depth < 16 else ():
        if type(item) not in ATOMS:
            found |= _by_path(item, join(path, key), depth + 1)
    return found


def _state_if_any(callback: handles.Callback) -> Any:
    """Some objects can give their state only once they have trained."""
    try:
        return callback.save()
    except Exception:
        return None


def _load_from_copy(live: Any, unpickled: Deferred) -> Any:
    own, saved = handles.as_callback(live), handles.as_callback(unpickled())
    if not (own and saved and type(live) is type(unpickled())):
        return unpickled()
    own.load(saved.save())
    return live


def _is_value(key: object) -> bool:
    """Changing such a key in place would change its hash, in every dict that has it."""
    return type(key).__hash__ is not object.__hash__ and not is_array(key) and not handles.as_callback(key)


def _is_settled(live: object, node: Any) -> bool:
    """Whether the node simply takes the place of the live value."""
    return type(node) in ATOMS and (live is ABSENT or type(live) in ATOMS)


def _in_turn(first: Deferred, second: Deferred) -> Deferred:
    def both() -> Any:
        first()
        return second()

    return both


def _is_same_class(live: type, saved_class: str | None, saved_kind: type) -> bool:
    """A saved class that can no longer be found is taken to have been renamed."""
    if saved_class is None:
        return live is saved_kind
    return saved_class.endswith(f":{live.__qualname__}") or (
        objects.find_class(saved_class) is None and live not in _STANDARD
    )

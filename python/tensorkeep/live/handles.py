"""Ways to register what is not an object with state of its own, and how to tell the objects that are."""

import random
import sys
from collections.abc import Callable
from typing import Any

from ..errors import Unsupported
from ..state.libraries import is_a as is_a

_PER_RANK = (
    ("tensorkeep", "Batches"),
    ("torch.utils.data", "DataLoader"),
    ("torch", "Generator"),
    ("numpy.random", "Generator"),
    ("numpy.random", "BitGenerator"),
    ("numpy.random", "RandomState"),
)


class Callback:
    """Registers any state by way of two functions.

    Args:
        save: Called with no arguments at each save. It returns the state.
        load: Called at a restore, with the state that `save` returned.

    Example:
        seen = {3, 1}
        callback = tensorkeep.Callback(save=lambda: sorted(seen), load=seen.update)
        with tensorkeep.Checkpointer(store, "demo", state={"seen": callback}) as ckpt:
            ckpt.save(1)
        assert store.load("demo")["seen"] == [1, 3]
    """

    def __init__(self, save: Callable[[], Any], load: Callable[[Any], object]) -> None:
        if not (callable(save) and callable(load)):
            raise Unsupported("Callback takes two functions\nhint: pass save and load themselves, without calling them")
        self.save, self.load = save, load


class Global:
    """Registers a global variable, which a restore then assigns. Use it for values that cannot change in place.

    Args:
        name: The variable's name in the module that calls `Global`.

    Example:
        epoch = 3
        with tensorkeep.Checkpointer(store, "demo", state={"epoch": tensorkeep.Global("epoch")}) as ckpt:
            ckpt.save(1)
            epoch = 0
            ckpt.restore(1)
        assert epoch == 3
    """

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise Unsupported(f'{name!r} is not the name of a variable\nhint: give it as text, as in Global("epoch")')
        self.name = name
        self.namespace = sys._getframe(1).f_globals

    def __repr__(self) -> str:
        return f"Global({self.name!r})"


class Settings:
    """A trainer's value, in which `allow_pickle` applies only to what has no stored form, so that exports load."""

    def __init__(self, value: object) -> None:
        self.value = value


def is_module(obj: object) -> bool:
    return is_a(obj, "torch.nn", "Module")


def is_optimizer(obj: object) -> bool:
    return is_a(obj, "torch.optim", "Optimizer")


def is_per_rank(obj: object) -> bool:
    """Random streams and positions in the data differ from rank to rank, whether or not the user says so."""
    return isinstance(obj, random.Random) or any(is_a(obj, *kind) for kind in _PER_RANK)


def as_callback(obj: Any) -> Callback | None:
    """How to get and set the state of an object that knows its own."""
    if isinstance(obj, Callback):
        return obj
    if isinstance(obj, random.Random):
        return None if isinstance(obj, random.SystemRandom) else Callback(obj.getstate, obj.setstate)
    if _has_methods(obj, "state_dict", "load_state_dict"):
        is_loader = is_a(obj, "torch.utils.data", "DataLoader")
        return Callback(obj.state_dict, (lambda state: _load_loader(obj, state)) if is_loader else obj.load_state_dict)
    if callback := _of_other_frameworks(obj):
        return callback
    if is_a(obj, "torch", "Generator"):
        return Callback(obj.get_state, obj.set_state)
    if is_a(obj, "numpy.random", "Generator"):
        obj = obj.bit_generator
    if is_a(obj, "numpy.random", "BitGenerator"):
        return Callback(lambda: obj.state, lambda state: setattr(obj, "state", state))
    if is_a(obj, "numpy.random", "RandomState"):
        return Callback(lambda: obj.get_state(legacy=False), obj.set_state)
    return None


def _of_other_frameworks(obj: Any) -> Callback | None:
    from . import frameworks

    pair = frameworks.save_and_load(obj)
    return Callback(*pair) if pair else None


def _has_methods(obj: object, *names: str) -> bool:
    # A dict that answers to any attribute must not be asked: some make up an entry for it.
    holder = type(obj) if isinstance(obj, dict | list | tuple) else obj
    try:
        return not isinstance(obj, type) and all(callable(getattr(holder, name, None)) for name in names)
    except KeyError:
        return False


def _load_loader(loader: Any, state: object) -> None:
    loader.load_state_dict(state)
    # A StatefulDataLoader now builds its iterator. That draws from the global stream, which is restored afterwards.
    loader.state_dict()

"""torch modules: their names without wrappers, and restoring them in their own memory."""

import collections
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..state import libraries
from ..state.decode import Deferred
from ..state.nodes import join, plain, tags_around
from .handles import is_a
from .sharding import full_state_dicts

if TYPE_CHECKING:
    from .merge import Merger

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
)


def _unwrapper(module: Any) -> Callable[[str], str]:
    """Takes the wrappers' steps out of a dotted name. A layer of the user's that is called `module` stays."""
    wrapped = {
        f"{prefix}.{attribute}".lstrip(".")
        for prefix, part in module.named_modules(remove_duplicate=False)
        for library, name, attribute in _WRAPPERS
        if is_a(part, library, name)
    }

    def unwrap(name: str) -> str:
        steps = name.split(".")
        return ".".join(step for depth, step in enumerate(steps, 1) if ".".join(steps[:depth]) not in wrapped)

    return unwrap if wrapped else lambda name: name


def _is_lazy(value: object) -> bool:
    return is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")


def _state_dict(module: Any) -> Any:
    with full_state_dicts(module):
        return module.state_dict()


def state_of(module: Any) -> Any:
    state, unwrap = _state_dict(module), _unwrapper(module)
    if not isinstance(state, dict):
        return state
    unwrapped: Any = collections.OrderedDict(
        (unwrap(key), None if _is_lazy(value) else value) for key, value in state.items()
    )
    if hasattr(state, "_metadata"):
        # A wrapper comes before what it wraps, whose entry therefore wins.
        unwrapped._metadata = collections.OrderedDict((unwrap(key), value) for key, value in state._metadata.items())
    return unwrapped


def buffer_names(module: Any) -> list[str]:
    """As `state_of` has them. FSDP1 and activation checkpointing take their own steps out of a state dict."""
    unwrap = _unwrapper(module)
    names = (unwrap(name) for name, _ in module.named_buffers(remove_duplicate=False))
    return [name.replace("_fsdp_wrapped_module.", "").replace("_checkpoint_wrapped_module.", "") for name in names]


def parameter_names(modules: dict[str, Any]) -> dict[int, list[str]]:
    """All paths of each parameter, by its `id`."""
    names = collections.defaultdict(list)
    for path, module in modules.items():
        unwrap = _unwrapper(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(join(path, unwrap(name)))
    return names


def plan(module: Any, node: Any, path: str, merger: "Merger") -> Deferred | None:
    """`None` if its state is not a dict of names, and so has no meaning to us."""
    live, unwrap = _state_dict(module), _unwrapper(module)
    if not isinstance(live, dict):
        return None
    if type(plain(node)) is not dict:
        return merger.refuse(module, path, "saved as something other than a module")
    keys = {unwrap(key): key for key in live}
    saved = plain(node)
    if "state" not in tags_around(node):
        saved = _with_ties(_without_foreign_wrappers(saved, keys), {name: live[key] for name, key in keys.items()})
    entries: dict[str, Deferred] = {}
    cast = []
    for name, key in keys.items():
        here, where = live[key], join(path, name)
        if name not in saved:
            merger.mismatches.lack(where, "not in the checkpoint")
            continue
        stored = merger.describe_node(saved[name])
        if _is_lazy(here) and saved[name] is None:
            entries[key] = functools.partial(live.get, key)
            continue
        if is_a(here, "torch", "Tensor") and not _is_lazy(here):
            if saved[name] is None:
                merger.mismatches.lack(where, "saved before it had a value")
                continue
            if here.is_meta:
                merger.mismatches.lack(where, "on the meta device here, where it can hold no values")
                continue
            if stored and stored[1] != tuple(here.shape) and not _may_resize(module, key):
                merger.mismatches.lack(where, f"saved {stored[1]}, here {tuple(here.shape)}")
                continue
            if stored and stored[0] != str(here.dtype).removeprefix("torch."):
                cast.append(f"{name} was saved as {stored[0]}, and is {here.dtype} here")
        entries[key] = merger.borrow(here, saved[name], where)
    for name in (name for name in saved if name not in keys):
        merger.mismatches.leave(join(path, name), "saved, but not in the module")
    merger.mismatches.count_module(len(keys), len(entries))
    versions = merger.plan(tags_around(node).get("ordered_dict", {}).get("attributes", {}), path)

    def load() -> Any:
        state: Any = collections.OrderedDict((key, entry()) for key, entry in entries.items())
        saved_versions = versions().get("_metadata", {})
        state._metadata = {
            key: saved_versions.get(unwrap(key), own) for key, own in getattr(live, "_metadata", {}).items()
        }
        if cast:
            logging.getLogger("tensorkeep").warning("%d tensors of %r change their dtype: %s", len(cast), path, cast[0])
        with full_state_dicts(module):
            module.load_state_dict(state, **({} if len(entries) == len(keys) else {"strict": False}))
        return module

    return load


def _without_foreign_wrappers(saved: dict[Any, Any], known: dict[str, str]) -> dict[Any, Any]:
    """A state dict that others saved may still show DDP and `torch.compile` in its names."""

    def unwrap(name: Any) -> Any:
        if name in known or not isinstance(name, str):
            return name
        bare = ".".join(step for step in name.split(".") if step != "_orig_mod")
        while bare not in known and bare.startswith("module."):
            bare = bare.removeprefix("module.")
        return bare if bare in known and bare not in saved else name

    return {unwrap(name): node for name, node in saved.items()}


def _with_ties(saved: dict[Any, Any], live: dict[str, Any]) -> dict[Any, Any]:
    """`save_pretrained` and safetensors' `save_model` write a tied tensor under only one of its names."""
    arrays = {name: libraries.writable(value) for name, value in live.items()}
    places = {name: array.identity() for name, array in arrays.items() if array}
    nodes = {place: saved[name] for name, place in places.items() if name in saved}
    return {name: nodes[place] for name, place in places.items() if place in nodes} | saved


def _may_resize(module: Any, key: str) -> bool:
    """Observers of quantization, for one, give their buffers the saved shape as they load."""
    prefix, _, name = key.rpartition(".")
    try:
        owner = module.get_submodule(prefix)
    except AttributeError:
        return False
    return name not in owner._parameters and not owner._load_from_state_dict.__module__.startswith("torch.nn.")

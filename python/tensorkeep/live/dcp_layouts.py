"""Gives state that `torch.distributed.checkpoint` (DCP) saved the form that the live objects have.

DCP turns keys into text and drops empty dicts. Its own loader gets round that by filling the live state dict.
"""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._engine import Tagged
from ..errors import Unsupported
from ..state import standard_types
from ..state.nodes import holds_tensors, plain
from . import handles, modules, placement

if TYPE_CHECKING:
    from .merge import Merger

WHOLE = "dcp_whole"
"""The entry of the tree for resuming that marks state as DCP's, and names the containers that it saved as one value."""


def entries_for(saved: dict[Any, Any], live: dict[str, Any]) -> dict[Any, Any]:
    """The saved entries under the names of the `live` objects, where it is plain which is which."""
    if len(saved) == 1 and saved.keys().isdisjoint(live):
        # torch's own recipe puts everything into one object, called "app".
        [inner] = saved.values()
        saved = inner if type(inner) is dict and not inner.keys().isdisjoint(live) else saved
    lacking = [name for name in live if name not in saved]
    spare = {key: node for key, node in saved.items() if key not in live}
    here = [name for name in lacking if handles.is_optimizer(live[name])]
    there = [key for key, node in spare.items() if _is_flat_optimizer(node) or _groups_in(node)]
    if len(here) == len(there) == 1:
        saved = {here[0] if key == there[0] else key: node for key, node in saved.items()}
    if len(here := [name for name in lacking if handles.is_module(live[name])]) == 1:
        # torchtitan has the weights at the top, beside the other entries.
        tops = {name for name, _ in modules.unwrapped(live[here[0]]).named_parameters(recurse=False)}
        tops |= {name for name, _ in modules.unwrapped(live[here[0]]).named_buffers(recurse=False)}
        if weights := {key: node for key, node in spare.items() if key in tops or _is_in_layer(key, node)}:
            saved = {key: node for key, node in saved.items() if key not in weights} | {here[0]: weights}
    return saved


def _is_in_layer(key: Any, node: Any) -> bool:
    return "." in str(key) and (placement.slot_of(node) is not None or str(key).endswith("._extra_state"))


def fit(live: Any, node: Any, path: str, merger: "Merger") -> Any:
    """The node as `live` itself would have saved it."""
    if type(node) not in (dict, list) or handles.is_module(live):
        return node
    if handles.is_optimizer(live):
        return _optimizer_state(live, node, path, merger)
    if callback := handles.as_callback(live):
        state = None
        # Some objects can give their state only once they have trained.
        with contextlib.suppress(Exception):
            state = callback.save()
        merger.templates |= placement.dtensors_in(state, path)
        return _like(state, node)
    return _like(live, node)


def _like(live: Any, node: Any) -> Any:
    if type(node) is list and isinstance(live, list):
        return [_like(here, item) for here, item in zip(live, node, strict=False)] + node[len(live) :]
    if not isinstance(live, Mapping) or not (type(node) is dict or (node is None and _leaves_no_trace(live))):
        return node
    keys, entries = {str(key): key for key in live}, {}
    are_numbers = bool(live) and all(type(key) is int for key in live)
    for text, item in (node or {}).items():
        key = keys.get(text, _number_or_text(text) if are_numbers else text)
        entries[key] = _like(live[key], item) if key in live else item
    entries |= {key: _like(item, None) for key, item in live.items() if key not in entries and _leaves_no_trace(item)}
    # DCP also forgets the kind of dict.
    tag, _, attrs = standard_types.take_apart(live) or ("", None, {})
    return Tagged(tag, entries, attrs) if tag in ("counter", "defaultdict") else entries


def _leaves_no_trace(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_leaves_no_trace, value.values()))


def _number_or_text(key: Any) -> Any:
    return int(key) if type(key) is str and key.removeprefix("-").isdecimal() else key


def _groups_in(node: Any) -> list[dict[str, Any]]:
    groups = node.get("param_groups") if type(node) is dict else None
    is_usual = type(groups) is list and all(type(one) is dict and type(one.get("params")) is list for one in groups)
    return groups if groups and is_usual else []


def _is_flat_optimizer(node: Any) -> bool:
    """Whether `flatten_optimizer_state_dict` made it, as in torchtitan."""
    keys = list(map(str, node)) if type(node) is dict else []
    is_flat = all(key.startswith(("state.", "param_groups.")) for key in keys)
    return is_flat and any(key.startswith("param_groups.") for key in keys)


def _optimizer_state(optimizer: Any, node: Any, path: str, merger: "Merger") -> Any:
    if any(getattr(one, "_fsdp_flattened", False) for group in optimizer.param_groups for one in group["params"]):
        raise Unsupported(
            f"cannot restore {path!r} from {merger.label}: DCP saved it whole, but under FSDP1 each rank has its own\n"
            "hint: shard the model with fully_shard, or leave the optimizer out with only=[...]"
        )
    if _is_flat_optimizer(node):
        node = _unflattened(optimizer, node, path, merger)
    if not (groups := _groups_in(node)):
        return node
    keys, states = [key for group in groups for key in group["params"]], node.get("state", {})
    if not any(type(key) is str for key in keys):
        return node | {"state": {_number_or_text(key): item for key, item in states.items()}}
    paths = _parameter_paths(optimizer, path, merger)
    return Tagged("state", node | {"state": states}, {"parameters": [(paths.get(key, key),) for key in keys]})


def _parameter_paths(optimizer: Any, path: str, merger: "Merger") -> dict[str, str]:
    """The path of each of its parameters, by its name within its module."""
    paths: dict[str, str] = {}
    for parameter in (one for group in optimizer.param_groups for one in group["params"]):
        if not (known := merger.parameter_names.get(id(parameter))):
            raise Unsupported(
                f"cannot restore {path!r} from {merger.label}: it was saved by its parameters' names, "
                "and has a parameter of no registered module\nhint: register the model too"
            )
        for name, where in {where.rpartition("/")[2]: where for where in known}.items():
            if paths.setdefault(name, where) != where:
                raise Unsupported(
                    f"cannot restore {path!r} from {merger.label}: {name!r} may be {paths[name]} or {where}\n"
                    "hint: register the one module that the optimizer was saved with"
                )
    return paths


def _unflattened(optimizer: Any, flat: dict[str, Any], path: str, merger: "Merger") -> dict[str, Any]:
    """That form has each parameter's own settings, and no groups. Those are taken from the live optimizer."""

    def refusal(cause: str) -> Unsupported:
        hint = "make the optimizer as the saved run did, or leave it out with only=[...]"
        return Unsupported(f"cannot restore {path!r} from {merger.label}: {cause}\nhint: {hint}")

    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, item in flat.items():
        part, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = item
    settings, paths = parts["param_groups"], _parameter_paths(optimizer, path, merger)
    for name in parts["state"].keys() - settings.keys():
        raise refusal(f"its state {name!r} is nested, which the flattened form does not keep")
    groups = []
    for number, group in enumerate(optimizer.param_groups):
        own = {where for one in group["params"] for where in merger.parameter_names[id(one)]}
        if not (names := [name for name in settings if paths.get(name) in own]):
            raise refusal(f"it has nothing for group {number}")
        first, *others = (_comparable(settings[name]) for name in names)
        for name in (name for name, other in zip(names[1:], others, strict=True) if other != first):
            raise refusal(f"{names[0]} and {name} were saved with different settings, and are in one group here")
        groups.append(settings[names[0]] | {"params": names})
    # These are reported as saved, but not in the optimizer.
    groups[0]["params"] += [name for name in settings if name not in paths]
    return {"state": parts["state"], "param_groups": groups}


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: plain(node) for key, node in settings.items() if not holds_tensors(node)}

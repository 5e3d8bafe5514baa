"""torch optimizers: their state follows each parameter's name, and keeps its own dtypes."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..state import libraries
from ..state.decode import Deferred
from ..state.nodes import join, plain, tags_around
from . import modules, sharding

if TYPE_CHECKING:
    from .merge import Merger

_PARAMETER_SHAPED = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class _Saved(NamedTuple):
    """A parameter as the checkpoint knows it. A state dict that others saved tells only `key` and `group`."""

    key: Any
    group: int
    name: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


def _parameters(optimizer: Any) -> list[tuple[int, Any]]:
    return [(number, one) for number, group in enumerate(optimizer.param_groups) for one in group["params"]]


def _describe(parameter: Any) -> tuple[tuple[int, ...] | None, str]:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy(parameter)
    return None if is_lazy else tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")


def describe_parameters(optimizer: Any, names: dict[int, list[str]]) -> list[Any]:
    """The name, shape and dtype of each, in the order of the state dict."""
    return [(min(names.get(id(one), ()), default=None), *_describe(one)) for _, one in _parameters(optimizer)]


def plan(optimizer: Any, node: Any, path: str, merger: "Merger") -> Deferred | None:
    """`None` if the saved state is not in torch's usual form, and so has no meaning to us."""
    if not sharding.is_sharded_state(node):
        if sharding.has_flat_shards(optimizer) and not _is_own(node, merger):
            return merger.refuse(optimizer, path, "saved whole, but under FSDP1 each rank has its own state")
        return _plan(optimizer, node, path, merger)
    if merger.ranks_differ:
        return merger.refuse(optimizer, path, sharding.OTHER_RANKS)
    local = sharding.local_optimizer(optimizer)
    load_local = _plan(local, node, path, merger)
    if load_local is None or local is optimizer:
        return load_local

    def load() -> Any:
        load_local()
        sharding.copy_settings(local, optimizer)
        return optimizer

    return load


def _is_own(node: Any, merger: "Merger") -> bool:
    """Whether the node holds what one rank saved for itself."""
    reader, parameters = merger._reader, tags_around(node).get("state", {}).get("parameters")
    return not merger.ranks_differ and (reader.ranks() == 1 or sharding.is_saved_per_rank(reader.tree(), parameters))


def _plan(optimizer: Any, node: Any, path: str, merger: "Merger") -> Deferred | None:
    whole = plain(node)
    states, groups = (plain(whole.get(key)) if type(whole) is dict else None for key in ("state", "param_groups"))
    if type(states) is not dict or type(groups) is not list or not all("params" in plain(group) for group in groups):
        return None
    if len(groups) != len(optimizer.param_groups):
        merger.mismatches.hint = "give the optimizer the groups that it had, with add_param_group, before the restore"
        return merger.refuse(optimizer, path, f"saved with {len(groups)} groups, here {len(optimizer.param_groups)}")
    attrs = tags_around(node).get("state", {})
    # Neither alone tells: a class may be renamed, and a new version may add a setting.
    kind = attrs.get("optimizer", type(optimizer).__name__)
    if kind != type(optimizer).__name__ and any(optimizer.defaults.keys() - plain(group).keys() for group in groups):
        return merger.refuse(optimizer, path, f"saved from {kind}, here {type(optimizer).__name__}")
    keys = [(key, number) for number, group in enumerate(groups) for key in plain(plain(group)["params"])]
    known = attrs.get("parameters") or [()] * len(keys)
    saved = [_Saved(*key, *more) for key, more in zip(keys, known, strict=False)]
    live = _parameters(optimizer)
    merger.find_counterparts(whole, path, optimizer.state_dict)
    # Other optimizers may keep a low-rank or quantized state under the usual names.
    is_stock = type(optimizer).__module__.startswith("torch.optim.")

    entries: dict[int, Deferred] = {}
    keep_dtypes: set[int] = set()
    unsure: list[tuple[int, str, Any]] = []

    def check_shape(index: int, label: str, saved_shape: Any) -> None:
        """The restore may resize the parameter too, which is known only once all objects are planned."""
        parameter = live[index][1]
        if merger.new_shapes.get(id(parameter)) == saved_shape:
            return
        if merger.runs_unknown_code and id(parameter) not in merger.parameter_names:
            unsure.append((index, label, saved_shape))
            return
        merger.mismatches.lack(label, f"saved for a parameter of {saved_shape}, here {tuple(parameter.shape)}")
        entries.pop(index, None)
        keep_dtypes.discard(index)
        merger.withdraw_offers(label)

    for index, (label, match) in _match(live, saved, path, merger).items():
        (group, parameter), state = live[index], plain(states.get(match.key, {}))
        shape, dtype = _describe(parameter)
        saved_shape = _shape_in(state, merger) if match.shape is None and is_stock else match.shape
        if None not in (shape, saved_shape) and shape != saved_shape:
            merger.checks.append(functools.partial(check_shape, index, label, saved_shape))
        if match.group != group:
            merger.mismatches.lack(label, f"saved in group {match.group}, here in group {group}")
        elif match.key in states:
            if libraries.is_dtensor(parameter) and type(state) is dict:
                merger.templates |= {join(label, key): parameter for key in state}
            entries[index] = _plan_state(optimizer.state.get(parameter, {}), state, label, merger)
            keep_dtypes |= {index} if match.dtype in (None, dtype) else set()
    # Some optimizers keep state that is no parameter's, such as one step count for all.
    of_parameters = {one.key for one in saved}
    common = merger.plan({key: item for key, item in states.items() if key not in of_parameters}, path)
    merger.mismatches.count_object()
    rest = merger.plan({key: item for key, item in whole.items() if key != "state"}, path)

    def load() -> Any:
        state = rest() | {"state": common() | {index: entry() for index, entry in entries.items()}}
        state["param_groups"] = [dict(group) for group in state["param_groups"]]
        for number, group in enumerate(state["param_groups"]):
            group["params"] = [index for index, (owner, _) in enumerate(live) if owner == number]
            group.pop("param_names", None)
        for group in optimizer.param_groups if merger.replaced else ():
            group["params"][:] = [merger.replaced.get(id(one), (one, one))[1] for one in group["params"]]
        now = _parameters(optimizer)
        _load_exactly(optimizer, state, {index: now[index][1] for index in keep_dtypes})
        merger.afterwards += [functools.partial(_warn_of_shape, optimizer, *one) for one in unsure]
        return optimizer

    return load


def _warn_of_shape(optimizer: Any, index: int, label: str, saved_shape: tuple[int, ...]) -> None:
    if (shape := tuple(_parameters(optimizer)[index][1].shape)) != saved_shape:
        logging.getLogger("tensorkeep").warning(
            "%s was saved for a parameter of %s, which is %s here\nhint: register the parameter, or what holds it",
            *(label, saved_shape, shape),
        )


def _match(live: list[Any], saved: list[_Saved], path: str, merger: "Merger") -> dict[int, tuple[str, _Saved]]:
    """By name where both sides have one. The rest pair up in order."""
    names = [merger.parameter_names.get(id(parameter), []) for _, parameter in live]
    labels = [join(path, min(known, default=index)) for index, known in enumerate(names)]
    by_name = {modules.without_hidden_steps(one.name): one for one in saved if one.name}
    by_name = {merger.renamed.get(name, name): one for name, one in by_name.items()}
    matches = {index: by_name.pop(name) for index, known in enumerate(names) for name in known if name in by_name}
    taken = {one.key for one in matches.values()}
    spare = [one for one in saved if one.key not in taken]
    for index in (index for index in range(len(live)) if index not in matches):
        fits = (one for one in spare if not (one.name and names[index]) and one.group == live[index][0])
        if match := next(fits, None):
            matches[index] = match
            spare.remove(match)
        else:
            merger.mismatches.lack(labels[index], "not in the saved optimizer")
    for one in spare:
        merger.mismatches.leave(join(path, one.name or one.key), "saved, but not in the optimizer")
    return {index: (labels[index], matches[index]) for index in sorted(matches)}


def _shape_in(state: Any, merger: "Merger") -> tuple[int, ...] | None:
    stored = (merger.describe_node(state[key]) for key in _PARAMETER_SHAPED if type(state) is dict and key in state)
    return next((found[1] for found in stored if found), None)


def _plan_state(live: Any, saved: Any, path: str, merger: "Merger") -> Deferred:
    if type(saved) is not dict or not isinstance(live, dict) or not all(type(key) is str for key in saved):
        return merger.plan(saved, path)
    items = {key: merger.borrow(live.get(key), node, join(path, key)) for key, node in saved.items()}
    return lambda: {key: item() for key, item in items.items()}


def _load_exactly(optimizer: Any, state: dict[str, Any], exact: dict[int, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, and mangles text. For the `exact` ones that is undone."""
    torch = sys.modules["torch"]
    all_exact = all(index in exact for index in state["state"] if isinstance(index, int))
    can_preserve = all_exact and hasattr(torch.optim, "preserve_state_dtype_on_load")
    with torch.optim.preserve_state_dtype_on_load() if can_preserve else contextlib.nullcontext():
        optimizer.load_state_dict(state)
    _undo_casts(optimizer, state, exact)


@contextlib.contextmanager
def loading_exactly(optimizer: Any) -> Iterator[None]:
    """For a wrapper that calls the `load_state_dict` of this optimizer."""
    given: list[dict[str, Any]] = []

    def undo(_: object) -> None:
        state, parameters = given.pop(), _parameters(optimizer)
        _undo_casts(
            optimizer, state, {index: one for index, (_, one) in enumerate(parameters) if index in state["state"]}
        )

    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, state: given.append(state)),
        optimizer.register_load_state_dict_post_hook(undo),
        getattr(sys.modules["torch"].optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(),
    ):
        yield


def _undo_casts(optimizer: Any, state: dict[str, Any], exact: dict[int, Any]) -> None:
    torch = sys.modules["torch"]
    for index, parameter in exact.items():
        saved, loaded = state["state"][index], optimizer.state.get(parameter)
        for key in saved.keys() & loaded.keys() if isinstance(saved, dict) and loaded else ():
            if isinstance(saved[key], str):
                loaded[key] = saved[key]
            elif torch.is_tensor(saved[key]) and torch.is_tensor(loaded[key]) and saved[key].dtype != loaded[key].dtype:
                loaded[key] = saved[key].to(loaded[key].device)

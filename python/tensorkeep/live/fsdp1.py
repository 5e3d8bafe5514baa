"""FSDP1 gathers a unit for any state dict that has its parameters' names. Here it gives each rank's ranges instead."""

import collections
import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

_INNER = "_fsdp_wrapped_module."


def units(module: Any) -> list[Any]:
    wrapper: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    # Its own search is slow, and Transformers imports it for every model.
    is_wrapped = wrapper and any(isinstance(part, wrapper) for part in module.modules())
    return wrapper.fsdp_modules(module) if is_wrapped else []


def _with_handles(module: Any) -> list[Any]:
    return [unit for unit in units(module) if unit._handle]


def can_give_ranges(module: Any, ranks: int | None) -> bool:
    """`ranks` save it together, and must hold all of it. A restore needs no others: it gives `None`."""

    def can(unit: Any) -> bool:
        handle = unit._handle
        has_own_hooks = any(len(getattr(unit, name)) != 1 for name in _HOOKS)
        # The extension joins FSDP1 with tensor parallelism.
        if has_own_hooks or getattr(unit, "_fsdp_extension", None) or unit.training_state.name != "IDLE":
            return False
        if not handle:
            return True
        flat = handle.flat_param
        # A channels-last parameter is flattened in the order of its memory.
        is_row_major = all(getattr(flat, "_contiguities", ())) and not any(flat._param_extensions)
        return is_row_major and (_shards(unit) == 1 or ranks in (None, _shards(unit) * _replica(unit)[1]))

    found = units(module)
    return bool(found) and all(map(can, found))


def _shards(unit: Any) -> int:
    return int(unit._handle.world_size) if unit._handle.uses_sharded_strategy else 1


def _replica(unit: Any) -> tuple[int, int]:
    group = getattr(unit, "_inter_node_pg", None)
    return (group.rank(), group.size()) if group else (0, 1)


def drop_gathered(module: Any) -> None:
    """After a forward pass with no backward pass, a unit may keep its whole weights for the next."""
    reshard = importlib.import_module("torch.distributed.fsdp._runtime_utils")._reshard if units(module) else None
    for unit in _with_handles(module):
        handle = unit._handle
        is_started = hasattr(handle.flat_param, "_local_shard")
        if reshard and is_started and handle.uses_sharded_strategy and not handle.needs_unshard():
            reshard(unit, handle, True)


def replacements(module: Any) -> Iterator[tuple[Any, str, Any]]:
    """The attributes with which its layers seem to have their own parameters again, and its units do not gather."""
    layers: dict[Any, dict[str, Any]] = {}

    def parameters_of(layer: Any) -> dict[str, Any]:
        own = {name: one for name, one in layer._parameters.items() if name != "_flat_param"}
        return layers.setdefault(layer, own)

    for unit in _with_handles(module):
        parameters_of(unit.module)
        for (name, layer, *_), stand_in in _stand_ins(unit):
            parameters_of(layer)[name] = stand_in
        for name, layer, _, first_name, first_layer, _ in unit._handle.flat_param._shared_param_infos:
            parameters_of(layer)[name] = layers[first_layer][first_name]
    yield from ((layer, "_parameters", parameters) for layer, parameters in layers.items())
    for unit in units(module):
        hooks: tuple[dict[int, Any], ...] = ({}, {0: _after_state_dict}, {0: _before_load}, {})
        yield from ((unit, name, collections.OrderedDict(one)) for name, one in zip(_HOOKS, hooks, strict=True))


def _stand_ins(unit: Any) -> Iterator[tuple[Any, Any]]:
    from ..state.flat_shards import Range, stand_in

    handle, flat = unit._handle, unit._handle.flat_param
    if handle._use_orig_params:
        # The script may have given a parameter new data, which FSDP1 would notice only at the next forward pass.
        handle._writeback_orig_params()
    shard = getattr(flat, "_local_shard", flat).detach()
    for index, (info, shape, part) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        local = shard.narrow(0, part.offset_in_shard, part.numel_in_shard) if part.in_shard else shard[:0]
        held = Range(local, part.intra_param_start_idx or 0, (id(flat), index), _replica(unit))
        yield info, stand_in(held, shape, _shards(unit))


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)


def _after_state_dict(unit: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    _rename(state, prefix + _INNER, prefix)
    # Mixed precision casts the buffers at the first forward pass.
    for name, dtype in unit._buffer_name_to_orig_dtype.items() if unit.mixed_precision.buffer_dtype else ():
        if prefix + name in state:
            state[prefix + name] = state[prefix + name].to(dtype)


def _before_load(state: dict[str, Any], prefix: str, *_: object) -> None:
    _rename(state, prefix, prefix + _INNER)


@contextlib.contextmanager
def gathering(module: Any) -> Iterator[None]:
    """Has FSDP1 give every rank whole tensors, unless it gives `DTensor`s. Its other settings serve other savers."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    before = [(unit, unit._state_dict_type, unit._state_dict_config) for unit in units(module)]
    for unit, kind, config in before:
        if kind != fsdp.StateDictType.SHARDED_STATE_DICT or not getattr(unit, "_device_mesh", None):
            # The public way to set these warns that it is deprecated.
            unit._state_dict_type = fsdp.StateDictType.FULL_STATE_DICT
            unit._state_dict_config = fsdp.FullStateDictConfig(offload_to_cpu=config.offload_to_cpu)
    try:
        yield
    finally:
        for unit, kind, config in before:
            unit._state_dict_type, unit._state_dict_config = kind, config

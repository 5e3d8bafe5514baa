"""Libraries that shard a model or its optimizer without `DTensor`: FSDP1, `ZeroRedundancyOptimizer` and DeepSpeed."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import Unsupported
from ..state.nodes import tags_around, walk
from .handles import is_a, is_module, is_optimizer

SHARDED = "sharded"
"""The attribute of an optimizer's node which says that it holds only one rank's shard."""

OTHER_RANKS = "its state is sharded, and can be restored only on as many ranks as saved it"


def is_zero(obj: object) -> bool:
    return is_a(obj, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def is_sharded_optimizer(obj: Any, spans_ranks: bool) -> bool:
    """Whether each rank is to save its own. A process on its own saves what ZeRO has consolidated."""
    if is_zero(obj):
        return spans_ranks or obj.world_size == 1
    return spans_ranks and is_optimizer(obj) and any(hasattr(one, "_fsdp_flattened") for one in _parameters(obj))


def is_sharded_state(node: Any) -> bool:
    return SHARDED in tags_around(node).get("state", {})


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (one for group in getattr(optimizer, "param_groups", ()) for one in group["params"])


def local_optimizer(optimizer: Any) -> Any:
    """The one that holds this rank's state."""
    if not is_zero(optimizer):
        return optimizer
    # ZeRO itself does this only as a step begins, and a scheduler may have moved on since.
    copy_settings(optimizer, optimizer.optim)
    return optimizer.optim


def copy_settings(source: Any, target: Any) -> None:
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update({key: value for key, value in theirs.items() if key not in ("params", "param_names")})


def has_flat_shards(optimizer: Any) -> bool:
    """FSDP1 pads those to one size, so that one rank's state would pass for another's."""
    flat = (one for one in _parameters(optimizer) if hasattr(one, "_unpadded_unsharded_size"))
    return any(one.shape != one._unpadded_unsharded_size for one in flat)


def is_saved_per_rank(tree: Any, parameters: object) -> bool:
    """Whether the optimizer with these parameters lies in a part of the tree that each rank saved for itself."""
    own = (part for node in walk(tree) if "per_rank" in tags_around(node) for part in walk(node))
    return any(tags_around(part).get("state", {}).get("parameters", ()) == parameters for part in own)


def has_fsdp1(module: Any) -> bool:
    return bool(_fsdp1_units(module))


def _fsdp1_units(module: Any) -> list[Any]:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    return fsdp.FullyShardedDataParallel.fsdp_modules(module) if fsdp else []


@contextlib.contextmanager
def full_state_dicts(module: Any) -> Iterator[None]:
    """Has FSDP1 give every rank whole tensors, unless it gives `DTensor`s. Its other settings serve other savers."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    before = [(unit, unit._state_dict_type, unit._state_dict_config) for unit in _fsdp1_units(module)]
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


def check_supported(obj: Any, path: str) -> None:
    if is_zero(obj) and obj._overlap_with_ddp:
        raise Unsupported(
            f"cannot save {path}: with overlap_with_ddp, a ZeroRedundancyOptimizer has no state dict\n"
            "hint: make it without overlap_with_ddp"
        )
    if what := _of_deepspeed(obj):
        raise Unsupported(
            f"cannot save {path}: it {what}, and DeepSpeed keeps its state where a Checkpointer cannot reach it\n"
            "hint: call the engine's save_checkpoint, and record its files with tensorkeep.track"
        )


def _of_deepspeed(obj: Any) -> str | None:
    if "deepspeed" not in sys.modules:
        return None
    for part in obj.modules() if is_module(obj) else [obj]:
        names = {kind.__name__ for kind in type(part).__mro__ if kind.__module__.partition(".")[0] == "deepspeed"}
        if names & {"DeepSpeedEngine", "DeepSpeedOptimizer"}:
            return f"{'is' if part is obj else 'holds'} a {type(part).__name__}"
    if is_module(obj) and any(hasattr(one, "ds_id") for one in obj.parameters()):
        return "has parameters that ZeRO stage 3 has partitioned"
    return None

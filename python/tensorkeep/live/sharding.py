"""Libraries that shard a model or its optimizer without `DTensor`: FSDP1, `ZeroRedundancyOptimizer` and DeepSpeed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..errors import Unsupported
from ..state.nodes import tags_around, walk
from . import deepspeed, fsdp1
from .handles import is_a, is_optimizer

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
    return bool(fsdp1.units(module))


def is_flat_shard(value: object) -> bool:
    return is_a(value, "tensorkeep.state.flat_shards", "FlatShard")


@contextlib.contextmanager
def whole_parameters(module: Any, gathers: bool) -> Iterator[None]:
    """Meanwhile its state dict has the names and shapes of an unsharded module's, with stand-ins unless it gathers."""
    if gathers and has_fsdp1(module):
        with fsdp1.gathering(module):
            yield
        return
    library = fsdp1 if has_fsdp1(module) else deepspeed if deepspeed.has_partitions(module) else None
    replaced = [(vars(part), name, new) for part, name, new in library.replacements(module)] if library else []
    before = [(attributes, name, attributes[name]) for attributes, name, _ in replaced]
    try:
        for attributes, name, new in replaced:
            attributes[name] = new
        yield
    finally:
        for attributes, name, old in before:
            attributes[name] = old


def check_supported(obj: Any, path: str) -> None:
    if is_zero(obj) and obj._overlap_with_ddp:
        raise Unsupported(
            f"cannot save {path}: with overlap_with_ddp, a ZeroRedundancyOptimizer has no state dict\n"
            "hint: make it without overlap_with_ddp"
        )
    deepspeed.check_supported(obj, path)

"""A `Checkpointer` under `torch.distributed`. Nothing else here is imported by a single process."""

import sys
from typing import TYPE_CHECKING, Any

from ..errors import Invalid

if TYPE_CHECKING:
    from .attempt import DistributedAttempt


def span(group: Any) -> "DistributedAttempt | None":
    """An attempt, yet to be started, over the ranks of `group`. `None` if this process is on its own."""
    dist: Any = sys.modules.get("torch.distributed")
    is_ready = dist is not None and dist.is_available() and dist.is_initialized()
    if group is False or (group is None and not is_ready):
        return None
    if group is None:
        group = dist.group.WORLD
    if not (is_ready and isinstance(group, dist.ProcessGroup)):
        raise Invalid(
            f"group is {group!r}, which is not a process group with this process in it\n"
            "hint: give None for all ranks, a group from torch.distributed.new_group, or False for this process alone"
        )
    if group.size() == 1:
        return None
    from .attempt import DistributedAttempt

    return DistributedAttempt(group)

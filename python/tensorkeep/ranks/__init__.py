"""A `Checkpointer` under `torch.distributed`. Nothing else here is imported by a single process."""

import sys
from typing import Any

from ..errors import Invalid


def process_group(group: Any) -> Any:
    """The process group that the argument `group` stands for. `None` if this process is on its own."""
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
    return group if group.size() > 1 else None

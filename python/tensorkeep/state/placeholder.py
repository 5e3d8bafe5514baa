"""What stands for a pickled object whose class is never imported."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an object in a `torch.save` file that could only be rebuilt by running its code."""

    name: str
    """Its class, or the function that would have made it, such as `argparse.Namespace`."""
    contents: Any = field(repr=False)
    """Its attributes or items."""
    args: Any = field(default=(), repr=False)
    """What it would have been called with."""

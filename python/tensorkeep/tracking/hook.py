"""What a hook is: a library's function, and how to tell from a call of it which file it saved or loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Logged: TypeAlias = tuple[Mapping[str, Any], int | None]
"""Values by name, and their step. Only the numbers among them are recorded."""


class Call:
    """One call of a hooked function. `call["name"]` is that argument, by position or keyword, or else `None`."""

    __slots__ = ("_positions", "args", "kwargs", "result")

    def __init__(self, positions: dict[str, int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._positions, self.args, self.kwargs = positions, args, kwargs
        self.result: Any = None

    def __getitem__(self, name: str) -> Any:
        position = self._positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def __setitem__(self, name: str, value: object) -> None:
        position = self._positions.get(name, len(self.args))
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = self.kwargs | {name: value}


@dataclass(slots=True)
class Use:
    """What a call that has returned saved or loaded."""

    target: Any
    """A path or a file object. With `None`, nothing is recorded."""
    obj: Any
    framework: str | None
    is_model: bool | None = None
    """`None` leaves it to the rule that tells models from data."""
    name: str | None = None
    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    files: list[str] | None = None
    """The entries of a directory that count. By default: those that a save changed, or a load's top-level files."""
    whole: bool = False
    """Whether all that is in a directory counts."""
    url: str | None = None
    """The place to record instead of the path, such as where a downloaded file came from."""
    copy_of: str | None = None
    """The saved file or folder that this one is a copy of."""


@dataclass(frozen=True)
class Hook:
    function: str
    """As `module:name` or `module:Class.method`. The module is never imported for this."""
    kind: Literal["save", "load", "copy", "quiet", "note", "log"]
    """Hooked calls within another are never recorded, which is all that a quiet hook is for. A note is the
    exception: it only shows the call to `note`, for the sake of a hook within. A copy is a save if `obj` names
    the path of one."""
    path: str | Callable[[Call], Any] | None = None
    """The parameter that takes the path or file, or a function that finds it before the call."""
    framework: str | None = None
    obj: str | None = None
    """The parameter with the object that is saved or loaded into. For a load, the default is the result."""
    is_model: bool | None = None
    refine: Callable[[Call, Use], None] | None = None
    """Corrects or completes the `Use` after the call."""
    redirect: Callable[[Call, str], None] | None = None
    """Makes a load read the given path. Where `path` is a function and this is missing, `inputs` refuses the call."""
    suffix: str = ""
    """That of the format which a load reads whatever its file is called. `inputs` writes state in it."""
    note: Callable[[Call], None] | None = None
    logged: Callable[[Call], Logged | None] | None = None
    """For a log: finds what it records, before the call."""
    optional: bool = False
    """Whether only some versions of the library have the function."""

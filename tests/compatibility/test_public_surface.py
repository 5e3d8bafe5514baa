"""Programs are written against what a release offered, so all that `surface*.txt` lists must still be there.

A release adds a file with the lines that `python tests/compatibility/test_public_surface.py` prints, and edits none.
The crate's names are in `crates/tensorkeep/tests/released_names.rs`.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import tensorkeep

INTEGRATIONS = ["accelerate", "dcp", "lightning", "transformers"]


def parameters(name, function):
    """One line for each, so that adding an option changes no other."""
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        place = "by name" if one.kind is one.KEYWORD_ONLY else f"at {position}"
        if one.name != "self":
            yield f"{name}({one.replace(annotation=one.empty)}) {place}"


def describe(name, value, with_members):
    yield name
    if isinstance(value, type) and issubclass(value, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
    elif name.rpartition(".")[2] not in (
        "Pending",
        "TrackedRun",
        "Checkpoint",
        "ModelVersion",
        "Run",
        "Attempt",
        "Report",
        "Repaired",
        "Restored",
        "Event",
        "Placeholder",
    ):
        yield from parameters(name, value)
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    for member, found in vars(value).items() if with_members and isinstance(value, type) else ():
        if not member.startswith("_"):
            yield f"{name}.{member}"
            yield from parameters(f"{name}.{member}", found) if inspect.isfunction(found) else ()


def commands(*words):
    text = subprocess.check_output([sys.executable, "-m", "tensorkeep", *words, "--help"], text=True)
    sections = dict(re.findall(r"^(\w+):\n((?:(?:  .*)?\n)+)", text, re.MULTILINE))
    line = " ".join(["$ tensorkeep", *words])
    yield line
    arguments = re.findall(r"^  ([<\[]\S+)", sections.get("Arguments", ""), re.MULTILINE)
    yield from (f"{line} {argument} at {position}" for position, argument in enumerate(arguments))
    yield from (
        f"{line} {flag}"
        for flag in re.findall(r"^  (?:-\w,|   ) (--\S+(?: <\S+>)?)", sections["Options"], re.MULTILINE)
    )
    for command in re.findall(r"^  (\w+)", sections.get("Commands", ""), re.MULTILINE):
        yield from commands(*words, command) if command != "help" else ()


def surface():
    lines = set(commands())
    for module in [tensorkeep, *(importlib.import_module(f"tensorkeep.integrations.{one}") for one in INTEGRATIONS)]:
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name), module is tensorkeep))
    return sorted(lines)


def released():
    return {line for path in Path(__file__).parent.glob("surface*.txt") for line in path.read_text().splitlines()}


def test_all_that_was_released_is_still_there():
    assert released() and not released() - set(surface())


if __name__ == "__main__":
    print(*sorted(set(surface()) - released()), sep="\n")

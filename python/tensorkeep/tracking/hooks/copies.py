"""The standard library's ways to copy. `copy`, `copy2` and a `move` to another disk all call `copyfile`."""

from ..hook import Hook

HOOKS = [Hook(function, "copy", "dst", obj="src") for function in ("shutil:copyfile", "shutil:copytree", "os:link")]

"""The standard library's ways to copy. `copy` and a `move` to another disk call one of these."""

from ..hook import Hook

# `copy2` changes the file's times after `copyfile` has returned, which would look like an overwrite.
_FUNCTIONS = ("shutil:copyfile", "shutil:copy2", "shutil:copytree", "os:link")

HOOKS = [Hook(function, "copy", "dst", obj="src") for function in _FUNCTIONS]

"""Runs the `sitecustomize` that this one hides, and then joins the tracked run that started this Python.

Any Python may run this file, however old, and `tensorkeep run` carries a copy of it.
"""
# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys


def _run_hidden(here):
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _join(here):
    try:
        from tensorkeep.tracking.run import join_inherited
    except (ImportError, SyntaxError) as error:
        _say_untracked(here, error)
        return
    try:
        join_inherited()
    except Exception as error:
        import json

        has_inputs = json.loads(os.environ["TENSORKEEP_TRACK"]).get("inputs")
        sys.stderr.write(("error" if has_inputs else "warning") + ": tensorkeep cannot track: " + str(error) + "\n")
        if has_inputs:
            # It would load another model than was asked for. `site` lets no exception end it quietly.
            sys.stderr.flush()
            os._exit(1)


def _say_untracked(here, error):
    """Only under `tensorkeep run`, and once for each Python: the command may use some as mere tools."""
    if not os.path.basename(here).startswith("tensorkeep-run-"):
        return
    try:
        os.mkdir(os.path.join(here, "told" + sys.executable.replace(os.sep, "-")[-200:]))
    except OSError:
        return
    lost = " is not tracked, and --input and --resume do nothing for it: "
    sys.stderr.write("warning: " + sys.executable + lost + str(error) + "\n")
    sys.stderr.write("hint: install the Python package tensorkeep into its environment\n")


def _start(here):
    try:
        _run_hidden(here)
    finally:
        _join(here)


_start(os.path.dirname(os.path.abspath(__file__)))

"""Joins the tracked run that started this Python, if it has tensorkeep, and then runs the `sitecustomize` it hides."""

import os
import sys


def _start():  # type: ignore[no-untyped-def]  # Any Python may run this file.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", None) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
    try:
        from tensorkeep.tracking.run import join_inherited
    except ImportError:
        return
    join_inherited()


_start()  # type: ignore[no-untyped-call]

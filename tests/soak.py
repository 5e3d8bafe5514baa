"""How much of a long test runs."""

import os


def share(quick, whole):
    """`whole` under `make soak`."""
    return whole if os.environ.get("TENSORKEEP_SOAK") == "1" else quick

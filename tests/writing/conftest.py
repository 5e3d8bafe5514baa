import os
import subprocess
import sys
from pathlib import Path

import pytest
from soak import share

HERE = Path(__file__).parent

PRELUDE = f"""
import errno, os, signal, sys
sys.path.append({str(HERE)!r})
from faulty import *
"""


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("faults are injected through LD_PRELOAD")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "faults.c", "-ldl"], check=True)
    return library


@pytest.fixture(params=["store", "background", "blocking"])
def way(request):
    """`Store.save`, or one of the two ways of a `Checkpointer`."""
    return request.param


@pytest.fixture
def script(python, faults, way):
    """Runs code that has the names of `faulty.py`, and saves in one way."""

    def run(code, status=0, **variables):
        return python(
            PRELUDE,
            code,
            status=status,
            timeout=share(200, 3000),
            env=os.environ | {"LD_PRELOAD": str(faults), "WAY": way} | variables,
        )

    return run

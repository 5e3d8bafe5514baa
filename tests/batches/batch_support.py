"""What the tests of `Batches` share."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import batch_datasets
import numpy as np
import pytest
import torch
from batch_datasets import take

from tensorkeep import Batches

TWO = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
any_workers = pytest.mark.parametrize("options", [{}, TWO, PERSISTENT], ids=["none", "two", "persistent"])


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded(loader, seed=0):
    seed_all(seed)
    return Batches(loader)


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def assert_resumes(make_loader, stops=range(9), then=5):
    """Each stop goes on as the unbroken run did, in a new `Batches` made from another seed."""
    expected = take(seeded(make_loader()), max(stops) + then)
    saving = seeded(make_loader())
    for done in range(max(stops) + 1):
        if done in stops:
            resumed = seeded(make_loader(), seed=1)
            resumed.load_state_dict(saving.state_dict())
            assert resumed.epoch == saving.epoch
            assert take(resumed, then) == expected[done : done + then], f"stopped after {done}"
        assert take(saving, 1) == [expected[done]]


@contextlib.contextmanager
def program(*args):
    command = [sys.executable, batch_datasets.__file__, *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def reports(*args):
    with program(*args) as process:
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
    return [json.loads(line) for line in output.splitlines()]


def running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_end(pids):
    assert len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, pids))

"""What the scenarios of sharded training share. A scenario runs on every rank, in the launch's directory."""

import contextlib
import logging
import os
import subprocess
from pathlib import Path

import cpu_sharding
import pytest
import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))


def launch(script, ranks, directory, *arguments, timeout=280):
    """Returns the output."""
    command = [*cpu_sharding.torchrun(ranks), Path(__file__).with_name(script), *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=directory, env=cpu_sharding.environment(directory), **output) as process:
        try:
            return process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            # Unlike a kill, this lets torchrun end its ranks.
            process.terminate()
            return process.communicate()[0]


def assert_passed(scenario, ranks, directory, output):
    assert len(list(directory.glob(f"passed/{scenario}.*"))) == ranks, output[-12000:]


def run_all(scenarios):
    Path("passed").mkdir(exist_ok=True)
    for scenario in scenarios:
        scenario()
        Path("passed", f"{scenario.__name__}.{RANK}").touch()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextlib.contextmanager
def no_gathering():
    """Fails if the training's own group is asked to gather."""

    def refuse(*_, **__):
        raise AssertionError("a rank has gathered")

    with pytest.MonkeyPatch.context() as patch:
        for name in (name for name in dir(dist.ProcessGroup) if "gather" in name):
            patch.setattr(dist.ProcessGroup, name, refuse)
        yield


@contextlib.contextmanager
def warnings():
    """The list of what is logged meanwhile."""
    logged, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("tensorkeep").addHandler(handler)
    try:
        yield logged
    finally:
        logging.getLogger("tensorkeep").removeHandler(handler)

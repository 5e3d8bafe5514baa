"""An unedited `LightningCLI` under `tensorkeep run --resume` and `tensorkeep drill`."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cpu_sharding
import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.ecosystem

SCRIPT = [str(Path(__file__).with_name("lightning_cli.py")), "fit"]
TENSORKEEP = [sys.executable, "-m", "tensorkeep"]
RESUME = [*TENSORKEEP, "--store", "store", "run", "--name", "job", "--resume", "--mirror", "../mirror", "--"]


def run(directory, *command, **variables):
    directory.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environment = os.environ | cpu_sharding.VARIABLES | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=directory, env=environment, timeout=280, **output)


@pytest.mark.parametrize(
    ("how", "stop", "first_step"),
    [("alone", "KILL", 0), ("ddp", "TERM", 8), ("torchrun", "TERM", 8), ("ddp_spawn", "TERM", 8)],
)
def test_it_resumes_on_an_empty_machine(tmp_path, how, stop, first_step):
    def command():
        start = cpu_sharding.torchrun() if how == "torchrun" else [sys.executable]
        if how == "alone":
            return [*start, *SCRIPT, "--data.batch_size=12", "--trainer.max_epochs=5", "--optimizer=Adam"]
        return [*start, *SCRIPT, "--trainer.devices=2", f"--trainer.strategy={how.replace('torchrun', 'ddp')}"]

    stock = run(tmp_path / "stock", *command())
    assert stock.returncode == 0, stock.stdout
    stopped = run(tmp_path / "first", *RESUME, *command(), STOP=stop)
    assert stopped.returncode == 143 if how == "ddp" else stopped.returncode, stopped.stdout
    # After a kill, the mirror may lack the newest save.
    latest = tensorkeep.Store(tmp_path / ("mirror" if stop == "TERM" else "first/store")).get("job").step
    assert latest >= first_step, stopped.stdout
    if stop == "KILL":
        shutil.copytree(tmp_path / "first", tmp_path / "second")
    resumed = run(tmp_path / "second", *RESUME, *command())
    assert resumed.returncode == 0, resumed.stdout
    assert re.findall(r"^step (\d+)", resumed.stdout, re.MULTILINE)[0] == str(latest) != "0", resumed.stdout
    weights = [torch.load(tmp_path / name / "weights.pt") for name in ("second", "stock")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    if how == "alone":
        changed = run(tmp_path / "second", *RESUME, *command(), "--model.width=9")
        assert changed.returncode and "model.width was 8, and is 9" in changed.stdout, changed.stdout


def test_it_can_be_drilled(tmp_path):
    done = run(tmp_path, *TENSORKEEP, "drill", "--", sys.executable, *SCRIPT)
    assert done.returncode == 0 and "exact: resumed from step 5" in done.stdout, done.stdout

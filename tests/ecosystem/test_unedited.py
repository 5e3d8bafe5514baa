"""Stock scripts under `tensorkeep run --resume`, killed at random. Each must end with the bits of an unbroken run.

`TENSORKEEP_KILLS` sets the number of kills, and `TENSORKEEP_SEED` repeats the choices of a run that failed.
"""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

import tensorkeep

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(1800)]

SCRIPTS = Path(__file__).with_name("scripts")
KILLS = int(os.environ.get("TENSORKEEP_KILLS", 5))

PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2"]
# It tries whether its port is in use, so it gets one of the test's own.
ACCELERATE = [*PYTHON, "-m", "accelerate.commands.launch", "--num_processes=2", "--main_process_port={port}"]
ACCELERATE += ["--rdzv_backend=c10d", "--rdzv_conf=store_type=file"]
FSDP2 = ["--use_fsdp", "--fsdp_version=2", "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP"]
FSDP2 += ["--fsdp_cpu_ram_efficient_loading=false"]


@dataclass
class Setup:
    launcher: list[str]
    script: str
    arguments: list[str] = field(default_factory=list)
    most_lost: int = 9
    """The steps that a kill may cost: those since the last save, and those of the saves in flight."""
    mirror: bool = False


SETUPS = {
    "trainer": Setup(PYTHON, "hf_trainer.py"),
    "trainer_on_empty_machines": Setup(PYTHON, "hf_trainer.py", mirror=True),
    "trainer_folds": Setup(PYTHON, "hf_folds.py"),
    "trainer_ddp": Setup(TORCHRUN, "hf_trainer.py"),
    "trainer_fsdp2": Setup([*ACCELERATE, *FSDP2], "hf_sharded.py", ["fsdp2"]),
    "trainer_fsdp1": Setup(TORCHRUN, "hf_sharded.py", ["fsdp1"]),
    "trainer_zero2": Setup(TORCHRUN, "hf_sharded.py", ["zero2"]),
    "trainer_zero3": Setup(TORCHRUN, "hf_sharded.py", ["zero3"]),
    "trl_lora": Setup(PYTHON, "hf_sft_lora.py"),
    "sentence_transformers": Setup(PYTHON, "hf_embeddings.py"),
    "lightning": Setup(PYTHON, "pl_fit.py", ["1"]),
    "lightning_cli": Setup(
        PYTHON, "pl_cli.py", ["fit", "--trainer.max_epochs=6", "--trainer.enable_progress_bar=false"], most_lost=40
    ),
    "lightning_ddp": Setup(PYTHON, "pl_fit.py", ["2"]),
    "lightning_fsdp2": Setup(TORCHRUN, "pl_fsdp.py"),
}


class Start:
    """One start of a command, and what it has printed so far."""

    def __init__(self, command, directory, port):
        meeting = directory.parent / os.urandom(4).hex()
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"HF_HOME": str(directory.parent / "hub"), "GROUP_FILE": f"{meeting}-ranks", "MASTER_PORT": port}
        # These are torchrun's options, also within `accelerate launch`. Its agents meet in a file, so nothing listens.
        environment |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_CONF": "store_type=file", "PET_LOCAL_ADDR": "127.0.0.1"}
        environment |= {"PET_RDZV_ENDPOINT": f"{meeting}-agents", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        # The scripts that shard import `cpu_sharding` from here.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SCRIPTS.parent)]))
        directory.mkdir(exist_ok=True)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True, **output)
        self.output, self.steps, self.times, self.weights, self.began = "", [], [], None, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill()
        self.process.stdout.close()

    def read(self, until=lambda: False):
        while not until() and (line := self.process.stdout.readline()):
            self.output += line
            if line == "training\n":
                self.began = self.began or time.monotonic()
            elif found := re.fullmatch(r"step (\d+)\n", line):
                self.steps.append(int(found[1]))
                self.times.append(time.monotonic())
            elif found := re.fullmatch(r"weights (\w+)\n", line):
                self.weights = found[1]

    def finish(self):
        self.read()
        assert self.process.wait() == 0 and self.weights, self.output[-5000:]

    def kill(self, after=0):
        # torchrun gives each rank a process group of its own.
        ranks = psutil.Process(self.process.pid).children(recursive=True)
        time.sleep(after)
        ranks += psutil.Process(self.process.pid).children(recursive=True)
        os.killpg(self.process.pid, signal.SIGKILL)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        self.read()
        return self.process.wait()


def curves_in(store):
    """All but the timings, and Trainer's closing averages, which cover only the last start."""
    store, of_one_start = tensorkeep.Store(store), re.compile("runtime|per_second|train_loss")
    history = store.history(store.runs())
    points = zip(*(history[column] for column in ("run", "name", "step", "value")), strict=True)
    return [point for point in points if not of_one_start.search(point[1])]


def test_the_scripts_know_nothing_of_us():
    assert not [script for script in SCRIPTS.glob("*.py") if "tensorkeep" in script.read_text().lower()]


@pytest.mark.parametrize("name", SETUPS)
def test_random_kills_change_nothing(name, tmp_path, closed_endpoint):
    setup, seed = SETUPS[name], int(os.environ.get("TENSORKEEP_SEED") or random.randrange(2**32))
    print(f"TENSORKEEP_SEED={seed}")
    choices, machine, port = random.Random(seed), tmp_path / "machine", closed_endpoint.rpartition(":")[2]
    command = [*(word.format(port=port) for word in setup.launcher), SCRIPTS / setup.script, *setup.arguments]
    mirror = ["--mirror", tmp_path / "mirror"] if setup.mirror else []
    ours = [
        *PYTHON,
        "-m",
        "tensorkeep",
        "--store",
        "store",
        "run",
        "--name",
        "job",
        "--resume",
        *mirror,
        "--",
        *command,
    ]

    with Start(command, tmp_path / "stock", port) as stock:
        stock.finish()
    last = stock.steps[-1]
    step_time = (stock.times[-1] - stock.times[0]) / last

    # The first kill comes late enough for a checkpoint to exist, and the last early enough to leave work.
    targets = sorted(choices.sample(range(max(setup.most_lost + 1, last // 4), last - 10), KILLS))
    # One kill is aimed at a resume. It takes its time from how long the start before it took to reach a step.
    in_resume = choices.randrange(1, KILLS) if KILLS > 1 else None
    starts = []
    for number, target in enumerate(targets):
        with Start(ours, machine, port) as start:
            if number == in_resume:
                start.read(until=lambda: start.began)
                delay = starts[-1].times[0] - starts[-1].began if starts[-1].times else 0
            else:
                start.read(until=lambda target=target: start.weights or max(start.steps, default=0) >= target)
                delay = 3 * step_time
            assert start.kill(after=choices.uniform(0, delay)) == -signal.SIGKILL, start.output[-5000:]
        starts.append(start)
        if setup.mirror:
            shutil.rmtree(machine)
    with Start(ours, machine, port) as final:
        final.finish()

    trained = [start.steps for start in (*starts, final) if start.steps]
    print("steps of each start:", [start.steps and (start.steps[0], start.steps[-1]) for start in (*starts, final)])
    assert trained[0][0] == 1 and trained[0][-1] < last == trained[-1][-1]
    assert trained[-1][0] > 1, "the last start began anew"
    for before, after in itertools.pairwise(trained):
        # A mirror may be any number of saves behind.
        earliest = before[0] if setup.mirror else max(before[0], before[-1] - setup.most_lost)
        assert earliest <= after[0] <= before[-1] + 1
    assert final.weights == stock.weights
    assert not [start.output for start in (*starts, final) if "may not be exact" in start.output]

    with Start([word for word in ours if word not in mirror], tmp_path / "unbroken", port) as unbroken:
        unbroken.finish()
    curves = curves_in(machine / "store")
    assert curves == curves_in(tmp_path / "unbroken" / "store")
    assert {metric for _, metric, *_ in curves} >= ({"loss_step", "val_loss"} if "lightning" in name else {"loss"})

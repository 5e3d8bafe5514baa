"""`tensorkeep drill`, on scripts that each forget something else. A drill starts its script three times."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
heavy = pytest.mark.ecosystem


@pytest.fixture
def drill(tmp_path):
    """Checks the exit status, and that nothing is left behind, in the directory or in scratch."""
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    work.mkdir(), scratch.mkdir()

    def run(*command, status, options=(), writes=()):
        environment = os.environ | {"TMPDIR": str(scratch), "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        words = [sys.executable, "-m", "tensorkeep", "drill", *options, "--", sys.executable, *map(str, command)]
        done = subprocess.run(words, cwd=work, env=environment, capture_output=True, text=True, timeout=280)
        assert done.returncode == status, done.stdout + done.stderr
        assert "any other file is really written" in done.stderr
        assert not [path for path in work.iterdir() if not path.name.startswith(tuple(writes))]
        assert not list(scratch.glob("tensorkeep-*"))
        return done

    return run


def test_a_sound_script_is_exact(drill):
    done = drill(HERE / "forgetful.py", "nothing", status=0, options=["--json"])
    assert json.loads(done.stdout) == {"verdict": "exact", "step": None, "differs": []}


@pytest.mark.parametrize(
    ("forgets", "differs", "cause"),
    [
        ("scheduler", "optimizer/param_groups/0/lr", "an unregistered object: scheduler"),
        pytest.param("optimizer", "model/0.weight", "an unregistered object: optimizer", marks=heavy),
        pytest.param("model", "optimizer/state/0/exp_avg", "an unregistered object: model", marks=heavy),
        pytest.param("ema", "unregistered/ema", "an unregistered object: ema", marks=heavy),
        pytest.param("data", "model/0.weight", "the data order", marks=heavy),
        pytest.param("rng", "model/0.weight", "a global random stream: torch", marks=heavy),
        pytest.param("not to seed again", "model/0.weight", "a global random stream: torch", marks=heavy),
        pytest.param("noise", "model/0.weight", "a random stream of its own: noise", marks=heavy),
        pytest.param("temperature", "model/0.weight", "an unregistered variable: scale, temperature", marks=heavy),
        pytest.param("schedule", "model/0.weight", "an unregistered object: schedule", marks=heavy),
        pytest.param("step", "step", "its step counter, which goes on at 1", marks=heavy),
        pytest.param("restore", "step", "it restores no checkpoint", marks=heavy),
    ],
)
def test_what_a_script_forgets_is_named(drill, forgets, differs, cause):
    report = drill(HERE / "forgetful.py", forgets, status=4).stdout
    assert report.startswith("inexact: ") and f"likely cause: {cause}" in report
    assert differs == "step" or "at step 6" in report
    assert f"  {differs}\n" in report or "more" in report


NUMPY_LOOP = """
import sys, time, numpy as np, tensorkeep
weights, stream = np.zeros(3), np.random.default_rng(0)
state = {"weights": weights} | ({} if sys.argv[1] == "stream" else {"stream": stream})
with tensorkeep.Checkpointer("checkpoints", "run", state=state, mirror="mirror") as ckpt:
    ckpt.restore(start_from="base", only=["weights"]) if sys.argv[1] == "base" else ckpt.restore()
    for step in range(ckpt.step + 1, 7 if sys.argv[1] == "short" else 10**9):
        weights += stream.random(3) + (time.time() % 1 if sys.argv[1] == "clock" else 0)
        ckpt.save(step) if sys.argv[1] == "saves" and step % 4 == 0 else sys.argv[1] == "saves" or ckpt.tick(step)
"""


def test_the_json_has_the_first_step_and_the_paths(drill):
    done = drill("-c", NUMPY_LOOP, "stream", status=4, options=["--json", "--at", "20", "--steps", "2"])
    assert json.loads(done.stdout) == {"verdict": "inexact", "step": 21, "differs": ["weights"]}


def test_noise_is_told_from_missing_state(drill):
    report = drill("-c", NUMPY_LOOP, "clock", status=4).stdout
    assert report.startswith("nondeterministic: ") and "they differ by up to" in report and "that noise" in report


def test_a_script_that_only_saves_is_drilled_at_its_saves(drill):
    assert (
        "from step 8, the run is the same to the bit up to step 20" in drill("-c", NUMPY_LOOP, "saves", status=0).stdout
    )


def test_the_real_store_is_read_and_never_written(drill, tmp_path):
    import numpy as np

    import tensorkeep

    store = tensorkeep.Store(tmp_path / "work/checkpoints")
    store.save({"weights": np.ones(3)}, "base")
    before = sorted(Path(store.location).rglob("*"))
    drill("-c", NUMPY_LOOP, "base", status=0, writes=["checkpoints"])
    assert sorted(Path(store.location).rglob("*")) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["-c", "print(1)"], "ended without a call of tick"),
        (["-c", NUMPY_LOOP, "short"], "ended at step 6, before it had gone 3 steps past step 5"),
        (["-c", "1 / 0"], "ZeroDivisionError"),
        pytest.param(
            ["-c", "import torch\no = torch.optim.SGD([torch.ones(1)])\nwhile True: o.step()"],
            "has no Checkpointer",
            marks=heavy,
        ),
    ],
    ids=["no saves", "short", "failing", "endless"],
)
def test_a_script_that_cannot_be_drilled(drill, command, message):
    assert message in drill(*command, status=1).stderr


@heavy
@pytest.mark.parametrize("trainer", ["transformers", "lightning", "accelerate"])
def test_the_trainers(drill, trainer):
    assert drill(HERE / "with_trainers.py", trainer, status=0).stdout.startswith("exact: resumed from step 5")
    report = drill(HERE / "with_trainers.py", trainer, "forget", status=4).stdout
    assert "differs at step 6" in report and ".scale" in report


@heavy
@pytest.mark.parametrize(("forgets", "status"), [("nothing", 0), ("scheduler", 4)])
def test_two_ranks(drill, monkeypatch, forgets, status):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    # Its rendezvous is a file that must be new at each start.
    launch = (
        "import os, sys; os.execv(sys.executable, [sys.executable, '-m', 'torch.distributed.run', "
        "'--nproc-per-node=2', '--rdzv-backend=c10d', '--rdzv-conf=store_type=file', '--local-addr=127.0.0.1', "
        "f'--rdzv-endpoint=group-{os.getpid()}-agents', *sys.argv[1:]])"
    )
    drill("-c", launch, HERE / "forgetful.py", forgets, status=status, writes=["group"])

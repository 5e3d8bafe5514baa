import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkeep import Store

EXAMPLES = Path(__file__).parent.parent / "examples"
OPTIONS = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"OMP_NUM_THREADS": "1"}}


def run(name, store):
    return subprocess.run([sys.executable, EXAMPLES / name, store], check=True, **OPTIONS).stdout.splitlines()


def test_epochs_keeps_the_best_and_the_last(tmp_path):
    *epochs, verdict = run("epochs.py", tmp_path)
    scores = [float(line.split()[-1]) for line in epochs]
    best = scores.index(max(scores)) + 1
    assert verdict.startswith(f"the best is epoch {best}:")
    assert float(verdict.split()[-1]) > 0.8
    assert {one.step for one in Store(tmp_path).checkpoints()} == {best, 12}


@pytest.mark.ecosystem
def test_preemption_ends_with_the_same_weights(tmp_path):
    with subprocess.Popen([sys.executable, EXAMPLES / "preemption.py", tmp_path / "broken"], **OPTIONS) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    step = Store(tmp_path / "broken").get("preemption").step
    start, weights = run("preemption.py", tmp_path / "broken")
    assert start.startswith(f"{step} steps are done")
    assert weights == run("preemption.py", tmp_path / "whole")[-1]


@pytest.mark.ecosystem
def test_gan_repeats_itself_after_a_rewind(tmp_path):
    history, store = run("gan.py", tmp_path), Store(tmp_path)
    last = store.get("gan")
    assert [one.step for one in store.checkpoints()] == [600, 400, 200]
    store.rewind("gan@200")
    assert run("gan.py", tmp_path) == history
    assert store.get("gan") != last


@pytest.mark.ecosystem
def test_lora_goes_from_a_killed_trainer_to_an_empty_machine(tmp_path, s3_url):
    command = [sys.executable, EXAMPLES / "lora_to_serving.py", tmp_path / "work", s3_url]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0 and "hint:" not in done.stderr, done.stderr
    scores = {int(step): float(score) for step, score in re.findall(r"step (\d+) scores (\S+)", done.stdout)}
    assert list(scores) == [5, 10, 15, 20, 25, 30]
    best = min(scores, key=scores.get)
    for line in "the trainer was killed: True", f"the best is step {best}", "the served logits are the same: True":
        assert line in done.stdout
    shared = Store(s3_url)
    parents = {one.name: one for one in map(shared.get, shared.get("chat:prod").parents)}
    assert (parents[None].run, parents[None].step) == ("sft", best) and parents["base"].id in parents[None].parents
    assert f"sft@{best}" in done.stdout.rpartition("the same")[2] and "sft/base" in done.stdout

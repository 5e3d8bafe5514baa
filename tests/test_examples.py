import os
import signal
import subprocess
import sys
from pathlib import Path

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


def test_preemption_ends_with_the_same_weights(tmp_path):
    with subprocess.Popen([sys.executable, EXAMPLES / "preemption.py", tmp_path / "broken"], **OPTIONS) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    step = Store(tmp_path / "broken").get("preemption").step
    start, weights = run("preemption.py", tmp_path / "broken")
    assert start.startswith(f"{step} steps are done")
    assert weights == run("preemption.py", tmp_path / "whole")[-1]


def test_gan_repeats_itself_after_a_rewind(tmp_path):
    history, store = run("gan.py", tmp_path), Store(tmp_path)
    last = store.get("gan")
    assert [one.step for one in store.checkpoints()] == [600, 400, 200]
    store.rewind("gan@200")
    assert run("gan.py", tmp_path) == history
    assert store.get("gan") != last

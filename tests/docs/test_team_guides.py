"""Follows five guides as a reader would, in an empty directory, and checks what comes of it."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from following_guides import follow, outputs

from tensorkeep import Store

pytestmark = pytest.mark.ecosystem


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_preempted_job_goes_on_from_the_mirror():
    done = follow("spot-instances.md", {"--preempt-at": 143})
    _, resumed, unbroken = (output.splitlines() for output in outputs(done, "train.py"))
    assert resumed == ["250 steps are done", unbroken[-1]]
    assert Store("bucket").history("demo")["value"] == Store("unbroken").history("demo")["value"]
    weights = Store("unbroken").load("demo@500")["model"]
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), weights, rtol=0, atol=0)


def test_the_best_of_three_runs_is_found_and_kept():
    done = follow("comparing-runs.md")
    [ranked], [filtered], [table] = (outputs(done, part) for part in ("--sort", "--where", "pandas"))
    assert [line.split()[0] for line in ranked.splitlines()] == ["RUN", "fast", "narrow", "slow"]
    assert [line.split()[0] for line in filtered.splitlines()] == ["RUN", "fast"]
    assert table.split()[:4] == ["run", "fast", "narrow", "slow"]
    assert len(Path("val_loss.csv").read_text().splitlines()) == 1 + 3 * 6
    store = Store("checkpoints")
    assert {run.name: list(run.tags) for run in store.runs()} == {"fast": ["baseline"], "slow": []}
    assert store.get("fast@best").metrics["val_loss"] == min(store.history("fast", "val_loss")["value"])
    weights = store.load("fast@best")["model"]
    torch.testing.assert_close(safetensors.torch.load_file("best.safetensors"), weights, rtol=0, atol=0)


def test_a_version_is_promoted_and_rolled_back():
    done = follow("registry.md")
    assert [output.splitlines()[0] for output in outputs(done, "serve.py")] == ["serving signs:2", "serving signs:1"]
    assert re.findall(r"signs:\d", outputs(done, "--status published")[0]) == ["signs:2"]
    team, best = Store("team"), Store("checkpoints").get("long@best")
    assert [(one.version, one.status) for one in team.versions(archived=True)] == [(2, "archived"), (1, "registered")]
    assert team.get("signs:prod").run == "short"
    assert Store("local-copy").get("signs:prod").id == best.id
    assert best.id[:8] in outputs(done, "lineage")[0]


def test_each_fault_is_recovered_from():
    done = follow("troubleshooting.md", {"--kill-at": 137, "verify": 3, "drill": 4})
    starts = [int(output.partition(" steps are done")[0].split()[-1]) for output in outputs(done, "train.py")[:-1]]
    assert starts == [0, 200, 300, 300]
    store = Store("practice")
    assert store.verify().ok
    assert 300 not in [one.step for one in store.checkpoints("demo")]
    generator = np.random.default_rng(0)
    assert np.array_equal(store.load("demo")["weights"], sum(generator.normal(size=10_000) for _ in range(400)))


def test_an_old_script_is_tracked_and_taken_over():
    done = follow("moving-over.md")
    assert outputs(done, "python train.py") == ["5 epochs are done\n"]
    store = Store("checkpoints")
    curve = store.history("demo", "loss")
    assert curve["step"] == list(range(1, 11))
    assert curve["value"] == sorted(curve["value"], reverse=True)
    assert store.history("tracked", "loss")["value"] == curve["value"][:5]
    assert list(store.get("demo").parents) == [store.get("tracked/last.pt").id]
    assert torch.load("model.pt")["optimizer"]["state"][0]["step"] == 10
    assert store.history("old-run")["value"] == [2.3, 1.9, 2.1]

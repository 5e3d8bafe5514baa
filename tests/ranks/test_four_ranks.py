import subprocess
import sys

import pytest
import s3_ranks
import torch
from agreement_scenarios import a_rank_is_killed_during_a_save
from four_ranks import SCENARIOS
from launching import Launch
from rank_support import Training, assert_same, network, noise
from safetensors.torch import load_file

from tensorkeep import Checkpointer, Store


def test_four_ranks(tmp_path, caplog):
    """One test, since each worker of pytest-xdist would make a launch of its own."""
    launch = Launch("four_ranks", 4, tmp_path)
    for scenario in SCENARIOS:
        launch.assert_passed(scenario)
    a_killed_rank_commits_nothing(launch)
    one_plain_process_restores(launch, "fsdp")
    one_plain_process_restores(launch, "hybrid")
    assert "was 4 and is 1 now" in caplog.text
    the_command_line_sees_whole_tensors(launch)


@pytest.mark.parametrize(
    "server", ["minio", *(pytest.param(one, marks=pytest.mark.ecosystem) for one in ("azurite", "google"))]
)
@pytest.mark.ecosystem
def test_four_ranks_in_a_bucket(tmp_path, request, use, server):
    url = use(request.getfixturevalue(server))
    launch = Launch("s3_ranks", 4, tmp_path, url)
    for scenario in s3_ranks.SCENARIOS:
        launch.assert_passed(scenario)
    one_plain_process_restores(launch, "fsdp", url)


def a_killed_rank_commits_nothing(launch):
    launch.assert_passed(a_rank_is_killed_during_a_save, ranks=[0, 1, 3])
    store, data = Store(launch.directory / "killed"), torch.zeros(4 << 20, dtype=torch.uint8)
    assert store.gc() >= len(data)
    with Checkpointer(store, "run", state={"data": data}, rng=False) as ckpt:
        assert ckpt.restore().step == 1
    assert_same(data, noise(1, len(data)))
    assert store.verify().ok


def one_plain_process_restores(launch, run, store=None):
    training = Training(network(9))
    with Checkpointer(store or launch.directory / "store", run, state=training.state, enabled=False) as ckpt:
        ckpt.restore(f"{run}@3")
    assert_same(training.whole(), torch.load(launch.directory / f"{run}.pt"))


def the_command_line_sees_whole_tensors(launch):
    def run(*arguments):
        command = [sys.executable, "-m", "tensorkeep", "--store", "store", *arguments]
        return subprocess.run(command, cwd=launch.directory, check=True, capture_output=True, text=True).stdout

    run("gc")
    for name in ("fsdp", "2d"):
        run("export", f"{name}@3", f"{name}.safetensors", "--key", "model")
        weights = {key: one for key, one in torch.load(launch.directory / f"{name}.pt").items() if "/" not in key}
        assert_same(load_file(launch.directory / f"{name}.safetensors"), weights)
    run("export", "fsdp@3", "all.pt")
    assert torch.load(launch.directory / "all.pt")["optimizer"]["state"][0]["exp_avg"].shape == (13, 10)
    assert "[13, 10]" in run("show", "fsdp@3")
    assert run("diff", "layout0", "layout2").splitlines()[-1] == run("diff", "layout0", "layout0").splitlines()[-1]
    run("verify")

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:The argument order")


@pytest.mark.parametrize(
    "save",
    [
        lambda state: dcp.save(state, checkpoint_id="out"),
        lambda state: dcp.save(state, storage_writer=dcp.FileSystemWriter("out")),
        lambda state: dcp.save(state, dcp.FileSystemWriter("out")),
        lambda state: dcp.async_save(state, checkpoint_id=Path("out")).result(),
    ],
    ids=["id", "writer", "writer by position", "thread"],
)
def test_directory_is_one_record(run, store, files_of, save):
    save({"w": torch.ones(3), "step": 4})
    state = {"w": torch.zeros(3)}
    dcp.load(state, storage_reader=dcp.FileSystemReader("out"))
    [saved] = run.outputs
    assert (saved.name, saved.framework, saved.step) == ("out", "torch", 4)
    assert files_of(saved) == files_of("out")
    assert store.load(saved)["w"].tolist() == [1, 1, 1]
    assert run.inputs == [saved] == [tensorkeep.origin(state)]


@pytest.mark.parametrize("by_reader", [False, True])
def test_inputs_redirect_a_load(track, by_reader):
    track("first")
    dcp.save({"w": torch.zeros(3)}, checkpoint_id="old")
    dcp.save({"w": torch.ones(3)}, checkpoint_id="new")
    track("second", inputs={"old": "first/new"})
    state = {"w": torch.zeros(3)}
    dcp.load(state, **({"storage_reader": dcp.FileSystemReader("old")} if by_reader else {"checkpoint_id": "old"}))
    assert state["w"].tolist() == [1, 1, 1]


@pytest.mark.ecosystem
def test_two_ranks_record_each_save_once(run, store, files_of):
    script = Path(__file__).with_name("dcp_rank.py")
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, script, str(rank)], env=environment) for rank in (0, 1)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    saved = store.checkpoints("run")
    assert [one.name for one in saved] == ["process", "thread", "blocking"]
    for one in saved:
        assert files_of(one) == files_of(one.name)
        assert files_of(one).keys() == {".metadata", "__0_0.distcp", "__1_0.distcp"}
    # The process that wrote the last one had loaded nothing.
    assert saved[0].parents == [saved[2].id]

import collections
import runpy
import sys
from pathlib import Path

import dcp_ranks
import pytest
import torch
import torch.distributed.checkpoint as dcp
from launching import Launch
from rank_support import assert_same, network

import tensorkeep
from tensorkeep.integrations.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_two_ranks(tmp_path):
    killed = Launch("dcp_ranks", 2, tmp_path)
    for scenario in dcp_ranks.FIRST:
        killed.assert_passed(scenario)
    assert "SIGKILL" in killed.output
    resumed = Launch("dcp_ranks", 2, tmp_path, "again")
    for scenario in dcp_ranks.SECOND:
        resumed.assert_passed(scenario)

    store = tensorkeep.Store(tmp_path / "store")
    weights = {name: one for name, one in torch.load(tmp_path / "async.pt").items() if "/" not in name}
    assert [(one.step, one.kind) for one in store.checkpoints("async")] == [(2, "state"), (1, "state")]
    assert_same(torch.load(store.export("async", tmp_path / "model.pt", key="app/model")), weights)
    model = network(3)
    dcp.load({"app": {"model": model.state_dict()}}, storage_reader=Reader(store, "async"))
    assert_same(dict(model.state_dict()), weights)
    assert store.verify().ok


@pytest.mark.parametrize("flatten", [True, False])
def test_values_come_back(store, flatten):
    values = {"path": Path("a"), "betas": (0.9, 0.99), "none": None, "big": bytes(100_000), "nested": {"list": [1, 2]}}
    tensors = {"empty": torch.ones(0, 3), "scalar": torch.tensor(2), "columns": torch.randn(3, 4).T}
    state = values | tensors | {"pair": (torch.ones(2), 1)}
    writer = Writer(store, "run", metrics={"loss": 1})
    dcp.save(state, storage_writer=writer, checkpoint_id="final", planner=dcp.DefaultSavePlanner(flatten))
    loaded = dict.fromkeys(state, 0) | {name: torch.zeros_like(one) for name, one in tensors.items()}
    loaded["nested"] = {"list": []}
    planner = dcp.DefaultLoadPlanner(flatten)
    dcp.load(loaded, storage_reader=Reader(store, "run/final"), planner=planner)
    for found in (loaded if flatten else planner.state_dict, store.load("run")):
        assert {name: found[name] for name in values} == values
        assert_same({name: found[name] for name in [*tensors, "pair"]}, tensors | {"pair": state["pair"]})
    assert store.get("run").metrics == {"loss": 1}


def test_reads_what_a_checkpointer_saved_and_converts_dtypes(store):
    model, halved = network(0), network(1).bfloat16()
    with tensorkeep.Checkpointer(store, "run", state={"model": model}) as ckpt:
        ckpt.tick(1)
    dcp.load({"model": halved.state_dict()}, storage_reader=Reader(store, "run"))
    assert_same(halved.state_dict(), model.bfloat16().state_dict())


class Trap:
    sprung = collections.Counter()  # noqa: RUF012

    def __reduce__(self):
        return spring, ()


def spring():
    Trap.sprung["times"] += 1
    return Trap()


def test_no_stored_code_runs_unless_allowed(store):
    with pytest.raises(dcp.CheckpointException, match="has no stored form"):
        dcp.save({"trap": Trap()}, storage_writer=Writer(store, "run"))
    with pytest.raises(tensorkeep.NotFound):
        Reader(store, "run")
    dcp.save({"trap": Trap(), "w": torch.ones(1)}, storage_writer=Writer(store, "run", allow_pickle=True))
    Trap.sprung.clear()
    state = {"trap": None, "w": torch.zeros(1)}
    with pytest.raises(dcp.CheckpointException, match="allow_pickle=True"):
        dcp.load(state, storage_reader=Reader(store, "run"))
    assert not Trap.sprung and state["w"] == 0
    dcp.load(state, storage_reader=Reader(store, "run", allow_pickle=True))
    assert isinstance(state["trap"], Trap)


def test_the_example_goes_on_where_it_stopped(store, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dcp.py", store.location])
    example = str(Path(__file__).parents[2] / "examples" / "dcp.py")
    runpy.run_path(example)
    store.rewind("dcp@100")
    runpy.run_path(example)
    first, loss, second, again = capsys.readouterr().out.splitlines()
    assert (first, second, again) == ("0 steps are done", "100 steps are done", loss)

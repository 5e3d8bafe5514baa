"""Directories of `torch.distributed.checkpoint` as sources."""

import collections
import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import dcp_directory_ranks as scenarios
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from dcp_directory_ranks import GRID, WRITERS
from rank_support import Training, assert_same, network
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import tensorkeep
from tensorkeep import Checkpointer, Damaged, Mismatch, Unsupported, internal
from tensorkeep.integrations.dcp import Reader
from tensorkeep.state import boxes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def restore(store, source, state, **options):
    with Checkpointer(store, "new", state=state, enabled=False) as ckpt:
        return ckpt.restore(source, **options)


def change_metadata(directory, change):
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    change(metadata)
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.ecosystem
def test_what_two_ranks_wrote(tmp_path, store):
    scenarios.launch("torch", 2, tmp_path)
    expected = torch.load(tmp_path / "expected.0.pt")
    weights = {name: one for name, one in expected.items() if "/" not in name}
    for name in WRITERS:
        [imported] = store.import_path(tmp_path / name, f"from_{name}")
        for source in tmp_path / name, imported:
            training = Training(network(5))
            restore(store, source, {"model": training.model, "optimizer": training.optimizer})
            assert_same(training.whole(), expected)
            exported = store.export(source, tmp_path / "model.safetensors", key="app/model")
            assert_same(safetensors.torch.load_file(exported), weights)
    whole = torch.load(store.export(tmp_path / "plain", tmp_path / "all.pt"))["app"]
    assert list(whole["model"]) == list(weights) and whole["optim"]["param_groups"][0]["betas"] == (0.9, 0.999)
    titan = store.export(tmp_path / "titan", tmp_path / "titan.safetensors", weights_only=True)
    assert_same(safetensors.torch.load_file(titan), weights)
    assert_same(store.load(tmp_path / "grid")["grid"], GRID)
    with Checkpointer(store, "tuned", state={"model": (model := network(6))}) as ckpt:
        assert ckpt.restore(start_from=tmp_path / "titan").step == 0
    assert_same(dict(model.state_dict()), weights)

    def cli(*words):
        command = [sys.executable, "-m", "tensorkeep", "--store", store.location, "--json", *words]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)

    assert cli("show", "./grid")["tensors"][0] == {"path": "grid", "dtype": "float32", "shape": [7, 5, 3], "size": 420}
    change_metadata(
        shutil.copytree(tmp_path / "grid", tmp_path / "fewer"), lambda it: it.state_dict_metadata.pop("along1")
    )
    verdicts = {one["path"]: one["verdict"] for one in cli("diff", "./grid", "./fewer")["tensors"]}
    assert verdicts.pop("along1") == "removed" and set(verdicts.values()) == {"identical"}
    with pytest.raises(Damaged, match="safetensors kept only one"):
        store.load(tmp_path / "lossy")
    for number, (spoil, message) in enumerate(DAMAGE):
        spoil(copy := shutil.copytree(tmp_path / "grid", tmp_path / f"spoilt{number}"))
        with pytest.raises(Damaged, match=message):
            store.load(copy)
        with pytest.raises(Damaged, match=message):
            store.import_path(copy, "spoilt")
        with pytest.raises(Damaged, match=message):
            store.export(copy, tmp_path / "spoilt.pt")
    assert not (tmp_path / "spoilt.pt").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def chunks(change):
    return lambda directory: change_metadata(directory, lambda it: change(it.state_dict_metadata["grid"].chunks))


def swap_places(metadata):
    one, other, *_ = (index for index in metadata.storage_data if index.fqn == "grid")
    metadata.storage_data[one], metadata.storage_data[other] = metadata.storage_data[other], metadata.storage_data[one]


def point_outside(metadata):
    for place in metadata.storage_data.values():
        place.relative_path = f"../grid/{place.relative_path}"


DAMAGE = [
    (lambda it: (it / "__1_0.distcp").unlink(), 'lacks "__1_0.distcp"'),
    (lambda it: [path.unlink() for path in it.glob("*.distcp")], r'lacks "__\d_0.distcp"'),
    (lambda it: (it / ".metadata").unlink(), "lacks .metadata"),
    (lambda it: cut(it / "__1_0.distcp"), "__1_0.distcp .* is truncated"),
    (lambda it: cut(it / ".metadata"), r"\.metadata .* truncated"),
    (lambda it: (it / "__1_0.distcp").write_bytes(bytes(100_000)), "not the shard that the metadata describes"),
    (chunks(list.pop), r"shards hold \d+ of its 105 elements"),
    (chunks(lambda all: all.append(dataclasses.replace(all[0], offsets=torch.Size([1, 1, 0])))), "overlap"),
    (chunks(lambda all: setattr(all[0], "offsets", torch.Size([6, 0, 0]))), "outside"),
    (lambda it: change_metadata(it, swap_places), "not the shard that the metadata describes"),
    (
        lambda it: change_metadata(it, lambda metadata: metadata.storage_data.pop(MetadataIndex("grid", [0, 0, 0]))),
        "does not say where",
    ),
    (lambda it: change_metadata(it, point_outside), r'lacks "\.\./grid'),
]


@pytest.mark.parametrize("flatten", [True, False])
def test_values_come_back_nested(tmp_path, store, flatten):
    values = {"path": Path("a"), "betas": (0.9, 0.99), "none": None, "big": bytes(100_000), "a.b": {"c.d": [1, 2]}}
    tensors = {"empty": torch.ones(0, 3), "scalar": torch.tensor(2), "columns": torch.randn(3, 4).T.bfloat16()}
    tensors |= {"pair": (torch.ones(2), 1), "list": [{"w": torch.randn(2)}, 3], "parameter": torch.nn.Linear(2, 2).bias}
    dcp.save(values | tensors, checkpoint_id=tmp_path / "saved", planner=dcp.DefaultSavePlanner(flatten))
    for source in tmp_path / "saved", *store.import_path(tmp_path / "saved", "run"):
        found = store.load(source)
        assert list(found) == [*values, *tensors] and {name: found[name] for name in values} == values
        assert_same({name: found[name] for name in tensors}, tensors)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_runs(tmp_path, store):
    dcp.save({"w": GRID, "value": Toucher(tmp_path / "ran")}, checkpoint_id=tmp_path / "saved")
    change_metadata(tmp_path / "saved", lambda metadata: setattr(metadata, "storage_meta", Toucher(tmp_path / "ran")))
    found = store.load(tmp_path / "saved")
    assert type(found["value"]) is tensorkeep.Placeholder and not (tmp_path / "ran").exists()
    assert_same(found["w"], GRID)


class Subclass(torch.Tensor):
    pass


def test_refuses_by_name_and_still_imports(tmp_path, store):
    dcp.save({"w": GRID}, storage_writer=dcp.FileSystemWriter(tmp_path / "packed", _extensions=[ZStandard()]))
    dcp.save({"w": GRID}, checkpoint_id=tmp_path / "each")
    (tmp_path / "each/.metadata").rename(tmp_path / "each/__0.metadata")
    dcp.save({"w": GRID.as_subclass(Subclass)}, checkpoint_id=tmp_path / "odd")
    refused = {
        "odd": "subclass",
        "packed": "stream.zstd/1",
        "each": "use_collectives=False",
        "each/__0_0.distcp": "only a part",
    }
    for name, message in refused.items():
        with pytest.raises(Unsupported, match=message):
            store.load(tmp_path / name)
        assert store.import_path(tmp_path / name, "run")


def test_an_unfinished_save_is_passed_over(tmp_path, store):
    for step in 1, 2, 3:
        dcp.save({"w": GRID * step}, checkpoint_id=tmp_path / f"all/step-{step}")
    (tmp_path / "all/step-3/.metadata").unlink()
    restored = restore(store, tmp_path / "all", {"w": (live := torch.zeros_like(GRID))})
    assert (restored.step, [one.step for one in restored.skipped]) == (2, [3])
    assert_same(live, GRID * 2)
    assert [one.step for one in store.import_path(tmp_path / "all", "run")] == [1, 2]


def test_an_import_shares_its_tensors_and_serves_dcp(tmp_path, store):
    state = {"model": {"w": torch.randn(300, 1000)}}
    store.save(state, "first")
    dcp.save(state, checkpoint_id=tmp_path / "saved")
    [imported] = store.import_path(tmp_path / "saved", "run")
    assert imported.added < 20_000
    dcp.load(found := {"model": {"w": torch.zeros(300, 1000)}}, storage_reader=Reader(store, "run"))
    assert_same(found, state)


def test_a_column_of_a_long_tensor_is_read_in_batches(tmp_path, store):
    dcp.save({"w": (saved := torch.randn(70_000, 2))}, checkpoint_id=tmp_path / "saved")
    store.import_path(tmp_path / "saved", "run")
    boxes.read(internal.reader(store, "run"), [(0, "float32", boxes.Box((0, 1), column := torch.zeros(70_000, 1)))])
    assert_same(column, saved[:, 1:])


def test_accelerates_directories_are_one_state(tmp_path, store):
    for name, state in {
        "pytorch_model_fsdp_0": "model",
        "pytorch_model_fsdp_1": "model",
        "optimizer_0": "optimizer",
    }.items():
        dcp.save({state: {"w": GRID * len(name)}}, checkpoint_id=tmp_path / "saved" / name)
    torch.save({"last_epoch": 4}, tmp_path / "saved/scheduler.bin")
    torch.save({}, tmp_path / "saved/custom_checkpoint_0.pkl")
    found = store.load(tmp_path / "saved")
    assert list(found) == ["model", "model_1", "optimizer", "scheduler"]
    assert_same(found["optimizer"]["w"], GRID * 11)
    served = store.export(tmp_path / "saved", tmp_path / "served", weights_only=True)
    assert (served / "pytorch_model_fsdp_0/.metadata").exists() and not (served / "optimizer_0").exists()


class Twins(torch.nn.Sequential):
    """Its layers have one shape, so that only their names tell their optimizer states apart."""

    def __init__(self, seed, make=torch.optim.Adam, order=list):
        torch.manual_seed(seed)
        super().__init__(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        weights, biases = ([getattr(layer, name) for layer in order(self)] for name in ("weight", "bias"))
        self.optimizer = make([{"params": weights}, {"params": biases, "lr": 0.3}], lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])
        self.state = {"model": self, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def steps(self, count):
        for _ in range(count):
            self(torch.ones(3)).square().sum().backward()
            self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()
        return self


FORMS = {
    "numbered": lambda twins: twins.optimizer.state_dict(),
    "named": lambda twins: get_optimizer_state_dict(twins, twins.optimizer),
    "flat": lambda twins: get_optimizer_state_dict(
        twins, twins.optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
    ),
}


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("form", FORMS)
def test_training_goes_on_exactly(tmp_path, store, form, make):
    saved = Twins(0, make).steps(2)
    counts = {"seen": collections.Counter({3: 1, 4: 2}), "unused": {}}
    dcp.save(saved.state | {"optimizer": FORMS[form](saved), "counts": counts}, checkpoint_id=tmp_path / "saved")
    live = Twins(1, make, list if form == "numbered" else reversed)
    live_counts = {"seen": collections.defaultdict(int, {3: 0}), "unused": {}}
    restore(store, tmp_path / "saved", live.state | {"counts": live_counts})
    assert live_counts == counts and live_counts["seen"][9] == 0
    assert_same(live.steps(3).state_dict(), saved.steps(3).state_dict())


@pytest.mark.parametrize("form", ["named", "flat"])
def test_an_optimizer_that_does_not_fit_is_refused(tmp_path, store, form):
    saved, live = Twins(0).steps(1), Twins(1)
    dcp.save({"model": saved, "optimizer": FORMS[form](saved)}, checkpoint_id=tmp_path / "saved")
    with pytest.raises(Unsupported, match="register the model too"):
        restore(store, tmp_path / "saved", {"optimizer": live.optimizer})
    with pytest.raises((Mismatch, Unsupported), match=r"saved with 2 groups|different settings"):
        restore(store, tmp_path / "saved", {"model": live, "optimizer": torch.optim.Adam(live.parameters())})
    fewer = torch.optim.Adam([{"params": [live[0].weight]}, {"params": [live[0].bias]}])
    with pytest.raises(Mismatch, match=r"1\.weight: saved, but not in the optimizer"):
        restore(store, tmp_path / "saved", {"model": live, "optimizer": fewer})

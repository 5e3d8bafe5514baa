"""Named tuples, enums, dataclasses, namespaces, configs and tensor subclasses need no pickle."""

import argparse
import dataclasses
import enum
import sys
import types
from typing import NamedTuple

import pytest
import torch
from omegaconf import OmegaConf

from tensorkeep import Callback, Checkpointer, Mismatch, Placeholder, Unsupported


class Point(NamedTuple):
    x: int
    y: object


Level = enum.IntEnum("Level", "LOW HIGH")
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    level: Level
    where: Point


class Image(torch.Tensor):
    pass


VALUES = [
    Point(1, [2]),
    Level.HIGH,
    Access.READ | Access.WRITE,
    Settings(Level.LOW, Point(1, 2)),
    argparse.Namespace(lr=0.1, level=Level.LOW),
    types.SimpleNamespace(items=[1]),
]
CONFIG = {"lr": 0.1, "resume": "???", "key": "${oc.env:SECRET}", "data": {"root": "/d", "rate": "${lr}", "sizes": [1]}}


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_they_come_back_with_their_classes(store, caplog, value, allow_pickle):
    loaded = store.load(store.save({"v": value}, "run", allow_pickle=allow_pickle), allow_pickle=allow_pickle)["v"]
    assert loaded == value and type(loaded) is type(value) and not caplog.text


def test_they_pass_through_a_state_dict_and_extras(store):
    @dataclasses.dataclass
    class Local:
        count: int

    got = []
    state = {"it": Callback(lambda: [*VALUES, Local(len(got) + 1)], got.extend)}
    with Checkpointer(store, "run", state=state) as ckpt:
        ckpt.save(1, extras={"values": VALUES})
        assert ckpt.restore().extras == {"values": VALUES}
    assert got == [*VALUES, Local(1)]


def test_a_class_is_never_imported_and_only_data_is_made(store, monkeypatch, caplog):
    module = types.ModuleType("not_on_disk")
    module.Settings = dataclasses.make_dataclass("Settings", ["lr"])
    module.Settings.__module__ = module.__name__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    saved = module.Settings(0.1)
    Checkpointer(store, "run", state={"it": Callback(lambda: saved, print)}).save(1).result()
    for replacement in (None, type("Settings", (), {"__del__": lambda self: None})):
        module.Settings = replacement
        loaded = store.load("run")["it"]
        assert (type(loaded), loaded.name, loaded.contents) == (Placeholder, "not_on_disk.Settings", {"lr": 0.1})
    assert "import the module that defines it" in caplog.text
    with pytest.raises(Mismatch, match="saved from a not_on_disk:Settings"):
        Checkpointer(store, "run", state={"it": Callback(dict, print)}).restore()


def test_optax_state(store):
    import jax
    import optax

    state = optax.chain(optax.clip(1), optax.adamw(0.1)).init({"w": jax.numpy.ones(3)})
    assert jax.tree.structure(store.load(store.save(state, "run"))) == jax.tree.structure(state)


def test_a_config_keeps_its_interpolations_and_no_secret(store, monkeypatch, tmp_path):
    monkeypatch.setenv("SECRET", "hunter2")
    config = OmegaConf.create(CONFIG)
    OmegaConf.set_struct(config, True)
    loaded = store.load(store.save({"all": config, "part": config.data}, "run"))
    assert OmegaConf.to_container(loaded["all"]) == CONFIG and OmegaConf.is_struct(loaded["all"])
    assert loaded["part"].rate == 0.1 and OmegaConf.is_missing(loaded["all"], "resume")
    exported = torch.load(store.export("run", tmp_path / "out.pt"))["all"]
    assert (exported.data.rate, exported["data"]["sizes"], exported.key) == (0.1, [1], "${oc.env:SECRET}")


def test_a_config_is_registered_or_recorded(store):
    config = OmegaConf.create(CONFIG)
    with Checkpointer(store, "run", state={"config": config}, config=config) as ckpt:
        recorded = ckpt.save(1).result().config
        config.lr = 0.5
        ckpt.restore()
    assert (recorded["resume"], recorded["data"]["rate"], config.data.rate) == ("???", 0.1, 0.1)


def test_a_subclass_with_its_own_data(store):
    image = torch.rand(2, 3).as_subclass(Image)
    image.size_on_disk = (4, 6)
    loaded = store.load(store.save(image, "run"))
    assert type(loaded) is Image and loaded.size_on_disk == (4, 6) and torch.equal(loaded, image)


def test_quantized_weights_of_torchao(store, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make():
        model = torch.nn.Sequential(torch.nn.Linear(32, 32))
        quantize_(model, Int8WeightOnlyConfig())
        return model

    model, restored, exported, x = make(), make(), make(), torch.randn(2, 32)
    Checkpointer(store, "run", state={"model": model}).save(1).result()
    Checkpointer(store, "run", state={"model": restored}).restore()
    exported.load_state_dict(torch.load(store.export("run", tmp_path / "out.pt", key="model")))
    assert torch.equal(restored(x), model(x)) and torch.equal(exported(x), model(x))
    with pytest.raises(Unsupported, match="cannot hold"):
        store.export("run", tmp_path / "out.safetensors")


def test_a_pickled_object_is_exported_as_itself(store, tmp_path, caplog):
    store.save({"v": VALUES[3]}, "run", allow_pickle=True)
    assert torch.load(store.export("run", tmp_path / "out.pt"), weights_only=False) == {"v": VALUES[3]}
    assert "weights_only=False" in caplog.text

"""Whatever an object's own `load_state_dict` takes, a restore takes, and it is still all or nothing."""

import copy
import random
import types

import pytest
import torch
from stepping import assert_resumes, step_once
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tensorkeep import Checkpointer, Mismatch


def same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def start_from(tmp_path, saved, state, **options):
    torch.save(saved, tmp_path / "saved.pt")
    with Checkpointer(tmp_path / "store", "run", state=state) as ckpt:
        return ckpt.restore(start_from=tmp_path / "saved.pt", **options)


class Upgrading(nn.Module):
    """Its old files have the two matrices the other way round, and a fused bias."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(20, 20), nn.Linear(20, 20)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            a, b = f"{prefix}a.weight", f"{prefix}b.weight"
            state[a], state[b] = state[b], state[a].t()
            state[f"{prefix}a.bias"], state[f"{prefix}b.bias"] = state.pop(f"{prefix}biases").chunk(2)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))


def old_upgrading():
    return {"0.a.weight": torch.randn(20, 20), "0.b.weight": torch.randn(20, 20), "0.biases": torch.randn(40)}


OLD_FILES = {
    "weight_g": (
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(80, 4))).state_dict(),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(80, 4))),
    ),
    "no counter": (
        lambda: {name: torch.rand(3) for name in ("weight", "bias", "running_mean", "running_var")},
        lambda: nn.BatchNorm1d(3),
    ),
    "swapped": (old_upgrading, lambda: nn.Sequential(Upgrading())),
    "scalar as a vector": (lambda: {"scale": torch.ones(1)}, Scalar),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
@pytest.mark.parametrize("kind", OLD_FILES)
def test_a_file_that_the_module_upgrades(tmp_path, caplog, kind, wrap):
    saved, expected, model = OLD_FILES[kind][0](), OLD_FILES[kind][1](), OLD_FILES[kind][1]()
    expected.load_state_dict(copy.deepcopy(saved))
    start_from(tmp_path, saved, {"model": wrap(model)})
    same(model.state_dict(), expected.state_dict())
    assert not caplog.text


def test_a_misfit_beside_an_upgrade_changes_nothing_unless_asked(tmp_path):
    model = nn.Sequential(Upgrading(), nn.Linear(2, 2))
    before, saved = copy.deepcopy(model.state_dict()), old_upgrading() | {"1.weight": torch.ones(3, 2)}
    with pytest.raises(Mismatch) as raised:
        start_from(tmp_path, saved, {"model": model})
    assert str(raised.value).splitlines()[1:3] == [
        "  model/1.weight: saved (3, 2), here (2, 2)",
        "  model/1.bias: not in the checkpoint",
    ]
    same(model.state_dict(), before)
    assert start_from(tmp_path, saved, {"model": model}, strict=False).missing == ["model/1.weight", "model/1.bias"]
    assert torch.equal(model[0].a.weight, saved["0.b.weight"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_old_names_beside_a_lazy_layer(tmp_path):
    def make():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(80, 4)), nn.LazyLinear(2))

    saved = nn.Sequential(nn.utils.weight_norm(nn.Linear(80, 4)), nn.Linear(4, 2)).state_dict()
    expected, model = make(), make()
    expected.load_state_dict(copy.deepcopy(saved))
    with pytest.raises(Mismatch, match="model/stray"):
        start_from(tmp_path, saved | {"stray": torch.ones(1)}, {"model": model})
    assert model[1].has_uninitialized_params()
    start_from(tmp_path, saved, {"model": model})
    same(model.state_dict(), expected.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_optimizer_state_follows_an_upgraded_name(tmp_path):
    def make(weight_norm):
        model = nn.Sequential(weight_norm(nn.Linear(4, 4)))
        # Their positions must not be what matches them.
        parameters = list(model.parameters())[:: 1 if weight_norm is nn.utils.weight_norm else -1]
        return {"optimizer": torch.optim.Adam(parameters), "model": model}

    old, new = make(nn.utils.weight_norm), make(nn.utils.parametrizations.weight_norm)
    step_once(old)
    Checkpointer(tmp_path, "run", state=old).save(1).result()
    Checkpointer(tmp_path, "run", state=new).restore()
    for before, now in zip(old["model"].parameters(), new["model"].parameters(), strict=True):
        same(new["optimizer"].state[now], old["optimizer"].state[before])


def test_a_refused_file_leaves_no_trace_of_the_modules_loading(tmp_path):
    class Noting(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            self.config.loads += 1
            self.config.draws.append(self.stream.random())
            super()._load_from_state_dict(*arguments)

        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            given.append(state)

    model, given = Noting(2, 2), []
    model.config, model.stream = types.SimpleNamespace(loads=0, draws=[]), random.Random(0)
    with pytest.raises(Mismatch, match="model/stray"):
        start_from(tmp_path, model.state_dict() | {"stray": torch.ones(1)}, {"model": model})
    assert vars(model.config) == {"loads": 0, "draws": []} and not given
    start_from(tmp_path, model.state_dict(), {"model": model})
    assert vars(model.config) == {"loads": 1, "draws": [random.Random(0).random()]} and given == [1]


def test_a_method_that_returns_nothing_still_refuses_a_wrong_file(tmp_path):
    class Silent(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict)

    with pytest.raises(Mismatch, match="model/bias: not in the checkpoint"):
        start_from(tmp_path, {"weight": torch.ones(2, 2)}, {"model": Silent(2, 2)})


def test_renamed_layers_are_not_offered_strict_false(tmp_path):
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3)})
    saved = {name.replace("head", "fc"): one for name, one in model.state_dict().items()}
    with pytest.raises(Mismatch, match="hint: the names seem to differ") as raised:
        start_from(tmp_path, saved, {"model": model})
    assert "strict=False" not in str(raised.value)


AROUND = {
    "state_dict": lambda model: {"state_dict": model.state_dict(), "epoch": 3},
    "tutorial": lambda model: {"model_state_dict": model.state_dict(), "loss": torch.ones(())},
    "twice": lambda model: {"model": {"state_dict": model.state_dict()}, "ema": None},
    "a name of its own": lambda model: {"generator": model.state_dict()},
    "a whole module": lambda model: model,
    "a whole module inside": lambda model: {"model": nn.DataParallel(model), "epoch": 3},
}


@pytest.mark.parametrize("kind", AROUND)
@pytest.mark.parametrize("name", ["model", "net"])
def test_whatever_is_around_the_weights(tmp_path, kind, name):
    trained, model = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    for one in trained, model:
        one.register_buffer("cache", torch.ones(1), persistent=False)
    start_from(tmp_path, AROUND[kind](trained), {name: model})
    same(model.state_dict(), trained.state_dict())


def test_a_whole_module_exports_as_its_state_dict(tmp_path, store):
    from safetensors.torch import load_file

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    torch.save({"model": model}, tmp_path / "whole.pt")
    same(load_file(store.export(tmp_path / "whole.pt", tmp_path / "out.safetensors", key="model")), model.state_dict())
    same(torch.load(store.export(tmp_path / "whole.pt", tmp_path / "out.pt", key="model")), model.state_dict())


@pytest.mark.parametrize("replaces", [False, True])
def test_parameters_that_grow(tmp_path, replaces):
    class Cloud(nn.Module):
        def __init__(self):
            super().__init__()
            self.points = nn.Parameter(torch.randn(40, 3))

        def _load_from_state_dict(self, state, prefix, *rest):
            if replaces:
                self.points = nn.Parameter(torch.empty_like(state["points"]))
            self.points.data = torch.empty_like(state["points"])
            super()._load_from_state_dict(state, prefix, *rest)

    def make():
        model = Cloud()
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    def step(state):
        model, optimizer = state["model"], state["optimizer"]
        model.points.square().sum().backward()
        optimizer.step()
        moments = optimizer.state.pop(model.points)
        model.points = optimizer.param_groups[0]["params"][0] = nn.Parameter(
            torch.cat([model.points.data, torch.randn(1, 3)])
        )
        grown = {key: nn.functional.pad(one, (0, 0, 0, 1)) if one.ndim else one for key, one in moments.items()}
        optimizer.state[model.points] = grown

    assert_resumes(tmp_path, make, step)


def test_optimizer_state_of_another_shape_from_a_file(tmp_path):
    class LowRank(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})

    model = nn.Linear(8, 8, bias=False)
    saved, optimizer = LowRank(model.parameters()), LowRank(model.parameters())
    saved.state[model.weight] = {"exp_avg": torch.randn(8, 2)}
    torch.save({"state_dict": model.state_dict(), "optimizer": saved.state_dict()}, tmp_path / "old.pt")
    with Checkpointer(tmp_path / "store", "run", state={"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.restore(tmp_path / "old.pt")
    same(optimizer.state[model.weight], saved.state[model.weight])


@pytest.mark.parametrize("first", [False, True])
def test_activation_checkpointing_is_switched_at_a_resume(tmp_path, first):
    def make(is_on):
        model = nn.Sequential((checkpoint_wrapper if is_on else lambda one: one)(nn.Linear(4, 4)), nn.Linear(4, 1))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    assert_resumes(tmp_path, lambda: make(first), make_later=lambda: make(not first))


@pytest.mark.parametrize("nested", [False, True])
def test_four_bit_layers(tmp_path, caplog, nested):
    import bitsandbytes

    def make():
        base = bitsandbytes.nn.Linear4bit(
            64, 64, compress_statistics=nested, quant_type="nf4", compute_dtype=torch.float32
        )
        model = nn.Sequential(nn.Linear(4, 64), base.to("cpu"), nn.Linear(64, 1))
        trained = [one for one in model.parameters() if one.requires_grad]
        return {"model": model, "optimizer": torch.optim.Adam(trained)}

    assert_resumes(tmp_path, make)
    assert not [record for record in caplog.records if record.name == "tensorkeep"]


def test_an_adapter_directory_of_peft(tmp_path, caplog):
    import peft

    def make(rank=2, **more):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        return peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules=["0"], modules_to_save=["1"], **more))

    def load(model):
        with Checkpointer(tmp_path / "store", "run", state={"model": model}) as ckpt:
            ckpt.restore(start_from=tmp_path / "adapter")

    trained, model = make(init_lora_weights=False), make()
    nn.init.normal_(trained.base_model.model[1].modules_to_save.default.weight)
    trained.save_pretrained(tmp_path / "adapter")
    load(model)
    same(model.state_dict(), trained.state_dict())
    assert not [record for record in caplog.records if record.name == "tensorkeep"]
    with pytest.raises(Mismatch, match=r"lora_A.weight: saved \(2, 4\), here \(3, 4\)"):
        load(make(rank=3))
    with pytest.raises(Mismatch, match="lora_alpha: saved 8, here 32\nhint: give the LoraConfig"):
        load(make(lora_alpha=32))
    with pytest.raises(Mismatch, match="wrap the model with get_peft_model"):
        load(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))

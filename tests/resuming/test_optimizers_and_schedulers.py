import pytest
import torch
from stepping import assert_resumes, step_once
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from tensorkeep import Checkpointer, Mismatch


def subclasses(base, *modules):
    found = {name: kind for module in modules for name, kind in vars(module).items() if not name.startswith("_")}
    return {
        name: kind
        for name, kind in found.items()
        if isinstance(kind, type) and kind is not base and issubclass(kind, base)
    }


OPTIMIZERS = subclasses(optim.Optimizer, optim)
SCHEDULERS = subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.MultiStepLR(optimizer, [2, 4])]


SCHEDULER_OPTIONS = {
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.9},
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step)},
    "MultiplicativeLR": {"lr_lambda": lambda step: 1 / (1 + step)},
    "MultiStepLR": {"milestones": [2, 5, 5]},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": {"patience": 1, "cooldown": 1},
    "StepLR": {"step_size": 3},
    "SWALR": {"swa_lr": 0.01, "anneal_epochs": 6},
}


def make_scheduler(name, optimizer):
    if name == "SequentialLR":
        return lr_scheduler.SequentialLR(optimizer, two_schedulers(optimizer), [3])
    if name == "ChainedScheduler":
        return lr_scheduler.ChainedScheduler(two_schedulers(optimizer))
    return SCHEDULERS[name](optimizer, **SCHEDULER_OPTIONS.get(name, {}))


class Lookup(nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs.argmax(1))


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_stock_optimizer(tmp_path, name, order):
    def make():
        matrices = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))
        model = Lookup(4, 3, sparse=True) if name == "SparseAdam" else matrices
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(name, {})
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01, **options)
        return dict([("model", model), ("optimizer", optimizer)][::order])

    assert_resumes(tmp_path, make)


@pytest.mark.parametrize("order", [1, -1], ids=["optimizer first", "scheduler first"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_stock_scheduler_registered_in_either_order(tmp_path, name, order):
    def make():
        model = nn.Linear(4, 2)
        optimizer = optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 0.02}], lr=0.1, momentum=0.9)
        scheduler = make_scheduler(name, optimizer)
        return dict([("model", model), ("optimizer", optimizer), ("scheduler", scheduler)][::order])

    def step(state):
        step_once(state)
        state["scheduler"].step(*[1.0] if name == "ReduceLROnPlateau" else [])
        return [(group["lr"], group["momentum"]) for group in state["optimizer"].param_groups]

    if "anneal_func" in make()["scheduler"].state_dict():
        pytest.skip("in this torch, its state holds a function")
    assert_resumes(tmp_path, make, step)


@pytest.mark.parametrize(
    "options",
    [{"fused": True}, {"foreach": True}, {"amsgrad": True}, {"lr": 0.01}],
    ids=["fused", "foreach", "amsgrad", "tensor lr"],
)
def test_adams_variants(tmp_path, options):
    def make():
        model = nn.Linear(4, 2)
        given = {"lr": torch.tensor(options["lr"])} if "lr" in options else options
        optimizer = optim.Adam(model.named_parameters(), **given)
        return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9)}

    assert_resumes(tmp_path, make, lambda state: (step_once(state), state["scheduler"].step()))


def test_grad_scaler_has_the_same_scale_at_every_step(tmp_path):
    def make():
        model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", growth_interval=3)
        return {"model": model, "optimizer": optim.Adam(model.parameters()), "scaler": scaler, "scales": []}

    def step(state):
        scaler, overflow = state["scaler"], float("inf") if len(state["scales"]) == 1 else 1
        state["optimizer"].zero_grad()
        scaler.scale(state["model"](torch.randn(6, 4)).sum() * overflow).backward()
        scaler.step(state["optimizer"])
        scaler.update()
        state["scales"].append(scaler.get_scale())

    resumed, whole = assert_resumes(tmp_path, make, step)
    assert resumed["scales"] == whole["scales"] == [65536, *[32768] * 3, *[65536] * 3, 131072]


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_an_averaged_model(tmp_path, average):
    def make():
        model = nn.Linear(4, 2)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=average)
        return {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1), "ema": ema}

    def step(state):
        step_once(state)
        state["ema"].update_parameters(state["model"])
        return state["ema"].module.weight.tolist()

    assert_resumes(tmp_path, make, step)


class WideMomentum(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros(parameter.shape))
            parameter.data -= moment.mul_(0.9).add_(parameter.grad, alpha=0.01).bfloat16()


def test_bf16_parameters_with_fp32_moments(tmp_path):
    def make():
        model = nn.Linear(4, 2).bfloat16()
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        return {"model": model, "optimizer": WideMomentum(model.parameters())}

    def step(state):
        step_once(state)
        return [(one["moment"].dtype, one["moment"].tolist()) for one in state["optimizer"].state.values()]

    assert_resumes(tmp_path, make, step)


class Decaying(optim.SGD):
    def step(self, closure):
        self.state["count"] = self.state.get("count", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / self.state["count"]
        super().step(closure)


def test_optimizer_state_that_is_no_parameters(tmp_path):
    def make():
        model = nn.Linear(4, 2)
        return {"model": model, "optimizer": Decaying(model.parameters(), momentum=0.9)}

    assert_resumes(tmp_path, make)


class Pair(nn.ModuleDict):
    def forward(self, inputs):
        return self["b"](self["a"](inputs))


def pair(order, groups=False):
    model = Pair({name: nn.Linear(4, 4) for name in order})
    parameters = [{"params": layer.parameters()} for layer in model.values()] if groups else model.parameters()
    return {"model": model, "optimizer": optim.Adam(parameters)}


def test_two_same_shaped_layers_swap_places(tmp_path):
    assert_resumes(tmp_path, lambda: pair("ab"), make_later=lambda: pair("ba"))


def test_layers_that_swap_groups_are_refused(tmp_path):
    with Checkpointer(tmp_path, "run", state=pair("ab", groups=True)) as ckpt:
        ckpt.save(1)
    with pytest.raises(Mismatch, match=r"a\.weight: saved in group 0, here in group 1"):
        Checkpointer(tmp_path, "run", state=pair("ba", groups=True)).restore()


def test_another_kind_of_optimizer_is_refused(tmp_path):
    model = nn.Linear(4, 2)
    with Checkpointer(tmp_path, "run", state={"optimizer": optim.SGD(model.parameters())}) as ckpt:
        ckpt.save(1)
    with pytest.raises(Mismatch, match="optimizer: saved from SGD, here Adam"):
        Checkpointer(tmp_path, "run", state={"optimizer": optim.Adam(model.parameters())}).restore()
    renamed = Decaying(model.parameters())
    assert Checkpointer(tmp_path, "run", state={"optimizer": renamed}).restore().step == 1


def test_parameters_outside_modules_are_matched_by_position(tmp_path):
    def make():
        model, gain = nn.Linear(4, 2), nn.Parameter(torch.rand(2))
        model.register_forward_hook(lambda _, __, output: output * gain)
        return {"model": model, "gain": gain, "optimizer": optim.Adam([gain, *model.parameters()], 0.1)}

    assert_resumes(tmp_path, make)


def test_rolling_back_a_live_optimizer_to_before_its_first_step(tmp_path):
    state = pair("ab")
    with Checkpointer(tmp_path, "run", state=state, keep="all") as ckpt:
        ckpt.save(0)
        weights = []
        for step in (1, 2, 3):
            step_once(state)
            weights.append(state["model"]["a"].weight.tolist())
            ckpt.save(step)
        for step in (1, 0, 2):
            ckpt.restore(f"run@{step}")
            step_once(state)
            assert state["model"]["a"].weight.tolist() == weights[step]

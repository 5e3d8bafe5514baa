"""State outside `state_dict()` is saved, or named in a warning."""

import copy
import itertools
import os
import threading
import weakref

import numpy as np
import pytest
import torch
import torchmetrics
from stepping import assert_resumes, step_once
from torch import nn
from torch.optim import lr_scheduler

from tensorkeep import Callback, Checkpointer, Mismatch, Store, Unsupported


def plain(model=None, lr=0.1):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr)}


class Statistics:
    def __init__(self):
        self.mean, self.count = np.zeros(4), 0


class Keeping(nn.Linear):
    """Each of its attributes changes what it computes."""

    def __init__(self):
        super().__init__(4, 4)
        self.temperature, self.is_ready, self.queue, self.center = 1.0, False, [], torch.zeros(4)
        self.statistics, self.noise, self.dropout = Statistics(), np.random.default_rng(), nn.Dropout(0.5)
        self.noise.bit_generator.state = np.random.default_rng(int(torch.randint(99, ()))).bit_generator.state
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.alias = {"center": self.center}

    def forward(self, x):
        if not self.is_ready:
            self.bias.data.copy_(x.mean(0))
        self.temperature, self.is_ready, self.dropout.p = self.temperature * 0.9, True, self.dropout.p * 0.8
        self.queue = [*self.queue[-2:], x.mean()]
        self.center.data += x.mean(0)
        self.seen += 1
        self.statistics.mean += x.mean(0).numpy()
        self.statistics.count += 1
        shift = sum(self.queue) + self.alias["center"] + self.seen + self.noise.random()
        self.last_output = self.dropout(super().forward(x + shift)) * self.temperature
        return self.last_output + float(self.statistics.mean.sum() / self.statistics.count)


def test_attributes_of_a_module(tmp_path, caplog):
    assert_resumes(tmp_path, lambda: plain(Keeping()))
    assert not caplog.text
    assert Store(tmp_path).load("run").keys() == {"model", "optimizer"}
    assert Store(tmp_path).load("run")["model"].keys() == {"weight", "bias"}


class Recurrent(nn.LSTMCell):
    """Its state still has its graph when the step ends."""

    def __init__(self):
        super().__init__(4, 4)
        self.hidden = None

    def forward(self, x):
        self.hidden = super().forward(x, self.hidden and [one.detach() for one in self.hidden])
        return self.hidden[0]


class Ring(nn.Linear):
    """It writes where a sample of the ends, or of every so many items, would not look."""

    def __init__(self, ring):
        super().__init__(4, 4)
        self.ring, self.position = ring, 100

    def forward(self, x):
        self.position += 1
        self.ring[self.position] = float(x.mean())
        return super().forward(x + float(sum(self.ring[100:110])))


@pytest.mark.parametrize(
    "make", [Recurrent, lambda: Ring([0.0] * 300), lambda: Ring(np.zeros(400_000))], ids=["graph", "list", "array"]
)
def test_attributes_that_are_easy_to_miss(tmp_path, caplog, make):
    assert_resumes(tmp_path, lambda: plain(make()))
    assert not caplog.text


def test_a_proxy_of_what_is_gone_is_passed_over(tmp_path, caplog):
    def make():
        model = Recurrent()
        model.trainer = weakref.proxy(gone := Statistics())
        del gone
        return plain(model)

    assert_resumes(tmp_path, make)
    assert not caplog.text


def test_a_setting_that_training_left_alone_is_the_scripts(tmp_path):
    for rate in (0.1, 0.3):
        model = nn.Dropout(0.5)
        with Checkpointer(tmp_path, "run", state={"model": model}) as ckpt:
            model.p = rate
            ckpt.restore()
            assert model.p == rate
            ckpt.tick(ckpt.step + 1)


@pytest.mark.parametrize("kind", [torchmetrics.MaxMetric, torchmetrics.MeanMetric, torchmetrics.CatMetric])
def test_a_metrics_running_value(tmp_path, caplog, kind):
    def step(state):
        state["model"].update(torch.randn(2))
        return state["model"].compute().tolist()

    assert_resumes(tmp_path, lambda: {"model": kind()}, step)
    assert not caplog.text


def test_a_rewind_forgets_what_changed_later(tmp_path):
    model = nn.Dropout(0.5)
    with Checkpointer(tmp_path, "run", state={"model": model}) as ckpt:
        ckpt.save(1)
        model.p = 0.1
        ckpt.restore("run@1")
    assert model.p == 0.5


@pytest.mark.parametrize("fails_first", [False, True])
def test_going_back_undoes_arrays_new_attributes_and_gradients(tmp_path, fails_first):
    def train():
        for _ in range(2):
            model(torch.randn(6, 4)).sum().backward()
            state["optimizer"].step()
        return copy.deepcopy(model.state_dict())

    def load(_):
        if failures:
            raise failures.pop()

    state, failures = plain(model := Keeping()), [ZeroDivisionError] * fails_first
    with Checkpointer(tmp_path, "run", state=state | {"other": Callback(int, load)}) as ckpt:
        ckpt.save(0)
        expected = train()
        model(torch.randn(6, 4)).sum().backward()
        ckpt.save(2)
        if fails_first:
            with pytest.raises(ZeroDivisionError):
                ckpt.restore("run@2")
        ckpt.restore("run@0")
        assert not hasattr(model, "last_output")
        torch.testing.assert_close(train(), expected, rtol=0, atol=0)


def test_going_back_to_an_attribute_that_is_registered_too(tmp_path):
    model = Recurrent()
    model.sums = sums = {"center": torch.zeros(4)}
    with Checkpointer(tmp_path, "run", state={"model": model, "sums": sums}) as ckpt:
        for step in (1, 2):
            sums["center"] += 1
            ckpt.save(step)
        ckpt.restore("run@1")
    assert model.sums is sums and sums["center"].tolist() == [1] * 4


class Warmup(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then, shape):
        self.then, self.shape = then, shape
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]

    def step(self):
        self.then.step() if self.last_epoch >= 2 else super().step()


def ramp(epoch):
    return (epoch + 1) / 3


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_scheduler_inside_a_scheduler_stays_tied_to_the_optimizer(tmp_path, allow_pickle):
    def train(run, until):
        state = plain()
        scheduler = Warmup(state["optimizer"], lr_scheduler.CosineAnnealingLR(state["optimizer"], 9), ramp)
        with Checkpointer(tmp_path, run, state=state | {"scheduler": scheduler}, allow_pickle=allow_pickle) as ckpt:
            ckpt.restore()
            for step in range(ckpt.step + 1, until + 1):
                step_once(state)
                scheduler.step()
                ckpt.tick(step)
        assert scheduler.then.optimizer is state["optimizer"]
        return state["optimizer"].param_groups[0]["lr"]

    assert [train("broken", stop) for stop in (1, 5, 8)][-1] == train("whole", 8)


def test_a_pickle_is_not_offered_for_what_refers_to_live_objects(tmp_path):
    state = plain()
    scheduler = lr_scheduler.StepLR(state["optimizer"], 1)
    scheduler.helper = Statistics()
    scheduler.helper.optimizer = state["optimizer"]
    with pytest.raises(Unsupported, match="scheduler/helper") as raised:
        Checkpointer(tmp_path, "run", state={"scheduler": scheduler}).save()
    assert "allow_pickle" not in str(raised.value)
    with pytest.raises(Unsupported, match="leave it out") as raised:
        Store(tmp_path).save(threading.Lock(), "run")
    assert "allow_pickle" not in str(raised.value)


def test_an_optimizer_inside_an_optimizer(tmp_path, caplog):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.base, self.count = torch.optim.Adam(self.param_groups), 0
            self.param_groups = self.base.param_groups

        def step(self, closure):
            self.count += 1
            self.param_groups[0]["lr"] *= 1 - 1 / (self.count + 1)
            self.base.step(closure)

    def make():
        model = nn.Linear(4, 1)
        return {"model": model, "optimizer": Wrapper(model.parameters())}

    assert_resumes(tmp_path, make)
    assert not caplog.text


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("zeroes_first", [False, True])
def test_gradients_are_saved_only_while_they_are_pending(tmp_path, caplog, set_to_none, zeroes_first):
    def step(state):
        done = state["count"]["batches"] = state["count"]["batches"] + 1
        if zeroes_first and done % 3 == 1:
            state["optimizer"].zero_grad(set_to_none)
        state["model"](torch.randn(6, 100)).square().mean().backward()
        if done % 3 == 0:
            state["optimizer"].step()
            if not zeroes_first:
                state["optimizer"].zero_grad(set_to_none)

    assert_resumes(tmp_path, lambda: plain(nn.Linear(100, 100)) | {"count": {"batches": 0}}, step, (1, 5, 6), 9)
    sizes = {one.step: one.size for one in Store(tmp_path).checkpoints("run", dropped=True)}
    assert sizes[5] - sizes[6] == 4 * 10_100 and sizes[6] == sizes[9] and not caplog.text


def test_gradients_are_pending_though_the_first_and_the_last_are_zero(tmp_path):
    def step(state):
        done = state["count"]["batches"] = state["count"]["batches"] + 1
        (state["model"] if done < 3 else state["model"][1])(torch.randn(6, 4)).square().mean().backward()
        if done % 2 == 0:
            state["optimizer"].step()
            state["optimizer"].zero_grad(set_to_none=False)

    def make():
        return plain(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))) | {"count": {"batches": 0}}

    assert_resumes(tmp_path, make, step, stops=(3,), steps=4)


CHANGES = {
    "model/0.weight has changed its requires_grad": lambda state: state["model"][0].requires_grad_(False),
    "model/1 is in evaluation mode": lambda state: state["model"][1].eval(),
    "model/2 is in evaluation mode": lambda state: state["model"][2].eval(),
    "model/2 was replaced by another layer": lambda state: setattr(state["model"], "2", nn.Identity()),
    "model/0.bias/mask has changed, and is not saved": lambda state: setattr(
        state["model"][0].bias, "mask", torch.ones(4)
    ),
    "model/teacher has changed, and is not saved": lambda state: setattr(state["model"], "teacher", Statistics()),
    "model/shape has changed, and is not saved": lambda state: setattr(state["model"], "shape", lambda epoch: 1),
    "optimizer has gained a parameter group": lambda state: state["optimizer"].add_param_group(
        {"params": [torch.ones(1, requires_grad=True)]}
    ),
    "model/lock has changed, and is not saved": lambda state: setattr(state["model"], "lock", threading.Lock()),
    "model/teachers/0 is a module that changes": lambda state: state["model"].teachers[0].bias.data.add_(1),
}


@pytest.mark.parametrize("warning", CHANGES)
def test_what_is_not_restored_is_named_once(tmp_path, caplog, warning):
    class Model(nn.Sequential):
        pass

    state = plain(Model(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    vars(state["model"]).update(teachers=[nn.Linear(1, 1)], teacher=None, shape=ramp)
    with Checkpointer(tmp_path, "run", state=state) as ckpt:
        ckpt.save(1)
        assert not caplog.text
        CHANGES[warning](state)
        ckpt.save(2)
        ckpt.save(3)
    assert len(caplog.records) == 1 and warning in caplog.text


def test_an_iterator_is_named(tmp_path, caplog):
    model = Recurrent()
    model.counter = itertools.count()
    Checkpointer(tmp_path, "run", state={"model": model}).save(1).result()
    assert "model/counter is an iterator, whose position is not saved" in caplog.text


def test_requires_grad_is_the_scripts_to_choose(tmp_path, caplog):
    Checkpointer(tmp_path, "run", state=plain()).save(1).result()
    state = plain()
    state["model"][0].requires_grad_(False)
    Checkpointer(tmp_path, "run", state=state).restore()
    assert "model/0.weight had requires_grad=True, but this script's False is used" in caplog.text
    assert not state["model"][0].weight.requires_grad


def test_a_missing_group_is_not_offered_strict_false(tmp_path):
    state = plain()
    state["optimizer"].add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    Checkpointer(tmp_path, "run", state=state).save(1).result()
    with pytest.raises(Mismatch, match=r"2 groups, here 1\nhint: .*add_param_group"):
        Checkpointer(tmp_path, "run", state=plain()).restore()


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_new_learning_rate_is_said_not_to_be_in_force(tmp_path, caplog, is_scheduled):
    def start(rate, sets_it=False):
        caplog.clear()
        state = plain(lr=rate)
        group = lambda: state["optimizer"].param_groups[0]  # noqa: E731
        state |= {"scheduler": lr_scheduler.LinearLR(state["optimizer"])} if is_scheduled else {}
        with Checkpointer(tmp_path, "run", state=state) as ckpt:
            ckpt.restore()
            if sets_it:
                group().update({"lr": rate, "initial_lr": rate} if is_scheduled else {"lr": rate})
            step_once(state)
            ckpt.tick(ckpt.step + 1)
        return caplog.text

    assert not start(0.1) and not start(0.1)
    for sets_it in (False, False, True):
        assert "lr: the saved 0.1 is used, not this script's 0.001\nhint: " in start(0.001, sets_it)
    assert not start(0.001)


def test_new_milestones_are_said_not_to_be_in_force(tmp_path, caplog):
    for milestones in ([3, 5], [3, 9]):
        state = plain()
        state["scheduler"] = lr_scheduler.MultiStepLR(state["optimizer"], milestones)
        with Checkpointer(tmp_path, "run", state=state) as ckpt:
            ckpt.restore()
            ckpt.tick(ckpt.step + 1)
    assert "milestones: the saved [3, 5] is used, not this script's [3, 9]" in caplog.text


def test_a_rate_that_the_loop_sets_gives_no_warning(tmp_path, caplog):
    def step(state):
        state["optimizer"].param_groups[0]["lr"] *= 0.9
        step_once(state)

    assert_resumes(tmp_path, plain, step)
    assert not caplog.text


@pytest.mark.ecosystem
def test_a_keras_model_takes_its_optimizer_along(python):
    python(
        """
        import keras, numpy as np, pytest, tensorkeep

        def train(run, until, seed):
            keras.backend.clear_session()
            keras.utils.set_random_seed(seed)
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(2)])
            model.compile(keras.optimizers.Adam(0.05), "mse")
            with tensorkeep.Checkpointer("store", run, state={"model": model}) as ckpt:
                ckpt.restore()
                for step in range(ckpt.step + 1, until + 1):
                    x = np.random.rand(6, 4).astype("f4")
                    model.train_on_batch(x, x[:, :2])
                    ckpt.tick(step)
            return [one.tolist() for one in model.get_weights()]

        train("broken", 3, 0)
        assert train("broken", 6, 1) == train("whole", 6, 0)
        keras.backend.clear_session()
        wider = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(3)])
        with pytest.raises(tensorkeep.Mismatch, match=r"saved .4, 2., here .4, 3."):
            tensorkeep.Checkpointer("store", "whole", state={"model": wider}).restore()
        """,
        env=os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": "."},
    )

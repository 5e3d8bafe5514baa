import pytest
import torch
from stepping import assert_resumes, step_once
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from tensorkeep import Checkpointer, Mismatch, Store


def trainable(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DataParallel": nn.DataParallel,
    "compile": compiled,
    "compile of DDP": lambda model: compiled(DistributedDataParallel(model)),
    "DDP of compile": lambda model: DistributedDataParallel(compiled(model)),
    "inside": lambda model: nn.Sequential(compiled(model[0]), nn.DataParallel(compiled(model[1]))),
}


@pytest.fixture
def process_group(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = distributed.FileStore(str(tmp_path_factory.mktemp("group") / "meeting"), 1)
    distributed.init_process_group("gloo", store=meeting, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_at_any_depth_leave_no_trace(tmp_path, wrap):
    def make(wrap=lambda model: model):
        return trainable(wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cpu()))

    def values(state):
        moments = state["optimizer"].state_dict()["state"]
        return [*state["model"].state_dict().values(), moments]

    first = make()
    step_once(first)
    with Checkpointer(tmp_path, "run", state=first) as ckpt:
        ckpt.save(1)
    for state in (make(wrap), make()):
        with Checkpointer(tmp_path, "run", state=state) as ckpt:
            ckpt.restore()
            ckpt.save()
        assert list(ckpt.store.load("run")["model"]) == list(first["model"].state_dict())
        torch.testing.assert_close(values(state), values(first), rtol=0, atol=0, check_device=False)


def test_a_layer_called_module_is_not_unwrapped(tmp_path):
    with Checkpointer(tmp_path, "run", state={"model": nn.ModuleDict({"module": nn.Linear(1, 1)})}) as ckpt:
        ckpt.save(1)
    assert list(ckpt.store.load("run")["model"]) == ["module.weight", "module.bias"]
    with pytest.raises(Mismatch, match=r"module\.weight"):
        Checkpointer(tmp_path, "run", state={"model": nn.Linear(1, 1)}).restore()


def test_wrappers_in_a_state_dict_that_others_saved_are_seen_through(tmp_path):
    theirs, ours = nn.Linear(2, 2), nn.Linear(2, 2)
    Store(tmp_path).save(compiled(nn.DataParallel(theirs)).state_dict(), "theirs")
    Checkpointer(tmp_path, "run", state={"model": ours}).restore(start_from="theirs")
    assert ours.weight.tolist() == theirs.weight.tolist()


def test_tied_weights(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
        model[2].weight = model[0].weight
        return trainable(model)

    resumed, _ = assert_resumes(tmp_path, make)
    assert resumed["model"][2].weight is resumed["model"][0].weight
    with Checkpointer(tmp_path, "alone", state={"model": resumed["model"]}) as ckpt:
        assert ckpt.save().result().size == 4 * 4 * 4


def test_lazy_modules_take_their_shapes_from_the_checkpoint(tmp_path):
    assert_resumes(tmp_path, lambda: trainable(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())))


def test_a_lazy_module_can_be_saved_before_its_first_input(tmp_path):
    state = trainable(nn.Linear(4, 3))
    with Checkpointer(tmp_path, "run", state=trainable(nn.LazyLinear(3))) as ckpt:
        ckpt.save(0)
    with pytest.raises(Mismatch, match="weight: saved before it had a value"):
        Checkpointer(tmp_path, "run", state=state).restore()
    lazy = trainable(nn.LazyLinear(3))
    Checkpointer(tmp_path, "run", state=lazy).restore()
    step_once(lazy)
    assert lazy["model"].weight.shape == (3, 4)


def test_a_parametrized_channels_last_module(tmp_path):
    def make():
        convolution = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
        head = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))
        return trainable(nn.Sequential(nn.Unflatten(1, (2, 2, 1)), convolution, nn.Flatten(), head))

    assert_resumes(tmp_path, make)


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_modules_extra_state(tmp_path):
    resumed, _ = assert_resumes(tmp_path, lambda: trainable(Counting(4, 2)))
    assert resumed["model"].calls == 8


def test_a_module_on_the_meta_device_is_refused(tmp_path):
    with Checkpointer(tmp_path, "run", state={"model": nn.Linear(1, 1)}) as ckpt:
        ckpt.save(1)
    with pytest.raises(Mismatch, match="meta device"):
        Checkpointer(tmp_path, "run", state={"model": nn.Linear(1, 1, device="meta")}).restore()

"""Training on a GPU ends with the same bits, stopped or not."""

import copy
import os

import pytest
import torch
from torch import nn

from tensorkeep import Batches, Checkpointer, Store

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_gpu_path")]


class Training:
    def __init__(self, seed, workers=0, **adam):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 16)).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **adam)
        self.scaler = torch.amp.GradScaler(growth_interval=2)
        self.generator = torch.Generator("cuda").manual_seed(seed)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        samples = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
        self.batches = Batches(torch.utils.data.DataLoader(samples, 8, True, num_workers=workers, pin_memory=True))

    def step(self):
        batch = next(self.batches).cuda(non_blocking=True)
        with torch.autocast("cuda", torch.float16):
            loss = (self.model(batch + torch.rand(16, device="cuda", generator=self.generator)) - batch).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average.update_parameters(self.model)

    def run(self, store, run, until, **options):
        with Checkpointer(store, run, state=vars(self), every=2, **options) as ckpt:
            ckpt.restore()
            for step in range(ckpt.step + 1, until + 1):
                self.step()
                ckpt.tick(step)
        return self

    def outcome(self):
        parts = [self.model.state_dict(), self.average.state_dict(), self.optimizer.state_dict()["state"]]
        return [*parts, self.scaler.get_scale()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}, {"workers": 2}], ids=str)
def test_mixed_precision_resumes_exactly(store, background, options):
    unbroken = Training(0, **options).run(store, "unbroken", 12, enabled=False)
    for seed, until in enumerate((3, 7, 12)):
        resumed = Training(seed, **options).run(store, "run", until, background=background)
    assert_same(resumed.outcome(), unbroken.outcome())


def test_a_captured_graph_goes_on_after_a_restore(store):
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), torch.ones(4, 8, device="cuda")
    optimizer, graph = torch.optim.Adam(model.parameters(), capturable=True), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def after_three_replays():
        for _ in range(3):
            graph.replay()
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph):
        step()
    with Checkpointer(store, "run", state={"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
        expected = after_three_replays()
        ckpt.restore()
    assert_same(after_three_replays(), expected)


def test_a_host_without_a_gpu_restores(python, tmp_path):
    trained = Training(0).run(Store(tmp_path / "store"), "run", 2)
    code = """
        import torch, tensorkeep
        from torch import nn
        model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 16))
        optimizer = torch.optim.AdamW(model.parameters())
        with tensorkeep.Checkpointer("store", "run", state={"model": model, "optimizer": optimizer}) as ckpt:
            ckpt.restore()
        torch.save([model.state_dict(), optimizer.state_dict()["state"]], "found.pt")
    """
    python(code, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    expected = [trained.model.state_dict(), trained.optimizer.state_dict()["state"]]
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), expected, rtol=0, atol=0, check_device=False)


def test_the_random_stream_is_restored_before_cuda_is_first_used(python, tmp_path):
    torch.rand(5, device="cuda")
    with Checkpointer(tmp_path / "store", "run", state={"x": torch.ones(1)}) as ckpt:
        ckpt.save(1)
    code = """
        import torch, tensorkeep
        torch.manual_seed(123)
        with tensorkeep.Checkpointer("store", "run", state={"x": torch.ones(1)}) as ckpt:
            ckpt.restore()
        print(torch.rand(5, device="cuda").tolist())
    """
    assert python(code).stdout.strip() == str(torch.rand(5, device="cuda").tolist())

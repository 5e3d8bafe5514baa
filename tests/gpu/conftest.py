"""Each test that takes `gpu` runs on the simulated device, and, marked `cuda`, on a real one."""

import pytest
import torch
from gpu_support import RealDevice, Watched
from simulated_gpu import SimulatedDevice

import tensorkeep.gpu


@pytest.fixture(autouse=True)
def as_default(monkeypatch):
    monkeypatch.setattr(tensorkeep.gpu, "IS_DEFAULT", True)


@pytest.fixture
def simulated(monkeypatch):
    device = SimulatedDevice()
    device.install(monkeypatch)
    yield Watched(device, monkeypatch)
    device.close()


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    if request.param == "simulated":
        yield request.getfixturevalue("simulated")
        return
    yield Watched(RealDevice(), monkeypatch)
    torch.cuda.synchronize()

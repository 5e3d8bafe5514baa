import gpu_support
import pytest

import tensorkeep.gpu


@pytest.fixture(autouse=True)
def as_default(monkeypatch):
    monkeypatch.setattr(tensorkeep.gpu, "IS_DEFAULT", True)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """The test runs on the simulated device, and, marked `cuda`, on a real one."""
    with gpu_support.watched(request.param == "cuda") as device:
        yield device


@pytest.fixture
def simulated():
    with gpu_support.watched(is_real=False) as device:
        yield device

"""Follows the four guides to training as a reader would, in an empty directory, and checks what comes of it."""

import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from following_guides import GUIDES, follow, outputs

from tensorkeep import Store

# Each guide starts torch many times.
pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def assert_same(found, expected):
    assert expected
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_killed_loop_ends_like_an_unbroken_one():
    done = follow("own-loop.md", {"--kill-at": 137})
    assert [output.split()[0] for output in outputs(done, "train.py")[:3]] == ["0", "400", "0"]
    store = Store("checkpoints")
    assert_same(store.load("demo@1000")["model"], store.load("unbroken@1000")["model"])
    assert store.get("demo@best").metrics["val_loss"] == min(store.history("unbroken", "val_loss")["value"])
    assert_same(safetensors.torch.load_file("best.safetensors"), store.load("demo@best")["model"])
    assert float(outputs(done, "predict.py")[0].split()[-1]) == pytest.approx(3, abs=0.3)


def test_a_killed_trainer_is_served_from_another_store(python):
    done = follow("hugging-face.md", {"--kill-at": 137})
    killed, resumed = outputs(done, "--name sft")
    assert "failed, and its latest checkpoint is sft@50" in killed and "loaded  sft@50" in resumed
    store = Store("checkpoints")
    assert Store("team-store").get("alphabet:prod").id == store.get("sft@best").id

    def weights(folder):
        return safetensors.torch.load_file(Path(folder, "model.safetensors"))

    assert_same(weights(store.path("sft@100")), weights(store.path("unbroken@100")))
    for folder in ("alphabet-model", outputs(done, " path ")[0].strip()):
        assert_same(weights(folder), weights(store.path("unbroken@best")))
        assert not Path(folder, "optimizer.pt").exists()

    [attaching] = re.findall(r"^```py\n(.*?)^```", (GUIDES / "hugging-face.md").read_text(), re.MULTILINE | re.DOTALL)
    python(Path("train.py").read_text().replace("trainer.train()\n", attaching))
    assert_same(weights(store.path("attached@100")), weights(store.path("unbroken@100")))


def test_lightning_resumes_within_an_epoch():
    done = follow("lightning.md", {"--preempt-at": 143})
    stopped, resumed, *_ = outputs(done, "python train.py")
    assert "stops at step 130" in stopped and "Restored all states" in resumed
    store = Store("checkpoints")
    assert store.get("demo").step == 400
    assert_same(safetensors.torch.load_file("resumed.safetensors"), store.load("unbroken@400")["state_dict"])
    assert store.get("demo@best").metrics["val_loss"] == min(store.history("unbroken", "val_loss")["value"])
    assert_same(torch.load("best.ckpt")["state_dict"], store.load("unbroken@best")["state_dict"])
    assert float(outputs(done, "predict.py")[0].split()[-1]) == pytest.approx(3, abs=0.5)


def test_two_ranks_resume_and_one_goes_on(monkeypatch):
    # By default torchrun would listen on every interface, at a fixed port.
    monkeypatch.setenv("PET_RDZV_BACKEND", "c10d")
    monkeypatch.setenv("PET_RDZV_CONF", "store_type=file")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = follow("many-gpus.md", {"--kill-at": 1})
    starts = [re.findall(r"(\d+) steps are done", output) for output in outputs(done, "torchrun")]
    assert starts == [["0"], ["50"], ["0"], ["100"]]
    assert outputs(done, "diff") == ["Tensors: 16 identical. Other values that differ: 0.\n"]
    weights = safetensors.torch.load_file("model.safetensors")
    assert weights["0.weight"].shape == (32, 2)
    assert_same(weights, Store("checkpoints").load("demo@150")["model"])

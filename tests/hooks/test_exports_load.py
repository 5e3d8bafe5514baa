"""What the store gives back must load with the stock library, and compute what the saved model did.

The libraries of the `ecosystem` group have such tests in `tests/ecosystem/test_hooks.py`.
"""

import importlib
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
Y = X @ np.array([1, -2], "float32")
TOKENS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def export(run, exported):
    """Ends tracking, so that only the stock library reads the export."""

    def export(framework):
        run.close()
        assert run.outputs[-1].framework == framework
        return exported(run)

    return export


def net():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def assert_same(one, other):
    assert torch.equal(one(torch.from_numpy(X)), other(torch.from_numpy(X)))


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def assert_same_logits(one, other):
    assert torch.equal(one.eval()(input_ids=TOKENS).logits, other.eval()(input_ids=TOKENS).logits)


def test_torch(export):
    model, again = net(), net()
    torch.save(model.state_dict(), "net.pt")
    again.load_state_dict(torch.load(export("torch")))
    assert_same(model, again)


def test_torch_export(export):
    model = net()
    torch.export.save(torch.export.export(model, (torch.from_numpy(X),)), "net.pt2")
    assert_same(model, torch.export.load(export("torch")).module())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(export):
    model = net()
    torch.jit.script(model).save("net.pt")
    assert_same(model, torch.jit.load(export("torch")))


def test_dcp(export):
    import torch.distributed.checkpoint as dcp

    model, again = net(), net()
    dcp.save(model.state_dict(), checkpoint_id="net")
    dcp.load(again.state_dict(), checkpoint_id=export("torch"))
    assert_same(model, again)


def test_safetensors(export):
    model, again = net(), net()
    safetensors.torch.save_model(model, "net.safetensors")
    safetensors.torch.load_model(again, export("safetensors"))
    assert_same(model, again)


def test_numpy(track, exported):
    weights = np.linalg.lstsq(X, Y)[0]
    with track(frameworks=["numpy"]) as run:
        np.savez("fit", weights=weights)
    with np.load(exported(run)) as again:
        assert np.array_equal(X @ again["weights"], X @ weights)


@pytest.mark.parametrize("library", [joblib, pickle])
def test_sklearn(export, library):
    from sklearn.linear_model import Ridge

    model = Ridge().fit(X, Y)
    with open("ridge.pkl", "wb") as file:
        library.dump(model, file)
    with open(export("sklearn"), "rb") as file:
        assert np.array_equal(library.load(file).predict(X), model.predict(X))


@pytest.mark.parametrize("path", ["trees.json", "trees.ubj"])
def test_xgboost(export, path):
    from xgboost import XGBRegressor

    model, again = XGBRegressor(n_estimators=2, n_jobs=1).fit(X, Y), XGBRegressor(n_jobs=1)
    model.save_model(path)
    again.load_model(export("xgboost"))
    assert np.array_equal(again.predict(X), model.predict(X))


def test_lightgbm(export):
    import lightgbm

    model = lightgbm.LGBMRegressor(n_estimators=2, min_child_samples=2, n_jobs=1, verbose=-1).fit(X, Y).booster_
    model.save_model("trees.txt")
    assert np.array_equal(lightgbm.Booster(model_file=export("lightgbm")).predict(X), model.predict(X))


def keras_net():
    import keras

    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(16), keras.layers.Dense(16)])


@pytest.mark.parametrize(("path", "options"), [("net.keras", {}), ("net.h5", {}), ("net", {"zipped": False})])
@pytest.mark.ecosystem
def test_keras(export, path, options):
    import keras

    (model := keras_net()).save(path, **options)
    assert_same(model, keras.models.load_model(export("keras")))


def test_keras_sharded_weights(export):
    model, again = keras_net(), keras_net()
    model.save_weights("net.weights.json", max_shard_size=1100 / 2**30)
    again.load_weights(Path(export("keras"), "net.weights.json"))
    assert_same(model, again)


def test_keras_export(export):
    import keras

    (model := keras_net()).export("net.pt2", format="torch", input_signature=[keras.InputSpec("float32", X.shape)])
    assert_same(model, torch.export.load(export("keras")).module())


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 500}])
def test_transformers(export, options):
    from transformers import AutoModelForCausalLM

    (model := gpt()).save_pretrained("net", **options)
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(export("transformers")))


def test_transformers_trainer(export):
    import transformers

    settings = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    transformers.Trainer(model := gpt(), settings, train_dataset=data).train()
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(export("transformers")))


@pytest.mark.parametrize("adapter", ["default", "other"])
def test_peft(export, adapter):
    import peft
    from transformers import AutoModelForCausalLM

    def lora():
        return peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)

    gpt().save_pretrained("base")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora())
    model.add_adapter("other", lora())
    model.set_adapter(adapter)
    model.save_pretrained("adapters")
    folder = Path(export("peft"), "" if adapter == "default" else adapter)
    assert_same_logits(model, peft.AutoPeftModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning(export, package):
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
        model := Model(), torch.utils.data.DataLoader(X, 20)
    )
    assert_same(model.net, Model.load_from_checkpoint(export("lightning")).net)


@pytest.mark.parametrize("whole_state", [True, False])
def test_accelerate(export, whole_state):
    import accelerate

    first, second = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    model, again = first.prepare(net()), second.prepare(net())
    if whole_state:
        first.save_state("state")
        second.load_state(export("accelerate"))
    else:
        first.save_model(model, "net")
        accelerate.load_checkpoint_in_model(again, export("accelerate"))
    assert_same(model, again)

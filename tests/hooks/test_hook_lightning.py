import importlib
import shutil

import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = [2.0, 1.0, 3.0, 4.0]


@pytest.fixture(scope="module", params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture
def net(pl):
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            self.log("score", SCORES[self.current_epoch])
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Net()


@pytest.fixture
def fit(pl, net):
    def fit(epochs, ckpt_path=None, plugins=None, **options):
        callback = pl.callbacks.ModelCheckpoint("out", "{epoch}", monitor="score", **options)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[callback], plugins=plugins, **quiet)
        trainer.fit(net, torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=ckpt_path)
        return trainer

    return fit


@pytest.mark.parametrize("way", ["whole", "weights only", "in a thread"])
def test_checkpoints_have_step_and_metric(pl, fit, run, files_of, way):
    plugins = [pl.plugins.AsyncCheckpointIO()] if way == "in a thread" else None
    fit(2, plugins=plugins, save_top_k=-1, save_weights_only=way == "weights only")
    assert [(one.name, one.framework, one.step, one.metrics) for one in run.outputs] == [
        ("epoch=0.ckpt", "lightning", 2, {"score": 2.0}),
        ("epoch=1.ckpt", "lightning", 4, {"score": 1.0}),
    ]
    assert files_of(run.outputs[1]) == files_of("out/epoch=1.ckpt")


def test_metric_is_the_current_one_and_not_the_best(fit, run):
    fit(3).save_checkpoint("final.ckpt")
    assert [(one.step, one.metrics["score"], one.held) for one in run.outputs] == [
        (2, 2, False),
        (4, 1, True),
        (6, 3, True),
    ]


def test_loads_are_inputs(net, fit, track):
    first = track("first")
    fit(1)
    second = track("second")
    assert [tensorkeep.origin(type(net).load_from_checkpoint("out/epoch=0.ckpt"))] == second.inputs == first.outputs
    third = track("third")
    fit(2, ckpt_path="out/epoch=0.ckpt")
    assert third.inputs == first.outputs
    assert third.outputs[0].parents == [first.outputs[0].id]


def test_load_from_a_url(net, fit, run, served):
    fit(1)
    shutil.copy("out/epoch=0.ckpt", served[0] / "net.ckpt")
    assert [tensorkeep.origin(type(net).load_from_checkpoint(f"{served[1]}/net.ckpt"))] == run.outputs[:1]


def test_remote_file_system_is_reported_once(fit, track, caplog):
    trainer, run = fit(1), track()
    trainer.save_checkpoint("memory://folder/a.ckpt")
    trainer.save_checkpoint("memory://folder/b.ckpt")
    assert run.outputs == []
    assert caplog.text.count("memory:// are not recorded") == 1

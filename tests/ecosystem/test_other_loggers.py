"""Under tracking, what a script gives to TensorBoard or wandb is recorded too, and still reaches them."""

import os

import pytest

import tensorkeep

pytestmark = pytest.mark.ecosystem


def rows(store, run="run"):
    found = store.history(run)
    return list(zip(found["name"], found["step"], found["value"], strict=True))


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_scalars_of_a_summary_writer(python, store, module):
    done = python(f"""
        import sys, tensorkeep, torch

        sys.modules["tensorflow"] = None
        tensorkeep.track("run", store="store")
        from {module} import SummaryWriter

        with SummaryWriter("logs/train") as train, SummaryWriter("logs/val") as val:
            for step in (1, 2):
                train.add_scalar("loss", torch.tensor(step / 2), step)
                val.add_scalar(tag="loss", scalar_value=step, global_step=torch.tensor(step).item())
            train.add_scalars("lr", {{"head": 0.5}}, 2)
            train.add_histogram("weights", torch.arange(3.0), 2)
    """)
    assert "tracking failed" not in done.stderr
    assert rows(store) == [
        ("loss", 1, 0.5),
        ("loss", 2, 1),
        ("lr/head", 2, 0.5),
        ("val/loss", 1, 1),
        ("val/loss", 2, 2),
    ]
    store.import_path(os.path.join(store.location, "../logs"), "written")
    assert sorted(value for *_, value in rows(store, "written")) == [0.5, 0.5, 1, 1, 2]


def test_numbers_given_to_wandb(python, store, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    offline |= {f"WANDB_{place}DIR": str(tmp_path) for place in ("", "CACHE_", "CONFIG_", "DATA_")}
    script = """
        import tensorkeep, torch, wandb

        tensorkeep.track("run", store="store")
        quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        run = wandb.init(settings=quiet)
        wandb.log({"loss": 1, "note": "text", "weights": wandb.Histogram([1, 2])})
        wandb.log({"val": {"loss": torch.tensor(2.0)}}, commit=False)
        run.log({"loss": 3})
        wandb.log({"loss": 4}, step=10)
        wandb.log({"lr": 5})
        wandb.log({"loss": 6})
        assert run.step == 12 and run.summary["loss"] == 6
        run.finish()
    """
    assert "tracking failed" not in python(script, env=os.environ | offline).stderr
    assert rows(store) == [
        ("loss", 0, 1),
        ("loss", 1, 3),
        ("loss", 10, 4),
        ("loss", 11, 6),
        ("lr", 10, 5),
        ("val.loss", 1, 2),
    ]


def test_a_trainer_that_reports_to_tensorboard_is_recorded_once(python, store):
    python("""
        import sys, tensorkeep, torch

        sys.modules["tensorflow"] = None
        import lightning, transformers

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))
                self.save_hyperparameters({"rate": 0.5})

            def forward(self, x):
                return {"loss": (self.weight * x).sum()}

            def training_step(self, batch):
                self.log("loss", loss := self(batch)["loss"])
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.5)

        with tensorkeep.track("run", store="store"):
            logger = lightning.pytorch.loggers.TensorBoardLogger("logs")
            trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=1, accelerator="cpu")
            trainer.fit(Net(), torch.ones(2, 1))
        with tensorkeep.track("hf", store="store"):
            options = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
            arguments = transformers.TrainingArguments("out", report_to="tensorboard", **options)
            transformers.Trainer(Net(), arguments, train_dataset=[{"x": 1.0}] * 16).train()
    """)
    assert [row for row in rows(store) if row[0] == "loss"] == [("loss", 1, 1), ("loss", 2, 0.5)]
    assert {row[0] for row in rows(store)} == {"epoch", "loss"}
    names = set(tensorkeep.Store(store.location).history("hf")["name"])
    assert "loss" in names and not [name for name in names if name.startswith("train/")]

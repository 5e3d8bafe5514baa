"""Each trainer on a GPU, in mixed precision. CUDA does not survive a fork, so each has a new process."""

import pytest

pytestmark = pytest.mark.cuda

COMMON = """
    import torch, tensorkeep

    def assert_same(found, expected):
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)

    def layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))

    def data():
        return torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4) / 32, batch_size=4, shuffle=True)
"""


both_ways = pytest.mark.parametrize("snapshot", ["host", "overlap"])


def with_snapshot(snapshot):
    """With no memory to spare, so that the copy does overlap."""
    return f"""
        import tensorkeep.gpu.snapshot
        snapshot, tensorkeep.gpu.IS_DEFAULT, tensorkeep.gpu.snapshot.MARGIN = {snapshot!r}, {snapshot != "host"}, 1
    """


@both_ways
def test_lightning(python, snapshot):
    code = """
        import lightning.pytorch as pl
        from tensorkeep.integrations.lightning import CheckpointIO

        class Net(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = layers()

            def training_step(self, batch):
                return (self.layers(batch) - batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=0.1)

        def fit(run, epochs, resume=None):
            trainer = pl.Trainer(
                accelerator="cuda", devices=1, precision="16-mixed", max_epochs=epochs, logger=False,
                plugins=[CheckpointIO("store", run, snapshot=snapshot)],
                callbacks=[pl.callbacks.ModelCheckpoint(run, save_last=True)],
            )
            trainer.fit(Net(), data(), ckpt_path=resume)
            return trainer.lightning_module

        fit("broken", 2)
        unbroken = fit("unbroken", 5)
        assert_same(fit("broken", 5, "last"), unbroken)
        loaded = Net.load_from_checkpoint("broken/last.ckpt")
        assert_same(loaded, unbroken)
        assert loaded.device.type == "cuda"
    """
    python(COMMON, with_snapshot(snapshot), code)


@both_ways
def test_transformers(python, snapshot):
    code = """
        import transformers as hf
        from tensorkeep.integrations.transformers import attach

        def train(run, until, resume=None):
            class Stop(hf.TrainerCallback):
                def on_step_end(self, args, state, control, **_):
                    control.should_training_stop |= state.global_step == until

            torch.manual_seed(0)
            sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
            model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
            options = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
            arguments = hf.TrainingArguments(run, fp16=True, report_to="none", **options)
            samples = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(10)]
            trainer = hf.Trainer(model, arguments, train_dataset=samples, callbacks=[Stop()])
            attach(trainer, "store", run, snapshot=snapshot)
            trainer.train(resume_from_checkpoint=resume)
            assert model.device.type == "cuda"
            return model

        train("broken", 4)
        unbroken = train("unbroken", 8)
        assert_same(train("broken", 8, True), unbroken)
        exported = tensorkeep.Store("store").export("broken@latest", "exported")
        assert_same(hf.GPT2LMHeadModel.from_pretrained(exported), unbroken)
    """
    python(COMMON, with_snapshot(snapshot), code)


def test_accelerate(python):
    code = """
        import accelerate
        from tensorkeep.integrations.accelerate import checkpointer

        def train(run, epochs):
            accelerator, model = accelerate.Accelerator(mixed_precision="fp16"), layers()
            model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), data())
            with checkpointer(accelerator, "store", run, every=1) as ckpt:
                ckpt.restore()
                for epoch in range(ckpt.step + 1, epochs + 1):
                    for batch in loader:
                        assert batch.is_cuda
                        accelerator.backward((model(batch) - batch).square().mean())
                        optimizer.step()
                        optimizer.zero_grad()
                    ckpt.tick(epoch)
            return model

        train("broken", 2)
        unbroken = train("unbroken", 5)
        assert_same(train("broken", 5), unbroken)
    """
    python(COMMON, code)

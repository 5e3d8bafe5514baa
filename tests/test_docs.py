"""Runs the code in the manual, and follows its links."""

import datetime
import functools
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tensorkeep

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = {"README.md": ROOT / "README.md"} | {str(page.relative_to(DOCS)): page for page in sorted(DOCS.rglob("*.md"))}

# These set up, test or serve, and other tests do that.
NOT_RUN = re.compile(r"^(make |pip |cargo |tensorkeep .*\bui\b).*", re.MULTILINE)


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


class Scene:
    """What the pages take for granted. `changes` make their code short and local."""

    def __init__(self):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        store, state = tensorkeep.Store("checkpoints"), {"model": model, "optimizer": optimizer}
        loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)

        def train_on(batch):
            model(batch).square().mean().backward()
            optimizer.step()

        self.names = {"tensorkeep": tensorkeep, "torch": torch, "datetime": datetime.datetime, "store": store}
        self.names |= state | {"state": state, "loader": loader, "weights": model[0].weight, "args": {"lr": 0.1}}
        self.names |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 10), "validate": lambda: 0.5}
        self.names |= {"train_on": train_on, "train": lambda: train_on(torch.ones(4)), "step": 100}
        self.changes = {"10_001": "501", '"cuda"': '"cpu"', "encoder.": "0.", '"/s': '"s'}

    def trained(self):
        keep = tensorkeep.Keep(last=9, best=1, by="loss", mode="min")
        with tensorkeep.Checkpointer("checkpoints", "gpt2", state=self.names["state"], keep=keep) as ckpt:
            ckpt.save(100, metrics={"loss": 1})

    def with_old_files(self):
        Path("old/checkpoints").mkdir(parents=True)
        for name in ("last.pt", "model-500.pth", "old/checkpoints/model-500.pth"):
            torch.save({name: one.state_dict() for name, one in self.names["state"].items()} | {"epoch": 3}, name)
        Path("train.py").write_text("import joblib\njoblib.dump([1], 'model.pt')\n")

    def run(self, language, code):
        code = functools.reduce(lambda code, change: code.replace(*change), self.changes.items(), code)
        if language == "python":
            exec(code, self.names)
            return
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", NOT_RUN.sub("", code)], env=os.environ | {"PATH": path}, check=True
        )


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKEEP_STORE", str(tmp_path / "checkpoints"))
    yield Scene()
    tensorkeep.track("closes the one before").close()


def with_files(scene, request):
    scene.trained()
    scene.with_old_files()
    safetensors.torch.save_file(network().state_dict(), "base.safetensors")
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    scene.changes["https://example.org"] = f"http://127.0.0.1:{server.server_port}"
    scene.names["ckpt"] = tensorkeep.Checkpointer("checkpoints", "tuned", state=scene.names["state"])


def with_s3(scene, request):
    url = request.getfixturevalue("s3_url")
    scene.changes |= {f"s3://{bucket}": f"{url}/{bucket}" for bucket in ("my-bucket", "models", "runs")}
    scene.trained()
    scene.with_old_files()
    models = tensorkeep.Store(f"{url}/models/store")
    models.alias(models.register(models.save(1, "base"), "chat"), "prod")


def with_one_rank(scene, request):
    request.getfixturevalue("monkeypatch").setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)


def with_trainers(scene, request):
    import accelerate
    import lightning.pytorch as pl
    import transformers

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).square().mean()

        def train_dataloader(self):
            return scene.names["loader"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "use_cpu": True}
    settings = transformers.TrainingArguments("out", report_to="none", metric_for_best_model="loss", **settings)
    data = [{"input_ids": [1, 2], "labels": [1, 2]}]
    stock = transformers.Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=data, eval_dataset=data)
    scene.names |= {"Trainer": functools.partial(pl.Trainer, max_epochs=1, logger=False), "module": Module()}
    scene.names |= {"ModelCheckpoint": pl.callbacks.ModelCheckpoint, "stock": stock}
    scene.names["accelerator"] = accelerate.Accelerator(cpu=True)
    scene.changes["transformers.attach(trainer"] = "transformers.attach(trainer := stock"
    scene.changes |= {'IO("checkpoints", "gpt2"': 'IO("checkpoints", "one"', '"gpt2", every': '"other", every'}
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True))


def with_a_served_model(scene, request):
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    with tensorkeep.Checkpointer("checkpoints", "gpt2", state={"model": transformers.GPT2LMHeadModel(config)}) as ckpt:
        ckpt.store.alias(ckpt.store.register(ckpt.save(1).result(), "chat"), "prod")


def with_a_script(scene, request):
    scene.with_old_files()


def with_a_run(scene, request):
    scene.trained()
    scene.with_old_files()
    if not shutil.which("jq"):
        scene.changes["| jq"] = "# jq"


def with_own_library(scene, request):
    """A hook cannot be taken back, so this one is added in a process of its own."""
    python = request.getfixturevalue("python")
    Path("mylib").mkdir()
    Path("mylib/io.py").write_text(
        "class Model:\n def save(self, path): print(1, file=open(path, 'x'), flush=True)\ndef load(source): ..."
    )
    use = "import mylib.io\nrun = tensorkeep.track()\nmylib.io.Model().save('a')\nassert run.outputs"
    scene.run = lambda _, code: python("import tensorkeep", code, use)


SETTINGS = {
    "README.md": with_a_script,
    "reference/files.md": with_files,
    "reference/hooks.md": with_own_library,
    "reference/launching.md": with_s3,
    "reference/lightning.md": with_trainers,
    "reference/mirrors.md": with_s3,
    "reference/models.md": with_a_run,
    "reference/output.md": with_a_run,
    "reference/ranks.md": with_one_rank,
    "reference/remote.md": with_s3,
    "reference/serving.md": with_a_served_model,
    "reference/tracking.md": with_a_run,
    "reference/trainers.md": with_trainers,
}
# The other guides are whole scripts, which the tests in docs/ run.
FRAGMENTS = [page for page in PAGES if page in SETTINGS or not page.startswith("guides/")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in FRAGMENTS if any(NOT_RUN.sub("", code).strip() for _, code in blocks(page))]
)
def test_the_code_runs(scene, request, page):
    if setting := SETTINGS.get(page):
        setting(scene, request)
    for language, code in blocks(page):
        scene.run(language, code)
    assert page == "reference/keeping.md" or any(
        one.runs() for one in map(tensorkeep.Store, ["checkpoints", "shared/store"])
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, _, section in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", PAGES[page].read_text())):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], section


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", PAGES["reference/api.md"].read_text()))
    for name in tensorkeep.__all__:
        value = getattr(tensorkeep, name)
        members = [*vars(value), *getattr(value, "__dataclass_fields__", ())] if isinstance(value, type) else []
        assert {one for one in [name, *members] if not one.startswith("_")} <= words or name == "Placeholder"

"""Writes a small store with every feature of the format: python write_store.py format-N.zip

A new format gets a new file, and so do new kinds within one, as format-1b.zip. None is ever written again.
"""

import dataclasses
import enum
import fractions
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import stored_values as values
import torch

import tensorkeep
from tensorkeep import Checkpointer, Keep, Store

# To be recorded in place of the real one, which has the paths of whoever runs this.
COMMAND = ["python", "train.py"]


class Phase(enum.Enum):
    WARM_UP = 1
    MAIN = 2


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM_UP
    report: object = print


def loop():
    model = torch.nn.Linear(3, 2)
    batches = tensorkeep.Batches(torch.utils.data.DataLoader(torch.arange(24.0).view(8, 3), 2, shuffle=True))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "data": batches, "progress": Progress()}


def train(store):
    state, keep = loop(), Keep(last=2, every="4h", every_steps=10, best=1, by="loss", mode="min")
    options = {"config": {"lr": 0.1}, "labels": {"cat": 0}, "tags": ["first"]}
    with Checkpointer(store, "loop", state=state, every=1, keep=keep, **options) as ckpt:
        for step in range(1, 6):
            state["model"](next(state["data"])).sum().backward()
            state["optimizer"].step()
            state["progress"].phase = Phase.MAIN
            ckpt.tick(step, {"loss": abs(step - 2)})
    return {
        "weight": state["model"].weight.tolist(),
        "batch": next(state["data"]).tolist(),
        "draw": torch.rand(1).item(),
    }


def save_from_rank(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"], sys.orig_argv = "lo", COMMAND
    torch.distributed.init_process_group("gloo", Path("meeting").absolute().as_uri(), rank=rank, world_size=2)
    sharded = distribute_tensor(
        torch.arange(15.0).view(3, 5), torch.distributed.init_device_mesh("cpu", (2,)), [Shard(1)]
    )
    with Checkpointer("store", "ranks", state={"w": sharded}, rng=False) as ckpt:
        ckpt.register("own", [rank], per_rank=True)
        ckpt.save(1)


def with_files(store):
    Path("model").mkdir()
    safetensors.torch.save_file({"w": torch.from_numpy(values.weights("base"))}, "model/model.safetensors")
    Path("model/run.sh").write_text("#!/bin/sh\n")
    Path("model/run.sh").chmod(0o755)
    store.import_path("model", "files")
    for copy in (True, False):
        with tensorkeep.track("tracked", store=store, copy=copy, include=["*.pt", "*.safetensors"]) as run:
            weights = safetensors.torch.load_file("model/model.safetensors")
            torch.save(weights | {"copy": copy}, "temporary.pt")
            run.wait()
            os.rename("temporary.pt", f"copy-{copy}.pt")


def with_copies(store):
    """Only a push of several packs delivers some ahead of its checkpoint."""
    other = Store("other")
    for restart in (False, True):
        with Checkpointer(other, "copied", state={"w": np.arange(3)}, restart=restart, rng=False) as ckpt:
            other.push(ckpt.save(1).result(), store)
    store.remove(other.push(other.save(os.urandom(70 << 20), "large"), store))


def with_run_edits(store):
    with Checkpointer(store, "scored", keep=Keep(best=1, by="loss", mode="min", unscored=2), rng=False) as ckpt:
        ckpt.save(1, metrics={"loss": 2})
        ckpt.save(2, metrics={"loss": 1})
        ckpt.save(3)
    store.prune("scored", Keep(last=1, best=1, by="loss", mode="min"))
    store.annotate_run("scored", tags=["kept"], note="a note")
    store.unarchive(store.archive(store.publish(store.register("scored@best", "again"))))
    store.export(store.save({"w": torch.ones(2)}, "removed"), "exported.safetensors")
    store.remove_run("removed")
    with tensorkeep.track("folder", store=store):
        Path("folder").mkdir()
        safetensors.torch.save_file({"a.weight": torch.ones(2)}, "folder/model.safetensors")
        Path("folder/config.json").write_text("{}")


def with_history(store):
    """Merged segments with coarse levels, a resume, a fork, a tracked run, an import, and the rest of a damaged one."""
    for run, fork_from, until in [("curves", None, 1500), ("curves", None, 1200), ("curves-fork", "curves@1000", 1003)]:
        with Checkpointer(store, run, every=1000, keep="all", rng=False) as ckpt:
            ckpt.restore(None if fork_from or until == 1500 else 1000, fork_from=fork_from)
            for step in range(ckpt.step + 1, until + 1):
                ckpt.log({"by tokens": until / step}, step << 30) if step % 250 == 0 else None
                ckpt.tick(step, {"loss": np.float32(until / step) if step % 700 else float("nan")})
    store.import_path(Path(__file__).parents[1] / "curves/events/resumed", "curves-imported")
    before = set(Path("store/history").glob("*/*"))
    with tensorkeep.track("curves-tracked", store=store) as tracked:
        tracked.log({"kept": 1, "lost": 2})
    [segment] = set(Path("store/history").glob("*/*")) - before
    segment.write_bytes(segment.read_bytes()[:-1])


def histories(store):
    runs = [run.name for run in store.runs() if run.name.startswith("curves")]
    return [repr(store.history(runs, abandoned=abandoned)) for abandoned in (False, True)]


def with_upkeep(store):
    for step in range(4):
        store.save(values.snapshot(step), "history", step=step, name=f"n{step}", parents=["values"])
    store.pin("history@0")
    store.annotate("history@1", tags=["t"], metrics={"nan": float("nan")}, note="a note")
    store.alias(store.publish(store.register("history@1", "model")), "prod")
    store.archive(store.register("history@2", "model"))
    store.compact()
    store.rewind("history@2")
    # Summaries of every kind, and then a lost entry for a repair to write off.
    filler = [store.save(np.array(number % 256), "filler").id for number in range(1000)]
    subprocess.check_output([sys.executable, "-m", "tensorkeep", "--store", "store", "rm", *filler])
    store.gc()
    before = set(Path("store/packs").iterdir())
    damaged = store.save(values.weights("damaged"), "damaged")
    [pack] = set(Path("store/packs").iterdir()) - before
    pack.rename("aside")
    store.verify()
    Path("aside").rename(pack)
    store.annotate(damaged, note="this is lost")
    lost = max(Path("store/log").glob("*/*"))
    store.annotate(damaged, tags=["kept"])
    lost.write_bytes(b"")
    assert Store("store").repair().ok


def listings(location):
    def listed(*arguments):
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "tensorkeep", "--store", location, "--json", *arguments])
        )

    # Whether a run is alive depends on when one asks.
    runs = [{name: value for name, value in run.items() if name != "alive"} for run in listed("ls")]
    checkpoints = {run["name"]: listed("ls", run["name"], "--dropped") for run in runs if run["name"] != "filler"}
    return {"runs": runs, "checkpoints": checkpoints, "models": listed("model", "ls", "--archived")}


def main(archive):
    store = Store("store")
    for name, make in values.VALUES.items():
        store.save(make(), "values", name=name)
    store.save(fractions.Fraction(1, 3), "values", name="pickle", allow_pickle=True)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(save_from_rank, range(2), 1)
    resumed = train(store)
    for add in (with_files, with_copies, with_run_edits, with_history, with_upkeep):
        add(store)
    shutil.copytree("model", "kept/model")
    shutil.copy("copy-True.pt", "kept")
    expected = {"listings": listings("store"), "resumed": resumed, "histories": histories(store)}
    Path("kept/expected.json").write_text(json.dumps(expected))
    shutil.move("store", "kept")
    shutil.make_archive(archive.with_suffix(""), "zip", "kept")


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    sys.orig_argv = COMMAND
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main(archive)

"""Tries an installed package on any system, with whatever libraries are there."""

import importlib.util
import pickle
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import tensorkeep


def main(location):
    counts = {"seen": 0, "bulk": bytes(range(256)) * 20_000}
    state = {"counts": counts}
    if importlib.util.find_spec("torch"):
        import torch

        state["model"] = torch.nn.Linear(300, 300)
    for start in (0, 3):
        with tensorkeep.Checkpointer(location, "run", state=state, every=1) as ckpt:
            ckpt.restore()
            assert ckpt.step == counts["seen"] == start
            for counts["seen"] in range(start + 1, start + 4):
                ckpt.tick(counts["seen"])
        counts["seen"] = -1
    store = pickle.loads(pickle.dumps(tensorkeep.Store(location)))
    assert store.load("run@6")["counts"] == counts | {"seen": 6}
    command = [Path(sysconfig.get_path("scripts"), "tensorkeep"), "--store", location]
    subprocess.run([*command, "export", "run", location.with_name("out.pt")], check=True)
    script = f"import tensorkeep; tensorkeep.Store({str(location)!r}).load('run')"
    subprocess.run([*command, "run", "--name", "reader", "--", sys.executable, "-c", script], check=True)
    assert store.run("reader").inputs == [store.get("run")] and store.verify().ok


with tempfile.TemporaryDirectory() as name:
    main(Path(name, "store"))

"""The Ray Train example, on a Ray of its own that reaches nothing but 127.0.0.1."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.ecosystem

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on the loopback address on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}

GUARD = """
import os, socket, sys

def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(os.path.expanduser("~/refused"), "a") as refused:
            print(host, sys.argv[:1], file=refused)
        raise socket.gaierror(f"{host} is not this machine")

sys.addaudithook(refuse_other_hosts)
"""


@pytest.mark.timeout(900)
def test_killed_workers_change_nothing(tmp_path):
    # Without this file, Ray asks the metadata servers of three clouds where it runs, even with usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard/sitecustomize.py").write_text(GUARD)
    path = os.pathsep.join(filter(None, [str(tmp_path / "guard"), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= SETTINGS | {"HOME": str(tmp_path), "PYTHONPATH": path}
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        command = [sys.executable, Path(__file__).with_name("ray_job.py"), short]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert not (tmp_path / "refused").exists(), (tmp_path / "refused").read_text()

    steps = list(map(int, (tmp_path / "steps-1").read_text().split()))
    assert steps[:26] == [*range(1, 26), 21] and steps.count(1) == 1
    whole, broken = (tensorkeep.Store(tmp_path / name) for name in ("whole", "broken"))
    assert len(broken.run("ray").attempts) == 3 and broken.verify().ok
    assert broken.get("ray").step == 60 and broken.get("ray").metrics == whole.get("ray").metrics
    found, expected = broken.load("ray"), whole.load("ray")
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
    torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)

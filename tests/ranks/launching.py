"""Runs many scenarios in one `torchrun`, since starting the ranks costs more than all of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path


class Launch:
    """Each rank runs the module's `SCENARIOS` in order. The first failure ends them all."""

    def __init__(self, module, ranks, directory, *arguments, environment=None):
        self.directory, self.ranks = directory, ranks
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        options = [
            "--rdzv-backend=static",
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        script = Path(__file__).with_name(f"{module}.py")
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options, script]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (environment or {})
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*command, *arguments], cwd=directory, env=environment, **output) as process:
            try:
                self.output, _ = process.communicate(timeout=280)
            except subprocess.TimeoutExpired:
                # Unlike a kill, this lets torchrun end its ranks.
                process.terminate()
                self.output, _ = process.communicate()
        self.status = process.returncode

    def assert_passed(self, scenario, ranks=None):
        passed = {int(path.suffix[1:]) for path in self.directory.glob(f"passed/{scenario.__name__}.*")}
        assert passed == set(ranks or range(self.ranks)), self.output[-12000:]

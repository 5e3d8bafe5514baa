"""Runs many scenarios in one `torchrun`, since starting the ranks costs more than all of them."""

import os
import subprocess
import sys
from pathlib import Path


class Launch:
    """Each rank runs the module's `SCENARIOS` in order. The first failure ends them all."""

    def __init__(self, module, ranks, directory, *arguments):
        self.directory, self.ranks = directory, ranks
        # torchrun's own store would listen on every interface, so its agent meets through a file.
        options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        options += [f"--rdzv-endpoint=meet-{os.urandom(4).hex()}"]
        script = Path(__file__).with_name(f"{module}.py")
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options, script]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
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

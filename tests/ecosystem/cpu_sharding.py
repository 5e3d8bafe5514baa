"""Lets FSDP and DeepSpeed shard over CPU ranks, under Accelerate and the trainers that build on it.

Accelerate ignores both without a GPU. Importing this module mends that, as each library is imported. For a script
that must stay unedited, start it in `environment(directory)`. Each test should still `assert_sharded`.
"""

import functools
import os
import socket
import sys
from pathlib import Path

from tensorkeep.tracking.imports import ImportWatcher

VARIABLES = {
    "DS_ACCELERATOR": "cpu",
    "ACCELERATE_TORCH_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def environment(directory):
    """Variables with which every Python process imports this module. It writes a `sitecustomize` into `directory`."""
    site = Path(directory, "cpu_sharding_site")
    site.mkdir(parents=True, exist_ok=True)
    (site / "sitecustomize.py").write_text("import cpu_sharding\n")
    paths = [str(site.resolve()), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return os.environ | VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def torchrun(ranks=2):
    """The start of a command line. torchrun's own store would listen on every interface, so it meets through a file."""
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint=meet-{os.urandom(4).hex()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options]


def assert_sharded(model):
    """Returns how: "fsdp2", "fsdp1", or "zero1" to "zero3". Give it the prepared model, or `trainer.model_wrapped`."""
    parameters = list(model.parameters())
    if hasattr(model, "zero_optimization_stage"):
        stage = int(model.zero_optimization_stage())
        assert stage and model.dp_world_size > 1 and type(model.optimizer).__module__.startswith("deepspeed")
        assert stage < 3 or all(one.ds_tensor.numel() < max(2, one.ds_numel) for one in parameters)
        return f"zero{stage}"
    if flat := [part._handle for part in model.modules() if getattr(part, "_handle", None)]:
        assert all(one.uses_sharded_strategy and one.world_size > 1 for one in flat)
        return "fsdp1"
    shards = [one for one in parameters if hasattr(one, "to_local")]
    assert any(one.to_local().numel() < one.numel() for one in shards), "no parameter is sharded"
    return "fsdp2"


def _meet_on_loopback(rendezvous):
    """Left to itself, torch would listen on every interface."""
    stock = rendezvous._create_c10d_store

    def create(hostname, port, rank, world_size, timeout, *more):
        if rendezvous._torchelastic_use_agent_store():
            return stock(hostname, port, rank, world_size, timeout, *more)
        listener = None if rank else socket.create_server(("127.0.0.1", port)).detach()
        return rendezvous.TCPStore("127.0.0.1", port, world_size, not rank, timeout, master_listen_fd=listener)

    rendezvous._create_c10d_store = create


def _skip_compiling(backend):
    """The op takes minutes to compile, and serves only inference."""
    backend.build_shm_op = lambda: None


def _take_cpus_for_devices(state):
    partial, whole = state.PartialState, state.AcceleratorState
    init_partial, init_whole, prepare_backend = partial.__init__, whole.__init__, partial._prepare_backend
    partial._prepare_backend = lambda self, cpu=False, *more: prepare_backend(self, True, *more)
    partial.__init__ = lambda self, cpu=False, **options: init_partial(self, False, **options)

    @functools.wraps(init_whole)
    def init(self, mixed_precision=None, cpu=False, *more, **options):
        init_whole(self, mixed_precision, False, *more, **options)
        if (plugin := options.get("fsdp_plugin")) and self.distributed_type == state.DistributedType.MULTI_CPU:
            self.distributed_type = partial._shared_state["distributed_type"] = state.DistributedType.FSDP
            self.fsdp_plugin = plugin
            if self._mixed_precision != "no":
                plugin.set_mixed_precision(self._mixed_precision)

    whole.__init__ = init


_PATCHES = {
    "torch.distributed.rendezvous": _meet_on_loopback,
    "deepspeed.comm.torch": _skip_compiling,
    "accelerate.state": _take_cpus_for_devices,
}


def _install():
    os.environ.update(VARIABLES | {name: os.environ[name] for name in VARIABLES if name in os.environ})
    watcher = ImportWatcher(lambda name: _PATCHES[name](sys.modules[name]))
    watcher.names = _PATCHES.keys() - sys.modules.keys()
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    watcher.start()


# The process of the tests, and torchrun itself, stay as they are.
if "LOCAL_RANK" in os.environ:
    _install()

"""Runs the Ray Train example twice on a local Ray: unbroken, and with first one worker killed and then the other."""

import functools
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

import ray
import ray.train.torch

import tensorkeep

KILLS = {25: 1, 40: 0}
"""At which step which rank dies. At the second its save is under way."""


def listen_on_loopback():
    """Left to itself, torch would listen on every interface."""
    import torch.distributed as dist

    def make_store(host, port, rank, world_size, *_):
        listener = None if rank else socket.create_server((host, port)).detach()
        return dist.TCPStore(host, port, world_size, is_master=not rank, master_listen_fd=listener)

    sys.modules["torch.distributed.rendezvous"]._create_c10d_store = make_store


class Loopback(ray.train.torch.TorchConfig):
    @property
    def backend_cls(self):
        class Backend(super().backend_cls):
            def on_start(self, worker_group, backend_config):
                worker_group.execute(listen_on_loopback)
                super().on_start(worker_group, backend_config)

        return Backend


def with_kills(loop):
    def run(config):
        rank, tick, notes = ray.train.get_context().get_world_rank(), tensorkeep.Checkpointer.tick, Path.home()

        def tick_and_die(self, step, metrics):
            with open(notes / f"steps-{rank}", "a") as steps:
                print(step, file=steps)
            pending = tick(self, step, metrics)
            if step == 20:
                self.wait()
            if KILLS.get(step) == rank and not (notes / f"killed-{step}").exists():
                (notes / f"killed-{step}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return pending

        tensorkeep.Checkpointer.tick = tick_and_die
        loop(config)

    return run


if __name__ == "__main__":
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # On a machine with one, Ray would ask the cloud's metadata server for its type.
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    try:
        train = runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_train.py"))["train"]
        example = train.__globals__
        example["TorchTrainer"] = functools.partial(example["TorchTrainer"], torch_config=Loopback())
        train(tensorkeep.Store("whole"))
        example["train_loop_per_worker"] = with_kills(example["train_loop_per_worker"])
        train(tensorkeep.Store("broken"))
    finally:
        ray.shutdown()

"""What the scenarios share. A scenario runs on every rank, in the launch's directory."""

import contextlib
import logging
import os
import signal
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tensorkeep

RANK = int(os.environ.get("RANK", 0))


def run_all(scenarios, backend="gloo"):
    # Left to itself, torch would listen on every interface.
    address, count = ("127.0.0.1", int(os.environ["MASTER_PORT"])), int(os.environ["WORLD_SIZE"])
    listener = None if RANK else socket.create_server(address).detach()
    meeting = dist.TCPStore(*address, count, is_master=not RANK, master_listen_fd=listener)
    dist.init_process_group(backend, store=meeting, rank=RANK, world_size=count, timeout=timedelta(seconds=120))
    everyone = None if backend == "gloo" else dist.new_group(backend="gloo")
    Path("passed").mkdir(exist_ok=True)
    for scenario in scenarios:
        dist.barrier(everyone)
        scenario()
        Path("passed", f"{scenario.__name__}.{RANK}").touch()


def network(seed):
    """No number of ranks divides these sizes, and the last layer leaves some ranks an empty shard."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 13), nn.Dropout(0.2), nn.Tanh(), nn.Linear(13, 7), nn.Tanh(), nn.Linear(7, 2))


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in [*(layer for layer in model if isinstance(layer, nn.Linear)), model]:
        fully_shard(layer, mesh=mesh)
    return model


class Training:
    """Each rank has its own data and dropout."""

    def __init__(self, model, seed=0):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=0.01)
        samples = torch.randn(20, 10, generator=torch.Generator().manual_seed(RANK))
        torch.manual_seed(100 * seed + RANK)
        self.batches = tensorkeep.Batches(torch.utils.data.DataLoader(samples, batch_size=4, shuffle=True))
        self.state = {"model": model, "optimizer": self.optimizer, "loop": {"data": self.batches}}

    def step(self):
        self.model(next(self.batches)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def whole(self):
        """The weights and the optimizer's state, gathered by torch."""
        found = {}
        for name, parameter in self.model.named_parameters():
            name = name.removeprefix("module.")
            found |= {name: parameter} | {f"{name}/{key}": one for key, one in self.optimizer.state[parameter].items()}
        return {name: gathered(tensor) for name, tensor in found.items()}


def gathered(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def of_all(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def noise(seed, size):
    """Bytes that are stored just as they are."""
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def damage(store, tensor):
    """Flips a bit in the stored copy of some `noise`."""
    start = bytes(tensor[:64].tolist())
    [pack] = [path for path in Path(store, "packs").iterdir() if not path.suffix and start in path.read_bytes()]
    data = bytearray(pack.read_bytes())
    data[data.index(start)] ^= 1
    pack.write_bytes(data)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def warnings():
    """The list of what is logged meanwhile."""
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("tensorkeep").addHandler(handler)
    try:
        yield logged
    finally:
        logging.getLogger("tensorkeep").removeHandler(handler)

"""Measures how long two ranks take to make an FSDP2 model and its optimizer durable, beside DCP's own writer."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MB = 1_000_000
WIDTH = 1536


def checks(directory, rounds, size=1000 * MB):
    times = measure(directory, rounds, size)
    yield "2 ranks, FSDP2: durable / DCP", times["tensorkeep"] / times["DCP"], 0.7


def measure(directory, rounds, size):
    """Median seconds, by contender."""
    with tempfile.TemporaryDirectory(dir=directory) as name:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, Path(__file__).resolve(), str(size // MB), "--rounds", str(rounds), "--rank"]
        ranks = [subprocess.Popen([*command, str(rank)], cwd=name, env=environment) for rank in (0, 1)]
        if any([rank.wait() for rank in ranks]):  # noqa: C419
            raise RuntimeError("a rank failed")
        times = json.loads(Path(name, "times.json").read_text())
    return {who: statistics.median(seconds) for who, seconds in times.items()}


def run_rank(rank, rounds, size):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    import tensorkeep
    from tensorkeep.integrations.dcp import Writer

    dist.init_process_group("gloo", init_method=Path("rendezvous").resolve().as_uri(), rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    layers = [fully_shard(torch.nn.Linear(WIDTH, WIDTH), mesh=mesh) for _ in range(max(1, size // (12 * WIDTH**2)))]
    model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)

    def step():
        """Changes every value, so that a save has nothing in common with the one before."""
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad.to_local().normal_(std=0.01)
        optimizer.step()

    def by_dcp(writer):
        dcp.save(
            dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), storage_writer=writer
        )

    with tensorkeep.Checkpointer("store", "bench", state={"model": model, "optimizer": optimizer}, keep="all") as ckpt:
        contenders = {
            "tensorkeep": lambda: ckpt.save().result(),
            "DCP": lambda: by_dcp(dcp.FileSystemWriter("dcp", sync_files=True)),
            "DCP with tensorkeep's writer": lambda: by_dcp(Writer(ckpt.store, "dcp")),
        }
        times = {who: [] for who in contenders}
        # The first round warms up, and does not count.
        for who, save in [*contenders.items()] * (rounds + 1):
            step()
            if rank == 0:
                shutil.rmtree("dcp", ignore_errors=True)
                for checkpoint in ckpt.store.checkpoints():
                    ckpt.store.remove(checkpoint)
                ckpt.store.gc()
                os.sync()
            dist.barrier()
            start = time.perf_counter()
            save()
            dist.barrier()
            times[who].append(time.perf_counter() - start)
    if rank == 0:
        Path("times.json").write_text(json.dumps({who: seconds[1:] for who, seconds in times.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=1000, help="of the state, in MB")
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        run_rank(options.rank, options.rounds, options.size * MB)
    else:
        for who, seconds in measure(options.directory, options.rounds, options.size * MB).items():
            print(f"{who}: {seconds:.3f} s")

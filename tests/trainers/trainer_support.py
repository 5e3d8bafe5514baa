"""Processes for the trainers' tests. They are forked, so that the libraries are imported once."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

import tensorkeep

KILLED = -signal.SIGKILL


def start(work, *arguments):
    def child():
        # A collection would copy every page of the parent.
        gc.disable()
        torch.set_num_threads(1)
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def finish(processes):
    for process in processes:
        process.join(120)
    for process in processes:
        process.kill()
    return [process.exitcode for process in processes]


def in_child(work):
    """Its exit status."""
    return finish([start(work)])[0]


def join_group(rank, file):
    """Meets through a file, so that nothing listens beyond the loopback interface."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)


def on_two_ranks(work):
    """Their exit statuses."""
    file = Path(f"group-{os.urandom(4).hex()}").absolute()

    def one(rank):
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
        join_group(rank, file)
        work(rank)
        torch.distributed.barrier()

    return finish([start(one, rank) for rank in range(2)])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(number, inside):
    """Before that rename, removal or link of a path with this part, counting from the call."""
    count = itertools.count()

    def hear(event, arguments):
        if event in ("os.rename", "os.remove", "os.symlink"):
            paths = [Path(one) for one in arguments[:2] if isinstance(one, str | Path)]
            if any(inside in path.parts for path in paths) and next(count) == number:
                die()

    sys.addaudithook(hear)


def block_commits(store):
    """From now on no save can finish, so a kill is sure to come before it does."""
    root = Path(store.location)
    if not root.exists():
        tensorkeep.Checkpointer(store, "other").close()
    (root / "manifests").mkdir(exist_ok=True)
    (root / "manifests").rename(root / "aside")
    (root / "manifests").touch()


def allow_commits(store):
    root = Path(store.location)
    (root / "manifests").unlink()
    (root / "aside").rename(root / "manifests")


@contextlib.contextmanager
def damaging_new_packs(store):
    packs = Path(store.location, "packs")
    before = set(packs.glob("*"))
    yield
    # Later ones may hold what clean-up has moved, which older checkpoints need.
    pack = min(set(packs.glob("*")) - before, key=lambda pack: pack.stat().st_mtime_ns)
    pack.chmod(0o644)
    pack.write_bytes(bytes(pack.stat().st_size))


def steps(store, run="run"):
    return [one.step for one in reversed(store.checkpoints(run))]


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def run_example(name, *arguments):
    def run():
        sys.argv = [name, *arguments]
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")

    assert in_child(run) == 0

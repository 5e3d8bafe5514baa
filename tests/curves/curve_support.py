import contextlib
import logging
import subprocess
import sys
from pathlib import Path

from tensorkeep import Checkpointer


class Stopped(Exception):
    pass


def loop(store, run="run", **options):
    return Checkpointer(store, run, **{"state": {"seen": []}, "rng": False, "keep": "all"} | options)


def train(store, until, *, run="run", source=None, fork_from=None, mark=0.0, saves_last=False, **options):
    """Logs `step + mark`, and saves every tenth step. Like a crash, it leaves the steps after that unsaved."""
    with contextlib.suppress(Stopped), loop(store, run, every=10, **options) as ckpt:
        ckpt.restore(source, fork_from=fork_from)
        for step in range(ckpt.step + 1, until + 1):
            ckpt.tick(step, {"loss": step + mark})
        if not saves_last:
            raise Stopped


def points(store, name="loss", run="run", **options):
    found = store.history(run, name, **options)
    return list(zip(found["step"], found["value"], strict=True))


def line(*parts):
    """Each part is the last step that was logged with a mark, and that mark."""
    found = []
    for until, mark in parts:
        found += [(step, step + mark) for step in range(len(found) + 1, until + 1)]
    return found


def segments(store):
    return sorted(Path(store.location).glob("history/*/*"), key=lambda path: path.stat().st_mtime_ns)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.chmod(0o644)
    path.write_bytes(data)


def warnings_in(caplog):
    return [one.getMessage() for one in caplog.records if one.name == "tensorkeep" and one.levelno >= logging.WARNING]


def command(store, *words, status=0):
    command = [sys.executable, "-m", "tensorkeep", "--store", store.location, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done

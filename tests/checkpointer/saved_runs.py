"""What the tests of `Checkpointer` share."""

import contextlib

from tensorkeep import Checkpointer, Store


def save(store, state, step=1, run="run", **details):
    """Adds a checkpoint to the run, whatever it held before."""
    with Checkpointer(store, run, keep="all") as ckpt:
        ckpt.restore()
        for name, obj in state.items():
            ckpt[name] = obj
        return ckpt.save(step, **details).result()


def restore(store, state, *source, run="run", **options):
    with Checkpointer(store, run, state=state) as ckpt:
        return ckpt.restore(*source, **options)


def steps(store, run="run"):
    return [one.step for one in Store(store).run(run).outputs]


def save_damaged(store, states):
    """Saves the state of each step, and then flips one bit half-way through the tensors of each."""
    before = set(store.glob("packs/*"))
    checkpoints = [save(store, state, step) for step, state in states.items()]
    for pack in set(store.glob("packs/*")) - before:
        content = bytearray(pack.read_bytes())
        content[len(content) // 2] ^= 1
        pack.chmod(0o644)
        pack.write_bytes(content)
    return checkpoints


@contextlib.contextmanager
def failing_saves(store):
    """A file is where a directory should be, which stops root too."""
    manifests = store / "manifests"
    aside = manifests.rename(store / "aside")
    manifests.touch()
    try:
        yield
    finally:
        manifests.unlink()
        aside.rename(manifests)

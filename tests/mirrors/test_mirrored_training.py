"""A `Checkpointer` and `track` with a mirror. The engine's tests have the takeovers, restarts and damage."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkeep


@pytest.fixture
def mirror(tmp_path):
    return tensorkeep.Store(tmp_path / "mount" / "mirror")


@contextlib.contextmanager
def outage(mirror):
    """Puts a link to itself where the mirror is mounted, so that every access fails."""
    mount = Path(mirror.location).parent
    mount.mkdir(exist_ok=True)
    away = mount.rename(mount.with_name("away"))
    mount.symlink_to(mount)
    try:
        yield
    finally:
        mount.unlink()
        away.rename(mount)


def steps(store):
    return [checkpoint.step for checkpoint in store.checkpoints()]


def size_of(store):
    return sum(path.stat().st_size for path in Path(store.location).rglob("*") if path.is_file())


def test_training_goes_on_through_an_outage_in_bounded_space(store, mirror, caplog):
    weights, rng = np.zeros(200_000, np.uint8), np.random.default_rng(0)
    options = {"state": {"w": weights}, "every": 1, "keep": tensorkeep.Keep(last=2), "mirror": mirror}
    with tensorkeep.Checkpointer(store, "run", **options) as ckpt:
        ckpt.restore()
        ckpt.tick(1)
        ckpt.wait()
        with outage(mirror):
            for step in range(2, 31):
                weights[:] = rng.integers(256, size=weights.shape)
                ckpt.tick(step).result()
                assert size_of(store) < 4 * weights.nbytes
            with pytest.raises(tensorkeep.StorageError, match=r"the mirror .* is behind"):
                ckpt.wait()
            with pytest.raises(tensorkeep.StorageError, match="mirror"):
                tensorkeep.Checkpointer(store, "run", enabled=False, **options).restore()
        assert caplog.text.count("is falling behind") == 1
    assert steps(mirror) == [30, 29]
    assert len(mirror.checkpoints(dropped=True)) == 3
    assert mirror.load("run")["w"].tobytes() == weights.tobytes()


def test_a_signal_saves_locally_and_then_waits_for_the_mirror(store, mirror):
    def preempted_at(step):
        with tensorkeep.Checkpointer(store, "run", state={"x": [step]}, on_signal=True, mirror=mirror) as ckpt:
            ckpt.restore()
            with outage(mirror) if step == 2 else contextlib.nullcontext():
                os.kill(os.getpid(), signal.SIGUSR1)
                ckpt.tick(step)

    with pytest.raises(tensorkeep.Preempted):
        preempted_at(1)
    assert (steps(mirror), mirror.run("run").status) == ([1], "preempted")
    with pytest.raises(tensorkeep.StorageError):
        preempted_at(2)
    assert steps(store) == [2, 1]


def test_a_mirror_under_a_file_is_not_taken_for_an_empty_one(store, tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "file", tmp_path / "file" / "mirror"):
        with tensorkeep.Checkpointer(store, "run", mirror=place) as ckpt, pytest.raises(tensorkeep.StorageError):
            ckpt.restore()


def test_a_mirror_that_may_not_be_mounted_is_named(store, mirror, caplog):
    Path(mirror.location).parent.mkdir()
    for _ in range(2):
        with tensorkeep.Checkpointer(store, "run", mirror=mirror) as ckpt:
            ckpt.restore()
    assert caplog.text.count("made in the empty directory") == 1


def test_wait_notices_a_mirror_that_was_replaced(store, mirror):
    with tensorkeep.Checkpointer(store, "run", state={"x": [1]}, mirror=mirror) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        shutil.rmtree(mirror.location)
        ckpt.wait()
        assert mirror.load("run")["x"] == [1]


def test_a_newest_checkpoint_that_was_removed_only_here_comes_back_with_a_warning(store, mirror, caplog):
    with tensorkeep.Checkpointer(store, "run", state={"x": [1]}, mirror=mirror) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    store.remove("run@2")
    with tensorkeep.Checkpointer(store, "run", state={"x": [1]}, mirror=mirror) as ckpt:
        ckpt.restore()
    assert (ckpt.step, caplog.text.count("was removed here")) == (2, 1)


def test_the_end_of_the_process_waits_and_forked_children_do_not(python, mirror):
    python(f"""
        import os, sys, numpy as np, tensorkeep
        weights = np.frombuffer(bytearray(os.urandom(20 << 20)), np.uint8)
        ckpt = tensorkeep.Checkpointer("local", "run", state={{"w": weights}}, mirror={mirror.location!r})
        ckpt.save(1).result()
        for _ in range(3):
            if (child := os.fork()) == 0:
                ckpt.wait()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        weights += 1
        ckpt.save(2)
    """)
    assert (steps(mirror), mirror.run("run").status, mirror.verify().ok) == ([2, 1], "finished", True)


def test_tracked_files_follow_the_script_from_one_machine_to_the_next(tmp_path, mirror, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def held():
        return [(Path(one.path).name, int(mirror.load(one).item())) for one in mirror.checkpoints()]

    def save(name, value):
        np.save(name, np.array(value))
        run.wait()

    with tensorkeep.track("run", store="first", mirror=mirror, frameworks=["numpy"], config={"lr": 1}) as run:
        for value in (1, 2, 3):
            save("last.npy", value)
        save("temporary.npy", 4)
        os.rename("temporary.npy", "best.npy")
        save("deleted.npy", 5)
        os.remove("deleted.npy")
    assert held() == [("best.npy", 4), ("last.npy", 3), ("last.npy", 2)]
    assert (mirror.get("run").config, mirror.run("run").status) == ({"lr": 1}, "finished")

    with tensorkeep.track("run", store="second", mirror=mirror, frameworks=["numpy"]) as run:
        np.load("best.npy")
        save("last.npy", 6)
    assert held() == [("last.npy", 6), ("best.npy", 4), ("last.npy", 3)]
    assert mirror.get("run").id == run.outputs[0].id
    assert [one.id for one in mirror.run("run").inputs] == [run.inputs[0].id]


def test_for_tracking_an_outage_is_only_a_warning(store, mirror, tmp_path, caplog):
    with outage(mirror), tensorkeep.track("run", store=store, mirror=mirror, frameworks=["numpy"]):
        np.save(tmp_path / "model.npy", np.ones(3))
    assert "is behind" in caplog.text
    tensorkeep.track("run", store=store, mirror=mirror).close()
    assert mirror.get("run").id == store.get("run").id


def test_the_launcher_mirrors_what_its_command_saves(store, mirror, tmp_path):
    script = "import joblib; joblib.dump({'w': [1, 2]}, 'model.joblib')"
    launcher = [sys.executable, "-m", "tensorkeep", "--store", store.location, "run", "--name", "run"]
    subprocess.run(
        [*launcher, "--mirror", mirror.location, "--", sys.executable, "-c", script], cwd=tmp_path, check=True
    )
    assert mirror.get("run/model") == store.get("run/model")

"""What a store promises, in a directory, in each kind of bucket and on mounts alike."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mounts import mounted
from s3_support import MIB, cli, flip_middle, noise
from soak import share

import tensorkeep
from tensorkeep import Checkpointer, Keep, Store


class Files:
    """Reaches into a directory as the `minio` fixture does into a bucket."""

    def sizes(self, root):
        return {str(path.relative_to(root)): path.stat().st_size for path in Path(root).rglob("*") if path.is_file()}

    def read(self, path):
        return Path(path).read_bytes()

    def write(self, path, data):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)

    def delete(self, path):
        Path(path).unlink()


def backends(*quick):
    """Only `make ecosystem` has the time for all of them."""
    every = ["directory", "minio", "azurite", "google", "bindfs", "sshfs", "rclone"]
    return [pytest.param(one, marks=[] if one in quick else pytest.mark.ecosystem) for one in every]


in_every_cloud = pytest.mark.parametrize("backend", backends("directory", "minio", "azurite", "google"), indirect=True)


@pytest.fixture(params=backends("directory", "minio"))
def backend(request):
    return request.param


@pytest.fixture
def raw(request, backend):
    return request.getfixturevalue(backend) if backend in ("minio", "azurite", "google") else Files()


@pytest.fixture
def location(request, backend, raw, use, tmp_path, monkeypatch):
    # Loads are to show what the store holds.
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "0")
    if not isinstance(raw, Files):
        yield use(raw)
    elif backend == "directory":
        yield str(tmp_path / "store")
    else:
        with mounted(backend, tmp_path, request.getfixturevalue("minio")) as point:
            yield str(point / "store")


def test_state_comes_back_whole_or_in_part(location):
    state = {"big": noise(0, 20 * MIB + 7), "zeros": np.zeros(3 * MIB), "empty": np.zeros(0), "step": 3}
    state["small"] = [noise(seed, seed) for seed in range(1, 200)]
    saved = Store(location).save(state, "run", step=3, metrics={"loss": 0.5})
    store = pickle.loads(pickle.dumps(Store(location)))
    assert store.location == location and store.checkpoints() == [saved]
    np.testing.assert_equal(store.load("run@3"), state)
    np.testing.assert_equal(store.load("run", keys=["zeros", "step"]), {"zeros": state["zeros"], "step": 3})
    assert store.verify().ok


@in_every_cloud
def test_looking_makes_no_store(location, raw):
    store = Store(location)
    assert store.checkpoints() == []
    for call in (lambda: store.load("run"), store.gc, store.verify):
        with pytest.raises(tensorkeep.NotFound, match="no tensorkeep store"):
            call()
    assert raw.sizes(location) == {}


@pytest.mark.parametrize("name", ["a b/ü+&=%41#", "model"])
def test_stores_side_by_side_do_not_see_each_other(location, raw, name):
    places = [f"{location}/{name}", f"{location}/{name}2"]
    for seed, place in enumerate(places):
        Store(place).save(noise(seed), "run")
    for seed, place in enumerate(places):
        store = Store(Path(place))
        store.gc()
        assert len(store.checkpoints()) == 1 and store.verify().ok and "tensorkeep.json" in raw.sizes(place)
        np.testing.assert_equal(store.load("run"), noise(seed))


@in_every_cloud
def test_equal_data_is_stored_once_and_clean_up_frees_the_rest(location, raw):
    shared, strays = noise(0, 2 * MIB), ["notes.txt", "packs/mine", "log/mine/0"]
    old = Store(location).save({"own": noise(1, MIB), "shared": shared}, "run")
    assert Store(location).save({"shared": shared}, "run").added < 1000
    for stray in strays:
        raw.write(f"{location}/{stray}", b"mine")
    store = Store(location)
    store.remove(old)
    store.gc()
    sizes = raw.sizes(location)
    assert 2 * MIB < sum(sizes.values()) < 2.1 * MIB and set(strays) <= set(sizes)
    assert 2 * MIB < cli(location, "du")["stored"] <= sum(sizes.values())
    np.testing.assert_equal(Store(location).load("run"), {"shared": shared})
    assert store.verify().ok


@pytest.mark.parametrize("harm", [flip_middle, lambda data: data[: len(data) // 2], lambda data: b"", None])
def test_damage_is_found_and_healed_by_the_next_save(location, raw, harm):
    state = noise(0, 3 * MIB)
    old = Store(location).save(state, "run")
    (pack,) = (f"{location}/packs/{name}" for name in raw.sizes(f"{location}/packs"))
    raw.write(pack, harm(raw.read(pack))) if harm else raw.delete(pack)
    with pytest.raises(tensorkeep.Damaged):
        Store(location).load(old)
    assert [one.id for one in Store(location).verify().damaged] == [old.id]
    assert Store(location).save(state, "run").added >= MIB
    np.testing.assert_equal(Store(location).load(old), state)


def test_a_lost_entry_costs_only_what_it_recorded(location, raw):
    saved = [Store(location).save(noise(seed), "run") for seed in range(4)]
    raw.delete(f"{location}/log/000000000/000000000001")
    store = Store(location)
    assert store.checkpoints() == [saved[3], saved[2], saved[0]] and not store.verify().ok
    with pytest.raises(tensorkeep.Damaged):
        store.gc()


def test_racing_writers_and_clean_up_lose_nothing(location, backend):
    # rclone fails a read that meets a deletion, which happens in about one round of four.
    for number in range(15 if backend == "rclone" else 1):
        race_with_clean_up(f"{location}/{number}")


def race_with_clean_up(location):
    def write(writer):
        store = Store(location)
        for step in range(4):
            saved = store.save([noise(step), noise(100 + writer)], f"run{writer}", step=step)
            if step % 2 == 0:
                store.remove(saved)
                store.gc()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    store = Store(location)
    assert len(store.checkpoints()) == 8 and store.verify().ok
    for writer, step in np.ndindex(4, 2):
        np.testing.assert_equal(store.load(f"run{writer}@{2 * step + 1}"), [noise(2 * step + 1), noise(100 + writer)])


@in_every_cloud
def test_a_checkpointer_resumes_and_keeps_only_the_last(location, raw):
    for until in (3, 6):
        weights = np.zeros(MIB, np.uint8)
        with Checkpointer(location, "run", state={"w": weights}, every=1, keep=Keep(last=2), rng=False) as ckpt:
            if ckpt.restore():
                np.testing.assert_equal(weights, noise(3, MIB))
            assert ckpt.step == until - 3
            for step in range(ckpt.step + 1, until + 1):
                weights[:] = noise(step, MIB)
                ckpt.tick(step)
    assert [one.step for one in Store(location).checkpoints()] == [6, 5]
    assert sum(raw.sizes(f"{location}/packs").values()) < 2.1 * MIB


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_save_can_use_the_store(location):
    with Checkpointer(location, "parent", state={"w": noise(0, 8 * MIB)}, rng=False) as ckpt:
        ckpt.save(1)
        if (child := os.fork()) == 0:
            try:
                ckpt.store.save(noise(1), "child")
                os._exit(int(not np.array_equal(ckpt.store.load("child"), noise(1))))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert sorted(one.run for one in ckpt.store.checkpoints()) == ["child", "parent"] and ckpt.store.verify().ok


def test_the_command_line_imports_names_and_exports(location, tmp_path):
    np.savez(tmp_path / "in.npz", w=noise(0, 2 * MIB))
    for _ in range(2):
        cli(location, "import", tmp_path / "in.npz", "--run", "run")
    cli(location, "model", "register", "run", "chat")
    assert len(cli(location, "ls", "run")) == 1 and cli(location, "verify")["ok"]
    cli(location, "export", "chat:1", tmp_path / "out.npz")
    assert (tmp_path / "out.npz").read_bytes() == (tmp_path / "in.npz").read_bytes()


def test_a_tracked_script_is_recorded(location, python):
    python(f"""
        import numpy, tensorkeep
        tensorkeep.track("script", store={location!r}, frameworks=["numpy"])
        numpy.savez("model.npz", w=numpy.arange(5))
    """)
    np.testing.assert_equal(Store(location).load("script")["w"], np.arange(5))


@pytest.mark.timeout(share(300, 3600))
@pytest.mark.parametrize("backend", backends("directory"), indirect=True)
def test_every_writer_of_a_race_gets_its_checkpoint(location, backend):
    # These two list the whole log at every try, so a long log would make each race slow.
    stores = share(1, 20) if backend in ("azurite", "rclone") else 1
    for number in range(stores):
        race(f"{location}/{number}", share(1, 200) // stores)


def race(location, races):
    barrier = threading.Barrier(8, timeout=200)

    def write(writer):
        store, saved = Store(location), []
        for step in range(races):
            barrier.wait()
            saved.append(store.save(noise(8 * step + writer, 100), f"run{writer}", step=step))
        return saved

    with ThreadPoolExecutor(8) as pool:
        saved = [checkpoint for own in pool.map(write, range(8)) for checkpoint in own]
    store = Store(location)
    assert sorted(one.id for one in store.checkpoints()) == sorted(one.id for one in saved) and len(saved) == 8 * races
    for checkpoint in saved:
        np.testing.assert_equal(store.load(checkpoint), noise(8 * checkpoint.step + int(checkpoint.run[3:]), 100))
    assert store.verify().ok


@pytest.mark.timeout(share(300, 3600))
@in_every_cloud
def test_a_kill_during_a_save_loses_nothing_that_was_acknowledged(location, python):
    script = f"""
        import itertools, os, random, signal, time
        import numpy as np, tensorkeep

        def state_at(step):
            return {{"own": np.random.default_rng(step).random(20_000), "shared": np.arange(9_000) * (step % 3)}}

        def train(pipe):
            state = {{}}
            ckpt = tensorkeep.Checkpointer({location!r}, "run", state={{"state": state}}, keep=tensorkeep.Keep(last=1))
            ckpt.restore()
            for step in itertools.count(ckpt.step + 1):
                state |= state_at(step)
                ckpt.save(step).result()
                os.write(pipe, b"%d %f\\n" % (step, time.monotonic()))

        random.seed(0)
        for _ in range({share(2, 50)}):
            reading, writing = os.pipe()
            if (child := os.fork()) == 0:
                try:
                    train(writing)
                except BaseException as error:
                    os._exit(print(repr(error), flush=True) or 1)
            os.close(writing)
            with open(reading) as pipe:
                lines = [pipe.readline().split() for _ in range(2)]
                # Any moment of a save is as likely as another, however slow the storage is.
                time.sleep(random.random() * (float(lines[1][1]) - float(lines[0][1])))
                os.kill(child, signal.SIGKILL)
                lines += map(str.split, pipe)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            store = tensorkeep.Store({location!r})
            held = store.checkpoints()
            assert held[0].step >= int(lines[-1][0])
            for checkpoint in held:
                np.testing.assert_equal(store.load(checkpoint)["state"], state_at(checkpoint.step))
        store.gc()
        assert store.verify().ok
    """
    python(script, timeout=share(200, 3000))


@pytest.mark.parametrize("backend", backends("directory"), indirect=True)
def test_a_lost_disk_is_restored_from_the_mirror(location, tmp_path):
    for disk, weights in [("first", noise(0)), ("second", noise(1))]:
        with Checkpointer(tmp_path / disk, "run", state={"w": weights}, mirror=location, rng=False) as ckpt:
            if not ckpt.restore():
                ckpt.save(1)
    np.testing.assert_equal(weights, noise(0))


def test_doctor_tells_whether_it_is_safe_and_leaves_nothing(location, backend, raw):
    found = cli(f"{location}/new/store", "doctor", status=int(backend == "rclone"))
    statuses = {check["name"]: check["status"] for check in found["checks"]}
    assert {"read after write", "atomic create", "free space", "speed", "delete"} <= set(statuses)
    assert [name for name in statuses if statuses[name] == "failed"] == ["atomic create"] * (backend == "rclone")
    assert raw.sizes(location) == {} and not os.path.exists(location)

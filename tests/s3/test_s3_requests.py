"""How many requests and bytes things take, with the cache and without."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from s3_support import MIB, cli, flip_middle, noise

from tensorkeep import Checkpointer, Keep, Store


@pytest.fixture
def traffic(s3_proxy):
    """Calls a function, and returns the requests that it made."""

    def watch(function, *arguments):
        s3_proxy.requests.clear()
        function(*arguments)
        return list(s3_proxy.requests)

    return watch


def megabytes(requests):
    return sum(request.received for request in requests if "/packs/" in request.path) // MIB


def check_load(url, ref, state):
    np.testing.assert_equal(Store(url).load(ref), state)


def cached(tmp_path):
    return list((tmp_path / "cache").rglob("*.file"))


def test_opening_costs_no_request_for_each_entry_or_pack(s3_url, traffic):
    store = Store(s3_url)
    for step in range(36):
        store.save(noise(step), "run", step=step)
        if step >= 26:
            assert len(traffic(Store(s3_url).get, "run@latest")) <= 20
    requests = traffic(Store(s3_url).save, noise(99), "run")
    assert sum(request.matches("GET", "/packs/") for request in requests) < 16


def test_chunks_are_fetched_many_at_a_time(s3_url, traffic):
    state = [noise(seed, 1000) for seed in range(2000)]
    old = Store(s3_url).save([noise(0, MIB), *state], "run")
    store = Store(s3_url)
    for work in [
        lambda: store.save(state, "run"),
        lambda: store.load("run", keys=["*0"]),
        store.verify,
        lambda: (store.remove(old), store.gc()),
    ]:
        assert 0 < sum(request.matches("GET", "/packs/") for request in traffic(work)) <= 8
    check_load(s3_url, "run", state)


def test_transfers_overlap(s3_url, s3_proxy):
    def meet(count, is_transfer):
        barrier, met = threading.Barrier(count, lambda: met.append(True), timeout=25), []

        def hold_back(request):
            if not met and is_transfer(request):
                barrier.wait()

        s3_proxy.rule = hold_back
        return met

    state, met = noise(0, 100 * MIB), meet(3, lambda request: request.matches("PUT", "/packs/"))
    Store(s3_url).save(state, "run")
    assert met
    met = meet(8, lambda request: request.headers.get("range", "").startswith("bytes=") and length(request) > MIB)
    assert np.array_equal(Store(s3_url).load("run"), state) and met


def length(request):
    first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
    return last + 1 - first


def test_a_listing_goes_on_past_its_first_page(s3_url, minio):
    Store(s3_url).save(noise(0), "run")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: minio.write(f"{s3_url}/packs/-{number}", b"x"), range(1010)))
    usage = cli(s3_url, "du")
    assert usage["unused"] == 1010 and usage["runs"][0]["stored"] > 4096


def test_a_model_is_downloaded_once_however_many_processes_want_it(s3_url, traffic, tmp_path):
    state = {"w": noise(0, 12 * MIB)}
    Store(s3_url).save(state, "run")

    def export_at_once():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: cli(s3_url, "export", "run", tmp_path / f"{number}.npz"), range(3)))

    assert megabytes(traffic(export_at_once)) == 12
    assert megabytes(traffic(check_load, s3_url, "run", state)) == 0


@pytest.mark.parametrize("harm", [flip_middle, lambda data: data[:-1]])
def test_a_damaged_cache_is_fetched_again(s3_url, traffic, tmp_path, harm):
    state = noise(0, 2 * MIB)
    Store(s3_url).save(state, "run")
    check_load(s3_url, "run", state)
    (path,) = cached(tmp_path)
    path.write_bytes(harm(path.read_bytes()))
    assert [megabytes(traffic(check_load, s3_url, "run", state)) for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("again", ["save", "import"])
def test_the_cache_hides_no_damage_from_checks(s3_url, minio, tmp_path, again):
    np.savez(tmp_path / "model.npz", w=noise(0, 3 * MIB))
    store = Store(s3_url)
    (old,) = store.import_path(tmp_path / "model.npz", "run")
    store.load(old)
    (pack,) = (f"{s3_url}/packs/{name}" for name in minio.sizes(f"{s3_url}/packs"))
    minio.write(pack, flip_middle(minio.read(pack)))
    store = Store(s3_url)
    state = store.load(old)
    (new,) = [store.save(state, "run")] if again == "save" else store.import_path(tmp_path / "model.npz", "run")
    assert new.id != old.id and new.added >= MIB
    assert "fails its checksum" in str(cli(s3_url, "verify")["notes"])


def test_the_cache_keeps_the_last_used_that_fit(s3_url, traffic, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "5MiB")
    sizes = {"a": 2, "b": 2, "c": 2, "huge": 6}
    states = {name: noise(seed, size * MIB) for seed, (name, size) in enumerate(sizes.items())}
    for name, state in states.items():
        Store(s3_url).save(state, name)
    order = ["a", "b", "a", "c", "huge", "a", "b"]
    assert [megabytes(traffic(check_load, s3_url, name, states[name])) for name in order] == [2, 2, 0, 2, 6, 0, 2]
    assert sum(path.stat().st_size for path in cached(tmp_path)) <= 5 * MIB


def test_loads_work_without_a_place_for_the_cache(s3_url, tmp_path):
    (tmp_path / "cache").write_text("a file")
    Store(s3_url).save(noise(0), "run")
    check_load(s3_url, "run", noise(0))


def test_a_save_with_retention_takes_one_entry_and_few_requests(s3_url, minio, traffic):
    state = {"frozen": noise(0)}
    with Checkpointer(s3_url, "run", state=state, keep=Keep(last=2)) as ckpt:

        def save(steps):
            for step in steps:
                state["w"] = noise(step)
                ckpt.save(step).result()

        save(range(1, 6))
        entries = len(minio.sizes(f"{s3_url}/log"))
        requests = traffic(save, range(6, 26))
        assert len(minio.sizes(f"{s3_url}/log")) - entries == 20
    assert len(requests) <= 25 * 20


def test_a_load_in_batches_that_is_too_large_evicts_nothing(s3_url, traffic, tmp_path, monkeypatch):
    """An export reads 64 MiB at a time, as a restore to a GPU does, and each such batch would fit."""
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "66MiB")
    small, large = noise(0, 2 * MIB), {"w": noise(1, 70 * MIB)}
    store = Store(s3_url)
    store.save(small, "small")
    store.save(large, "large")
    check_load(s3_url, "small", small)
    before = cached(tmp_path)
    store.export("large", tmp_path / "large.npz")
    assert np.array_equal(np.load(tmp_path / "large.npz")["w"], large["w"])
    assert cached(tmp_path) == before and megabytes(traffic(check_load, s3_url, "small", small)) == 0

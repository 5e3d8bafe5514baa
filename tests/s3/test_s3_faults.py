"""Through a proxy that breaks requests, nothing is lost and nothing is committed twice."""

import errno
import itertools
import os
import random
import re
import shutil
import signal
import threading

import numpy as np
import pytest
from s3_support import MIB, cli, noise, refusal

import tensorkeep
from tensorkeep import Checkpointer, Keep, Store

FAULTS = ["reset", "lose", "cut", 500, refusal(503, "SlowDown"), refusal(409, "ConditionalRequestConflict")]
FAULTS.append(refusal(400, "ThrottlingException"))


def once(fault, method, part):
    left = [fault]
    return lambda request: left.pop() if left and request.matches(method, part) else None


@pytest.mark.parametrize("fault", [*FAULTS, "stall", "lose and stall"], ids=str)
def test_a_commit_that_meets_a_fault_happens_once(s3_url, s3_proxy, minio, monkeypatch, fault):
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "1" if "stall" in str(fault) else "30")
    store = Store(s3_url)
    s3_proxy.rule = once(fault, "PUT", "/log/")
    saved = store.save(noise(0), "run")
    assert Store(s3_url).checkpoints() == [saved] and len(minio.sizes(f"{s3_url}/log")) == 1
    np.testing.assert_equal(Store(s3_url).load("run"), noise(0))


def test_a_rival_that_commits_while_ours_is_lost_is_not_mistaken_for_us(s3_url, s3_proxy):
    def rule(request):
        if request.matches("PUT", "/log/"):
            s3_proxy.rule = lambda request: None
            Store(s3_url).save(noise(1), "rival")
            return "reset"

    s3_proxy.rule = rule
    Store(s3_url).save(noise(0), "run")
    assert [one.run for one in Store(s3_url).checkpoints()] == ["run", "rival"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TENSORKEEP_SOAK", 0)) * 20 + 2))
def test_training_goes_on_while_every_tenth_request_fails(s3_url, s3_proxy, minio, seed):
    dice, weights = random.Random(seed), np.zeros(MIB + 5, np.uint8)
    s3_proxy.rule = lambda request: dice.choice(FAULTS) if dice.random() < 0.1 else None
    state = {"w": weights, "frozen": noise(99, MIB)}
    for until in (2, 4):
        with Checkpointer(s3_url, "run", state=state, every=1, keep=Keep(last=2), rng=False) as ckpt:
            weights[:] = 0
            if restored := ckpt.restore():
                assert not restored.skipped and np.array_equal(weights, noise(2, weights.size))
            for step in range(ckpt.step + 1, until + 1):
                weights[:] = noise(step, weights.size)
                ckpt.tick(step)
    store = Store(s3_url)
    store.gc()
    assert [one.step for one in store.checkpoints(dropped=True)] == [4, 3, 2, 1] and store.verify().ok
    np.testing.assert_equal(store.load("run"), state)


@pytest.mark.parametrize("fault", ["reset", 503, (404, b"<html>no such page</html>"), refusal(403, "AccessDenied")])
def test_a_failing_network_is_never_taken_for_damage(s3_url, s3_proxy, monkeypatch, fault):
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "0.5")
    with Checkpointer(s3_url, "run", state={"w": noise(0)}, rng=False) as ckpt:
        ckpt.save(1).result()
        s3_proxy.rule = lambda request: fault if request.matches("GET", "/packs/") else None
        for call in (ckpt.restore, ckpt.store.verify):
            with pytest.raises(tensorkeep.StorageError, match=f"cannot read {s3_url}/packs/"):
                call()
        s3_proxy.rule = lambda request: None
        assert ckpt.restore().step == 1


def test_a_failed_save_commits_nothing_and_its_leftovers_go_once_they_are_old(s3_url, s3_proxy, minio):
    store = Store(s3_url)
    first = store.save(noise(0), "run")
    s3_proxy.rule = lambda request: refusal(507, "XMinioStorageFull") if request.matches("PUT", "/manifests/") else None
    with pytest.raises(tensorkeep.StorageError) as caught:
        store.save(noise(1), "run")
    assert caught.value.errno == errno.ENOSPC and store.checkpoints() == [first]
    store.gc()
    assert len(minio.sizes(f"{s3_url}/packs")) == 2
    s3_proxy.rule = lambda request: lambda body: re.sub(rb"<LastModified>\d{4}", b"<LastModified>2001", body)
    store.gc()
    assert len(minio.sizes(f"{s3_url}/packs")) == 1 and store.verify().ok


def test_a_save_writes_again_what_clean_up_took_from_under_it(s3_url, s3_proxy, minio):
    def age(request):
        return lambda body: re.sub(rb"<LastModified>\d{4}", b"<LastModified>2001", body)

    def rule(request):
        if request.matches("PUT", "/log/"):
            s3_proxy.rule = age
            Store(s3_url).gc()
            left.append(minio.sizes(f"{s3_url}/packs"))

    left, s3_proxy.rule = [], rule
    Store(s3_url).save(noise(0), "run")
    assert left == [{}]
    np.testing.assert_equal(Store(s3_url).load("run"), noise(0))


OPERATIONS = {
    "save": lambda store: store.save([noise(0, 2 * MIB), noise(2, MIB)], "run"),
    "load": lambda store: store.load("run"),
    "verify": lambda store: store.verify(),
    "gc": lambda store: store.gc(),
}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_ctrl_c_ends_a_stall_at_any_request(s3_url, s3_proxy, monkeypatch, operation):
    """The timeout is longer than the test may take, so only the signal can end each wait."""
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "1000")
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "0")
    old = Store(s3_url).save([noise(1, MIB), noise(0, 2 * MIB)], "run")
    Store(s3_url).save([noise(0, 2 * MIB)], "run")
    Store(s3_url).remove(old)
    main, stalled = threading.get_ident(), set()
    while True:
        # Each round stalls from the first kind of request that no earlier one stalled at.
        count, stalls = itertools.count(), []

        def rule(request, count=count, stalls=stalls):
            kind = request.method, re.sub(r"[0-9a-f]{9,}", "", request.path), request.headers["range"] is None
            if stalls or kind not in stalled:
                stalls.append(kind)
                if next(count) == 0:
                    stalled.add(kind)
                    signal.pthread_kill(main, signal.SIGINT)
                return "stall"

        s3_proxy.rule = rule
        try:
            OPERATIONS[operation](Store(s3_url))
        except KeyboardInterrupt:
            continue
        break
    assert not stalls and len(stalled) >= 6
    s3_proxy.rule = lambda request: None
    assert Store(s3_url).verify().ok


@pytest.mark.timeout(120)
def test_a_signal_handler_may_use_the_store_that_is_waiting(s3_url, s3_proxy):
    store, main, handled = Store(s3_url), threading.get_ident(), threading.Event()
    saved, seen = store.save(noise(0), "run"), []

    def handler(*_):
        handled.set()
        seen.append(store.get("run"))

    def rule(request):
        if not handled.is_set():
            signal.pthread_kill(main, signal.SIGUSR2)
            handled.wait()

    s3_proxy.rule, before = rule, signal.signal(signal.SIGUSR2, handler)
    try:
        assert [store.get("run")] == seen == [saved]
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_a_mirror_catches_up_after_an_outage_and_restores_a_lost_store(s3_url, s3_proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "0.5")
    data = noise(0)
    options = {"state": {"data": data}, "every": 1, "keep": Keep(last=2), "mirror": s3_url, "rng": False}
    with Checkpointer(tmp_path / "first", "run", **options) as ckpt:
        ckpt.restore()
        s3_proxy.rule = lambda request: "reset"
        for step in range(1, 6):
            data[:] = noise(step)
            ckpt.tick(step).result()
        with pytest.raises(tensorkeep.StorageError, match="is behind"):
            ckpt.wait()
        s3_proxy.rule = lambda request: None
    assert [one.step for one in Store(s3_url).checkpoints()] == [5, 4]
    data[:] = 0
    with Checkpointer(tmp_path / "second", "run", **options) as ckpt:
        assert ckpt.restore().step == 5
    assert (data == noise(5)).all()


def test_repair_takes_what_is_lost_from_a_compacted_mirror(s3_url, store):
    weights = noise(0, 40_000).astype("float32") / 7
    saved = {store.save({"w": weights + step / 1e4}, "run", step=step): weights + step / 1e4 for step in range(3)}
    for checkpoint in saved:
        store.push(checkpoint, s3_url)
    assert Store(s3_url).compact()
    for directory in ("packs", "manifests"):
        shutil.rmtree(f"{store.location}/{directory}")
    assert len(cli(store.location, "repair", "--from", s3_url)["healed"]) == 3
    assert all((store.load(checkpoint)["w"] == expected).all() for checkpoint, expected in saved.items())

"""A background save outlasts an outage that ends a command."""

import signal
import threading
import time

import numpy as np
import pytest
from s3_support import noise, refusal

from tensorkeep import Checkpointer, StorageError, Store

BUSY = refusal(503, "SlowDown")


@pytest.fixture
def ckpt(s3_url, s3_proxy, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "0.5")
    with Checkpointer(s3_url, "run", state={"w": noise(0)}, rng=False) as ckpt:
        ckpt.save(1).result()
        yield ckpt
        s3_proxy.rule = lambda request: None


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("fault", "methods"), [(BUSY, {"PUT"}), (BUSY, {"PUT", "GET", "HEAD"}), ("reset", {"PUT"})])
def test_training_goes_on_and_is_warned_once(ckpt, s3_url, s3_proxy, caplog, fault, methods):
    s3_proxy.rule = lambda request: fault if request.method in methods else None
    pending = ckpt.save(2)
    while "held up" not in caplog.text:
        ckpt.tick(2)
        time.sleep(0.01)
    with pytest.raises(StorageError):
        Store(s3_url).save(noise(1), "other")
    assert not pending.done()
    s3_proxy.rule = lambda request: None
    assert pending.result().step == 2 and caplog.text.count("held up") == 1
    np.testing.assert_equal(Store(s3_url).load("run@2"), {"w": noise(0)})


@pytest.mark.timeout(120)
def test_ctrl_c_ends_the_wait_for_it(ckpt, s3_proxy):
    s3_proxy.rule = lambda request: BUSY if request.method == "PUT" else None
    pending = ckpt.save(2)
    ctrl_c = threading.Timer(1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            ckpt.wait()
    finally:
        ctrl_c.cancel()
    assert not pending.done()


def test_a_refusal_that_will_not_pass_is_not_waited_out(ckpt, s3_proxy, caplog):
    s3_proxy.rule = lambda request: refusal(403, "AccessDenied") if request.method == "PUT" else None
    with pytest.raises(StorageError, match="not allowed"):
        ckpt.save(2).result()
    assert "held up" not in caplog.text

"""Whole scripts that call `track`."""

import os
from pathlib import Path

import joblib
import pytest

import tensorkeep

WRITING = Path(__file__).parent.parent / "writing"


def test_defaults_and_an_uncaught_error(python, tmp_path):
    code = """
        import sys, tensorkeep
        tensorkeep.track()
        assert not {"numpy", "torch", "tensorkeep.checkpointer", "tensorkeep.state.encode"} & sys.modules.keys()
        import joblib
        joblib.dump([1], open("model.joblib", "wb"))
        raise KeyError("own")
    """
    assert python(code, status=1).stderr.endswith("KeyError: 'own'\n")
    run = tensorkeep.Store(tmp_path / ".tensorkeep").run("script")
    assert (run.status, [one.name for one in run.outputs]) == ("failed", ["model.joblib"])


def test_every_public_name_can_be_imported():
    assert set(tensorkeep.__all__) <= set(dir(tensorkeep))
    assert all(getattr(tensorkeep, name).__name__ == name for name in tensorkeep.__all__)
    assert not hasattr(tensorkeep, "Track")


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_pool_of_workers(python, store, method):
    code = f"""
        import multiprocessing, joblib, tensorkeep
        tensorkeep.track(store="store", tags=["x"])

        def work(number):
            joblib.dump([number], f"model-{{number}}.joblib")

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.map(work, range(3))
    """
    assert python(code).stderr == ""
    [run] = store.runs()
    assert [attempt.status for attempt in run.attempts] == ["finished"]
    assert sorted((one.name, one.tags) for one in run.outputs) == [(f"model-{n}.joblib", ["x"]) for n in range(3)]


@pytest.mark.parametrize("from_the_start", [False, True])
def test_full_disk_only_warns(python, faults, store, tmp_path, from_the_start):
    """Only the store syncs, so only its disk is full."""
    code = f"""
        import errno, joblib, sys
        sys.path.append({str(WRITING)!r})
        from faulty import inject, store, tensorkeep
        inject(sync_error=errno.ENOSPC * {from_the_start})
        run = tensorkeep.track("run", store=store)
        inject(sync_error=errno.ENOSPC)
        joblib.dump([1], "first-model.joblib")
        run.wait()
        inject(sync_error=0)
        joblib.dump([2], "second-model.joblib")
    """
    warnings = python(code, env=os.environ | {"LD_PRELOAD": str(faults)}).stderr
    assert "first-model.joblib is not recorded" in warnings
    assert "No space left" in warnings
    assert joblib.load(tmp_path / "first-model.joblib") == [1]
    assert [one.name for one in store.checkpoints("run")] == ["second-model.joblib"]
    assert store.verify().ok


@pytest.mark.parametrize("location", ["file", "file/store"])
def test_unreachable_store_only_warns(store, caplog, location):
    Path("file").touch()
    with tensorkeep.track(store=location) as run:
        assert joblib.dump([1], "model.joblib") == ["model.joblib"]
        assert joblib.load("model.joblib") == [1]
    assert run.outputs == run.inputs == []
    assert os.path.abspath("file") in caplog.text

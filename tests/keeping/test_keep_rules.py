import os
import re
from datetime import timedelta

import numpy as np
import pytest
import torch

from tensorkeep import Checkpointer, Keep

NAN = float("nan")


def held(ckpt):
    return [one.step for one in ckpt.store.run("run").outputs]


def run(store, keep, steps, **options):
    with Checkpointer(store, "run", keep=keep, **options) as ckpt:
        ckpt.restore()
        for step in steps:
            ckpt.save(step)
    return ckpt


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("all", list(range(1, 11))),
        (Keep(last=3), [8, 9, 10]),
        (Keep(every_steps=4), [4, 8, 10]),
        (Keep(last=2, every_steps=4), [4, 8, 9, 10]),
        (Keep(every=timedelta(microseconds=1)), list(range(1, 11))),
        (Keep(every="5000 weeks"), [10]),
    ],
    ids=repr,
)
def test_a_checkpoint_stays_if_any_rule_keeps_it(tmp_path, keep, expected):
    assert held(run(tmp_path, keep, range(1, 11))) == expected


def test_periods_go_by_recorded_time_and_not_by_mtime(tmp_path):
    run(tmp_path, "all", [1, 2, 3])
    for number, path in enumerate(tmp_path.rglob("*")):
        os.utime(path, (0, 0.3e9 * number))
    assert held(run(tmp_path, Keep(every="5000 weeks"), [4])) == [4]


def test_rolled_back_from_step_700_then_step_100_is_saved(tmp_path):
    run(tmp_path, "all", [50, 600, 700])
    with Checkpointer(tmp_path, "run", keep=Keep(last=1)) as ckpt:
        ckpt.restore("run@50")
        ckpt.save(100)
    assert (held(ckpt), ckpt.store.get("run").step) == ([100], 100)


@pytest.mark.parametrize(("mode", "expected"), [("min", [5, 6, 9]), ("max", [3, 4, 9])])
def test_metric_is_nan_missing_a_0d_tensor_zero_or_negative(tmp_path, mode, expected):
    scores = [NAN, None, torch.tensor(0.5, requires_grad=True), 0, np.float32(-1), -2, 0.0, torch.tensor(NAN), None]
    with Checkpointer(tmp_path, "run", every=1, keep=Keep(best=2, by="score", mode=mode)) as ckpt:
        for step, score in enumerate(scores, 1):
            ckpt.tick(step, None if score is None else {"score": score})
    assert held(ckpt) == expected
    assert ckpt.store.get("run@best").step == {"min": 6, "max": 3}[mode]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_training_diverges_and_every_new_checkpoint_holds_nan(tmp_path, caplog, dtype):
    weights = torch.full((1000,), float("inf"), dtype=dtype)
    with Checkpointer(tmp_path, "run", state={"weights": weights}, keep=Keep(last=1)) as ckpt:
        for step in range(1, 6):
            weights[-1] = step if step <= 2 else NAN
            ckpt.save(step)
    assert held(ckpt) == [2, 5]
    [warning] = caplog.records
    assert re.match(r"run@3 \S+ holds NaN in weights", warning.getMessage())


def test_the_newest_of_each_name_stays(tmp_path):
    with Checkpointer(tmp_path, "run", keep=Keep(last=1)) as ckpt:
        for step, name in enumerate(["warm", "epoch", "epoch", None, None], 1):
            ckpt.save(step, name=name)
    assert held(ckpt) == [1, 3, 5]


def test_a_pin_holds_until_it_is_taken_off(tmp_path):
    store = run(tmp_path, Keep(last=1), [1]).store
    pinned = store.pin("run")
    assert held(run(tmp_path, Keep(last=1), [2, 3])) == [1, 3]
    store.pin(pinned, False)
    assert held(run(tmp_path, Keep(last=1), [4])) == [4]
    assert (store.get(pinned).step, store.get(pinned).held) == (1, False)


def test_a_run_resumes_from_where_it_was_rewound_to(tmp_path):
    run(tmp_path, "all", [1, 2, 3]).store.rewind("run@1")
    with Checkpointer(tmp_path, "run", keep=Keep(last=2)) as ckpt:
        assert ckpt.restore().step == 1
        ckpt.save(2)
    assert held(ckpt) == [1, 2]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        *({"last": last} for last in [0, -1, 1.5, "2", True]),
        *({"every": every} for every in ["soon", 100, "0s"]),
        {"every_steps": 0},
        {"best": 1},
        {"best": 1, "by": "loss"},
        {"last": 1, "by": "loss", "mode": "min"},
        {"best": 1, "by": "loss", "mode": "lowest"},
        {"best": 1, "by": "", "mode": "min"},
    ],
    ids=str,
)
def test_senseless_rules_are_refused_when_they_are_given(rules):
    with pytest.raises(ValueError, match="hint: "):
        Keep(**rules)


def test_reopening_with_a_stricter_rule_warns_before_anything_goes(store, caplog):
    keep = Keep(last=2, best=1, by="loss", mode="min")
    with Checkpointer(store, "run", keep=keep) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, metrics={"loss": step})
    Checkpointer(store, "run", keep=keep).close()
    assert not caplog.text
    Checkpointer(store, "run", keep=Keep(last=2)).close()
    assert "drop 1 checkpoint that it kept so far, up to run@1 " in caplog.text
    assert store.get("run@1").held

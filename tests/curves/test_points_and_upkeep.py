"""Copies, clean-up, checks and repairs all know the history."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from curve_support import command, flip, line, loop, points, segments, train, warnings_in

import tensorkeep
from tensorkeep import NotFound, Store


@pytest.fixture(params=["directory", "s3"])
def other(request, tmp_path):
    return Store(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path / "other")


def test_a_push_brings_the_history_and_that_of_a_forks_parent(store, other):
    train(store, 25, run="base")
    train(store, 35, fork_from="base", mark=0.5)
    store.push("run", other)
    assert other.history("run") == store.history("run") and points(other) == line((20, 0), (35, 0.5))
    train(store, 42, mark=0.25)
    other.pull("run", store)
    assert other.history("run", abandoned=True) == store.history("run", abandoned=True) and other.verify().ok


def test_a_new_machine_gets_the_history_from_the_mirror(store, other, caplog):
    train(store, 25, mirror=other)
    shutil.rmtree(store.location)
    store = Store(store.location)
    train(store, 33, mirror=other, mark=0.5)
    assert points(store) == points(other) == line((20, 0), (33, 0.5))
    shutil.rmtree(store.location)
    store = Store(store.location)
    train(store, 32, run="fork", fork_from="run", mirror=other, mark=0.25)
    assert points(store, run="fork") == points(other, run="fork") == line((20, 0), (30, 0.5), (32, 0.25))
    assert not [warning for warning in warnings_in(caplog) if "points" in warning]


def test_a_mirror_has_the_points_by_the_time_it_has_the_checkpoint(store, other):
    with loop(store, every=10, mirror=other) as ckpt:
        for step in range(1, 11):
            ckpt.tick(step, {"loss": step})
        deadline = time.monotonic() + 60
        while not (other.runs() and other.checkpoints("run")) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert points(other) == line((10, 0))
    ckpt.log({"test": 1})
    assert points(other, "test") == [(10, 1)]


def test_a_run_that_only_logs_reaches_its_mirror(store, tmp_path):
    mirror = Store(tmp_path / "mirror")
    with loop(store, mirror=mirror) as ckpt:
        ckpt.log({"loss": 1})
    with tensorkeep.track("tracked", store=store, mirror=mirror) as run:
        run.log({"loss": 2})
    assert mirror.history(["run", "tracked"])["value"] == [1, 2]


def test_a_removed_runs_points_go_once_no_fork_shows_them(other):
    train(other, 25, run="base")
    train(other, 23, fork_from="base", mark=0.5)
    other.remove_run("base")
    other.gc()
    with pytest.raises(NotFound):
        other.history("base")
    train(other, 3, run="base", mark=0.25)
    other.gc()
    assert points(other) == line((20, 0), (23, 0.5))
    assert points(other, run="base", abandoned=True) == line((3, 0.25))
    other.remove_run("run")
    other.remove_run("base")
    other.gc()
    assert '"history": 0' in command(other, "du", "--json").stdout


def test_pushed_points_are_removed_with_their_run(store, tmp_path):
    other = Store(tmp_path / "other")
    train(store, 15)
    train(store, 18, mark=0.5)
    store.push("run", other)
    other.remove_run("run")
    other.save({}, "run")
    assert other.history("run", abandoned=True)["step"] == []
    other.gc()
    assert segments(other) == []


def test_a_pull_brings_back_the_points_of_a_removed_tracked_run(store, tmp_path):
    with tensorkeep.track("run", store=store) as run:
        run.log({"loss": 1}, 1)
    store.save({}, "run", step=1)
    store.push("run", other := Store(tmp_path / "other"))
    store.remove_run("run")
    store.gc()
    store.pull("run", other)
    store.gc()
    assert points(store) == [(1, 1)]
    store.remove_run("run")
    store.save({}, "run")
    assert points(store) == []


def test_damage_in_a_fork_never_costs_its_parents_points(store, caplog):
    train(store, 25, run="base")
    of_parent = set(segments(store))
    train(store, 35, fork_from="base", mark=0.5)
    store.remove_run("base")
    first, second = (path for path in segments(store) if path not in of_parent)
    flip(second, 20)
    assert points(Store(store.location))[:20] == line((20, 0))
    flip(first, 20)
    Store(store.location).gc()
    assert "removed runs are not deleted" in warnings_in(caplog)[-1]
    flip(second, 20)
    assert points(Store(store.location)) == line((20, 0), (35, 0.5))


def test_a_segment_that_cannot_be_read_stops_no_upkeep(store, caplog):
    train(store, 25)
    [segment] = segments(store)
    segment.unlink()
    segment.symlink_to(segment)
    store = Store(store.location)
    assert "run" in command(store, "ls").stdout and "not counted" in command(store, "du").stderr
    report = store.verify()
    assert not report.damaged and "not checked" in report.problems[0]
    assert store.repair().ok and "not checked" in warnings_in(caplog)[-1]
    store.remove_run("run")
    assert store.runs() == []


def test_clean_up_merges_what_a_killed_writer_has_left(store, tmp_path):
    with loop(store) as ckpt:
        for step in range(1, 6):
            ckpt.log({"loss": step}, step)
            ckpt.wait()
        left = Store(shutil.copytree(store.location, tmp_path / "left"))
    for segment in segments(left):
        os.utime(segment, (1, 1))
    assert left.gc() > 0 and len(segments(left)) == 1 and points(left) == line((5, 0))


@pytest.fixture
def long(store):
    values = np.random.default_rng(0).random(20_000).tolist()
    with loop(store) as ckpt:
        ckpt.restore()
        for step, value in enumerate(values):
            ckpt.log({"loss": value}, step)
        ckpt.save(20_000)
    train(store, 20_003)
    return points(store)


def test_damage_costs_only_the_points_of_one_block(store, long, caplog):
    flip(segments(store)[0], 50_000)
    store = Store(store.location)
    left = points(store)
    assert len(left) == len(long) - 4096 and set(left) < set(long) and "left out" in warnings_in(caplog)[0]
    report = store.verify()
    assert not report.ok and not report.damaged and "4096 points" in report.problems[0]
    assert len(store.repair(dry_run=True).lost) == 1 and not store.verify().ok
    assert len(store.repair().lost) == 1 and store.verify().ok and points(store) == left
    assert store.load("run") == {"seen": []}


@pytest.mark.parametrize("position", [0, 3, 40, 50_000, -1, "cut"])
def test_damage_never_spreads_and_a_repair_takes_the_mirrors_copy(store, long, tmp_path, position):
    mirror, third = Store(tmp_path / "mirror"), Store(tmp_path / "third")
    store.push("run", mirror)
    damaged = segments(store)[0]
    os.truncate(damaged, 30_000) if position == "cut" else flip(damaged, position)
    store = Store(store.location)
    assert set(long[-3:]) <= set(points(store)) <= set(long) and not store.verify().ok
    store.push("run", third)
    assert third.verify().ok
    repaired = store.repair(mirror)
    assert len(repaired.fixed) == 1 and not repaired.lost and store.verify().ok and points(store) == long


def test_what_a_repair_could_not_save_never_replaces_a_sound_copy(store, long, tmp_path):
    store.push("run", mirror := Store(tmp_path / "mirror"))
    flip(segments(store)[0], 50_000)
    store.repair()
    store.push("run", mirror)
    mirror.gc()
    store.pull("run", mirror)
    assert points(mirror) == points(store) == long


def test_a_missing_segment_is_noticed(store, tmp_path):
    with loop(store) as ckpt:
        for step in range(1, 4):
            ckpt.log({"loss": step}, step)
            ckpt.wait()
        left = Store(shutil.copytree(store.location, tmp_path / "left"))
    next(Path(left.location).glob("history/*/*-1-1")).unlink()
    assert "is missing" in left.verify().problems[0] and points(left) == [(1, 1), (3, 3)]
    assert left.repair(store).fixed and left.verify().ok and points(left) == line((3, 0))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_sees_a_users_files_beside_the_points_and_nothing_else(store):
    train(store, 1)
    Path(store.location, "history/notes.txt").touch()
    script = "git init --quiet && git status --porcelain --untracked-files=all"
    assert subprocess.check_output(script, shell=True, cwd=store.location) == b"?? history/notes.txt\n"


def test_the_points_of_a_launched_script_reach_the_mirror(store, tmp_path):
    script = "from tensorkeep import lineage_link; lineage_link.tracked.log({'loss': 1})"
    command(store, "run", "--name", "run", "--mirror", tmp_path / "mirror", "--", sys.executable, "-c", script)
    assert points(Store(tmp_path / "mirror")) == [(0, 1)]

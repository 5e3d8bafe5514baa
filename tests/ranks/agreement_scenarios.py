"""How four ranks come to the same decisions, and what happens when one fails."""

import contextlib
import errno
import os
import resource
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from rank_support import RANK, assert_same, damage, die, noise, of_all, warnings

import tensorkeep
from tensorkeep import Callback, Checkpointer, Keep, Store, TensorkeepError


def steps_of(run):
    return [one.step for one in Store("store").checkpoints(run)]


def train():
    """Stands for a step, whose sum our own messages must not disturb."""
    dist.all_reduce(total := torch.ones(1))
    assert total == 4


def await_file(name):
    deadline = time.monotonic() + 60
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"no {name}"
        time.sleep(0.02)


def idle_ticks_wait_for_nobody():
    keep = Keep(best=1, by="loss", mode="min")
    for number, options in enumerate([{"every": 1000}, {"every": "1h", "on_signal": True, "keep": keep}]):
        with Checkpointer("store", f"idle{number}", state={"x": torch.ones(1)}, **options) as ckpt, warnings():
            if RANK:
                await_file(f"ticked{number}.{RANK - 1}")
            for step in range(1, 100):
                assert ckpt.tick(step, {"speed": 1.0}) is None
            Path(f"ticked{number}.{RANK}").touch()
        assert steps_of(f"idle{number}") == [99]
    assert not [thread for thread in threading.enumerate() if thread.name == "tensorkeep-ranks"]


def a_signal_to_one_rank_stops_all():
    counter = torch.zeros(1)
    ckpt = Checkpointer("store", "signal", state={"counter": counter}, on_signal=True)
    with pytest.raises(tensorkeep.errors.Preempted) as stopped, ckpt:
        for step in range(1, 100):
            train()
            counter += 1
            if (RANK, step) == (2, 5):
                os.kill(os.getpid(), signal.SIGUSR1)
            ckpt.tick(step)
    assert stopped.value.signal == signal.SIGUSR1
    assert step in (5, 6) and of_all(step) == [step] * 4 and steps_of("signal") == [step]
    assert ckpt.store.load("signal")["counter"] == step
    assert ckpt.store.run("signal").status == "preempted"


def all_follow_one_timer():
    saved, step = [], 0
    with Checkpointer("store", "timer", state={"x": torch.ones(1)}, every=timedelta(seconds=0.1), keep="all") as ckpt:
        while len(saved) < 3:
            train()
            time.sleep(0.005 * RANK)
            step += 1
            saved += [step] if ckpt.tick(step) else []
    assert of_all(saved) == [saved] * 4 and steps_of("timer") == saved[::-1]


def the_metric_of_rank_0_counts():
    keep = Keep(best=1, by="loss", mode="min")
    with Checkpointer("store", "best", state={"x": torch.ones(1)}, keep=keep) as ckpt:
        losses = [3, 1, 2, 5] if RANK == 0 else [4, 3, 2, 1]
        assert [bool(ckpt.tick(step, {"loss": loss})) for step, loss in enumerate(losses, 1)] == [
            True,
            True,
            False,
            False,
        ]
        with warnings() as logged:
            if RANK == 0:
                await_file("gone on")
            assert ckpt.tick(5, {"loss": 0} if RANK == 0 else None) is None
            if RANK == 1:
                Path("gone on").touch()
        assert RANK or "pass 'loss' to tick on every rank" in logged[0]
        ckpt.tick(6)
    assert steps_of("best") == [6, 2] and ckpt.store.get("best@best").metrics == {"loss": 1}


def damage_to_one_rank_makes_all_fall_back():
    own, common = torch.zeros(5000, dtype=torch.uint8), {"step": 0}

    def checkpointer():
        ckpt = Checkpointer("damaged", "run", state={"common": common}, every=1)
        ckpt.register("own", own, per_rank=True)
        return ckpt

    with checkpointer() as ckpt:
        for common["step"] in (1, 2):
            own.copy_(noise(10 * common["step"] + RANK, 5000))
            ckpt.tick(common["step"])
    if RANK == 2:
        damage("damaged", own)
    with checkpointer() as ckpt, warnings():
        with pytest.raises(tensorkeep.Damaged, match="checksum"):
            ckpt.restore("run@2")
        restored = ckpt.restore()
    assert (restored.step, common, [one.step for one in restored.skipped]) == (1, {"step": 1}, [2])
    assert_same(own, noise(10 + RANK, 5000))
    if RANK == 3:
        damage("damaged", own)
    with pytest.raises(tensorkeep.Damaged, match="no intact checkpoint"), checkpointer() as ckpt, warnings():
        ckpt.restore()


def a_mismatch_on_one_rank_changes_none():
    counter = torch.zeros(2 if RANK == 3 else 1)
    with Checkpointer("store", "signal", state={"counter": counter}) as ckpt:
        with pytest.raises(tensorkeep.Mismatch, match=r"saved \(1,\), here \(2,\)"):
            ckpt.restore()
        assert not counter.any()
        with pytest.raises(tensorkeep.NotFound):
            ckpt.restore("signal@1000")
        with pytest.raises(tensorkeep.Conflict, match="already has checkpoints"):
            ckpt.tick(1)


def unlike_ranks_are_refused():
    with pytest.raises(tensorkeep.Conflict, match="rank 3 does not see the same store"):
        Checkpointer("elsewhere" if RANK == 3 else "store", "stores")
    assert not Path("elsewhere").exists()
    with pytest.raises(ValueError, match="enabled is True on rank 0, but False on rank 1"):
        Checkpointer("store", "settings", enabled=RANK == 0)
    with pytest.raises(ValueError, match="mirror is None on rank 0, but 'given' on rank 1"):
        Checkpointer("store", "settings", mirror="mirror" if RANK else None)
    state = {"x": torch.ones(2)}
    with Checkpointer("store", "unlike", state={"state": state}) as ckpt:
        with pytest.raises(ValueError, match="rank 0 is saving step 0, but rank 1 step 1"):
            ckpt.save(RANK).result()
        for here, message in [
            ({"x": torch.ones(3)}, r"state/x is float32 \[3\] on rank 1"),
            ({"y": torch.ones(1)}, "rank 1 has state/y"),
        ]:
            state |= here if RANK == 1 else {}
            with pytest.raises(ValueError, match=message):
                ckpt.save(1).result()
            state.clear()
            state["x"] = torch.ones(2)
        assert steps_of("unlike") == []
        dist.barrier()


def a_failure_on_one_rank_is_that_of_all():
    data, broken = torch.zeros(4 << 20, dtype=torch.uint8), []
    state = {"data": data, "fragile": Callback(lambda: 1 / 0 if broken else 1, print)}
    with Checkpointer("store", "failing", state=state) as ckpt:
        ckpt.save(1).result()
        broken += [True] * (RANK == 1)
        with pytest.raises(ZeroDivisionError if RANK == 1 else TensorkeepError, match="division by zero"):
            ckpt.save(2).result()
        broken.clear()
        data.copy_(noise(7, len(data)))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]) if RANK == 2 else limits)
        with pytest.raises(tensorkeep.StorageError) as failure:
            ckpt.save(3).result()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert failure.value.errno == errno.EFBIG and steps_of("failing") == [1]
        assert_same(ckpt.store.load(ckpt.save(4).result())["data"], data)


def a_mirror_that_is_behind_fails_close_on_all():
    Path("no directory").touch()
    ckpt = Checkpointer("store", "behind", state={"x": torch.ones(2)}, every=1, mirror="no directory/mirror")
    ckpt.tick(1).result()
    with pytest.raises(tensorkeep.StorageError, match=r"the mirror .* is behind"):
        ckpt.close()
    assert steps_of("behind") == [1]


def a_rank_that_leaves_is_no_hang():
    for leaver in (3, 0):
        ckpt = Checkpointer("store", "leaving", state={"x": torch.ones(1)}, every="1h")
        with pytest.raises(KeyError if leaver == RANK else TensorkeepError, match=f"rank {leaver}"), ckpt:
            ckpt.tick(1)
            if leaver == RANK:
                raise KeyError(f"rank {leaver}")
            ckpt.save().result()
        assert steps_of("leaving") == []


def timed_saves_come_at_new_steps_while_gradients_accumulate():
    state = {"batch": 0}
    with Checkpointer("store", "accumulating", state={"x": state}, every="50ms", keep="all") as ckpt:
        saves = 0
        while saves < 3:
            state["batch"] += 1
            dist.barrier()
            saves += ckpt.tick(state["batch"] // 4) is not None
    assert all(ckpt.store.load(one)["x"]["batch"] == 4 * one.step for one in ckpt.store.checkpoints("accumulating"))


def late_metrics_and_an_earlier_best_rule_hold_on_all():
    with Checkpointer("store", "late", every=2, keep=tensorkeep.Keep(last=1, best=1, by="loss", mode="min")) as ckpt:
        for step, metrics in [(1, None), (2, None), (3, None), (2, None if RANK else {"loss": 0.5})]:
            ckpt.tick(step, metrics)
        assert ckpt.step == 3
    assert ckpt.store.get("late@2").metrics == {"loss": 0.5}
    with Checkpointer("store", "late") as ckpt:
        ckpt.restore()
        assert ckpt.tick(4, {"loss": 0.1}).result().step == ckpt.store.get("late@best").step == 4


def a_save_needs_no_thread():
    start = threading.Thread.start

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def interrupt(thread):
        raise KeyboardInterrupt

    def start_and_interrupt(thread):
        start(thread)
        raise KeyboardInterrupt

    with Checkpointer("store", "threads", state={"x": noise(1, 1 << 20)}, keep="all") as ckpt:
        for step, fake in enumerate([refuse, interrupt, start_and_interrupt]):
            is_interrupted = step == RANK and fake is not refuse
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(threading.Thread, "start", fake if step == RANK else start)
                with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
                    ckpt.save(step)
            ckpt.wait()
    assert steps_of("threads") == [2, 1, 0]


def an_interrupted_exchange_is_no_hang():
    from tensorkeep.ranks.gloo import Channel

    def interrupt_the_second(stock):
        calls = []

        def exchange(channel, message):
            calls.append(message)
            if len(calls) == 2:
                raise KeyboardInterrupt
            return stock(channel, message)

        return exchange

    for victim, method in [(0, "broadcast"), (2, "gather")]:
        ckpt = Checkpointer("store", "signal", state={"counter": torch.zeros(1)})
        with pytest.MonkeyPatch.context() as patch, warnings():
            if victim == RANK:
                patch.setattr(Channel, method, interrupt_the_second(getattr(Channel, method)))
            with pytest.raises(KeyboardInterrupt if victim == RANK else TensorkeepError), ckpt:
                ckpt.restore()


def ranks_wait_for_one_that_works_and_not_for_one_that_hangs():
    from tensorkeep.live.restore import Loader
    from tensorkeep.ranks import gloo

    x, load = noise(1, 5000), Loader.__call__
    with Checkpointer("far", "run", state={"x": x}) as ckpt:
        ckpt.save(1)
    x.zero_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gloo, "_TIMEOUT", timedelta(seconds=2))
        # This stands for a long pull from the mirror.
        patch.setattr(Loader, "__call__", lambda *arguments: time.sleep(0 if RANK else 3) or load(*arguments))
        dist.barrier()
        ckpt = Checkpointer("near", "run", state={"x": x}, mirror="far")
        assert ckpt.restore().step == 1
    assert_same(x, noise(1, 5000))
    for rank in (1, 2, 3) if RANK == 0 else ():
        await_file(f"gave up.{rank}")
    with pytest.raises(TensorkeepError, match="has lost contact with rank"), ckpt:
        ckpt.save(2).result()
    Path(f"gave up.{RANK}").touch()


def ranks_write_again_what_clean_up_retired():
    from tensorkeep.ranks.gloo import Channel

    data, gather, rounds = noise(8, 4 << 20), Channel.gather, []
    if RANK == 0:
        Store("retired").save(data, "old")

    def gather_and_clean_up(channel, message):
        rounds.append(reports := gather(channel, message))
        if RANK == 0 and len(rounds) == 1:
            Store("retired").remove("old")
            assert Store("retired").gc() > len(data)
        return reports

    with Checkpointer("retired", "run", state={"data": data}) as ckpt, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "gather", gather_and_clean_up)
        assert ckpt.save().result().added > len(data) and len(rounds) == 2
    assert_same(ckpt.store.load("run")["data"], data)


def a_rank_is_killed_during_a_save():
    """The last of its launch."""
    from tensorkeep.ranks.gloo import Channel

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    data = noise(1, 4 << 20)
    ckpt = Checkpointer("killed", "run", state={"data": data}, every=1, keep=Keep(last=1))
    with pytest.raises(TensorkeepError, match="lost contact with rank 2"), ckpt:
        ckpt.tick(1).result()
        if RANK == 2:
            # Its packs are durable by then.
            Channel.gather = lambda *_: die()
        data.copy_(noise(2, len(data)))
        ckpt.tick(2)
        ckpt.wait()


SCENARIOS = [
    idle_ticks_wait_for_nobody,
    a_signal_to_one_rank_stops_all,
    all_follow_one_timer,
    the_metric_of_rank_0_counts,
    damage_to_one_rank_makes_all_fall_back,
    a_mismatch_on_one_rank_changes_none,
    unlike_ranks_are_refused,
    a_failure_on_one_rank_is_that_of_all,
    a_mirror_that_is_behind_fails_close_on_all,
    a_rank_that_leaves_is_no_hang,
    timed_saves_come_at_new_steps_while_gradients_accumulate,
    late_metrics_and_an_earlier_best_rule_hold_on_all,
    a_save_needs_no_thread,
    an_interrupted_exchange_is_no_hang,
    ranks_wait_for_one_that_works_and_not_for_one_that_hangs,
    ranks_write_again_what_clean_up_retired,
]

"""Kills, crowds and forks. Each runs in a new Python, which forks quickly since it has not imported torch."""

import pytest
from soak import share

pytestmark = pytest.mark.timeout(share(300, 3600))

PRELUDE = """
    import itertools, logging, os, random, signal, sys, threading, time, traceback
    import numpy as np
    import tensorkeep

    class Fatal(logging.Handler):
        def emit(self, record):
            print(record.getMessage(), file=sys.stderr)
            os._exit(1)

    logging.getLogger("tensorkeep").addHandler(Fatal(logging.WARNING))

    def state_at(step, size=50_000):
        own, shared = np.random.default_rng(step), np.random.default_rng(step % 3)
        return {"own": own.standard_normal(size, np.float32), "shared": shared.standard_normal(size)}

    def fork(work, *arguments):
        if child := os.fork():
            return child
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def all_succeed(children):
        return [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
"""


def test_kills_during_saves(python):
    done = python(
        PRELUDE,
        f"""
        def train(pipe, background):
            state = {{}}
            options = {{"background": background, "keep": tensorkeep.Keep(last=1)}}
            ckpt = tensorkeep.Checkpointer("store", "run", state={{"state": state}}, **options)
            ckpt.restore()
            for step in itertools.count(ckpt.step + 1):
                state |= state_at(step)
                os.write(pipe, b"begin\\n")
                ckpt.save(step).result()
                os.write(pipe, b"%d\\n" % step)

        random.seed(0)
        acknowledged = kills = 0
        while kills < {share(25, 1000)} or not acknowledged:
            reading, writing = os.pipe()
            child = fork(train, writing, kills % 2)
            os.close(writing)
            with open(reading) as pipe:
                lines = [pipe.readline()]
                time.sleep(random.expovariate(1 / (0.02 if acknowledged else 0.02 * (kills + 1))))
                os.kill(child, signal.SIGKILL)
                lines += pipe.readlines()
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            kills += lines[-1] == "begin\\n"
            acknowledged = max([acknowledged, *(int(line) for line in lines if line != "begin\\n")])
            store = tensorkeep.Store("store")
            held = store.checkpoints()
            assert (held[0].step if held else 0) >= acknowledged
            for checkpoint in held:
                np.testing.assert_equal(store.load(checkpoint)["state"], state_at(checkpoint.step))
        store.gc()
        assert store.verify().ok and acknowledged > 0
        assert len(os.listdir("store/manifests")) == len(held)
        assert not any("." in name for name in os.listdir("store/packs"))
        print(kills, "kills during a save, over", acknowledged, "steps")
        """,
        timeout=share(200, 3000),
    )
    print(done.stdout)


def test_32_processes_save_while_gc_loops(python):
    steps = share(3, 30)
    done = python(
        PRELUDE,
        f"""
        def train(run):
            state = {{}}
            with tensorkeep.Checkpointer("store", run, state={{"state": state}}, keep=tensorkeep.Keep(last=1)) as ckpt:
                for step in range(1, {steps} + 1):
                    state |= state_at(step, 5_000) | {{"run": np.frombuffer(run.encode() * 500, np.uint8)}}
                    ckpt.save(step).result()

        def collect():
            while not os.path.exists("enough"):
                store.gc()

        store, runs = tensorkeep.Store("store"), [f"run {{number}}" for number in range(32)]
        store.save(0, "first")
        collector, started = fork(collect), time.monotonic()
        all_saved = all_succeed([fork(train, run) for run in runs])
        open("enough", "w").close()
        assert all_succeed([collector]) and all_saved and store.verify().ok
        for run in runs:
            np.testing.assert_equal(store.load(run)["state"]["own"], state_at({steps}, 5_000)["own"])
        print(32 * {steps}, "saves beside gc in", round(time.monotonic() - started), "s")
        """,
        timeout=share(200, 3000),
    )
    print(done.stdout)


def test_a_storm_of_forks(python):
    python(
        PRELUDE,
        f"""
        def train():
            state = {{}}
            with tensorkeep.Checkpointer(store, "run", state={{"state": state}}) as ckpt:
                while not enough.is_set():
                    state |= state_at(ckpt.step + 1)
                    saves.append(ckpt.save(ckpt.step + 1))

        def in_child(number):
            signal.alarm(60)
            np.testing.assert_equal(store.load("first"), state_at(0))
            if number % 4 == 0:
                store.save(number, "children")

        store, enough, saves = tensorkeep.Store("store"), threading.Event(), []
        store.save(state_at(0), "first")
        store.load("first")
        trainer = threading.Thread(target=train)
        trainer.start()
        while len(saves) < 2:
            time.sleep(0.01)
        count = {share(48, 2000)}
        waves = (range(first, first + 8) for first in range(0, count, 8))
        worked = all(all_succeed([fork(in_child, number) for number in wave]) for wave in waves)
        enough.set()
        trainer.join()
        assert worked and store.verify().ok
        assert store.checkpoints("run", dropped=True) == [save.result() for save in reversed(saves)]
        assert sorted(map(store.load, store.checkpoints("children"))) == list(range(0, count, 4))
        """,
        timeout=share(200, 3000),
    )

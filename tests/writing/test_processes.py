"""Saves among threads, signals, forks and exits. A stalled disk fixes the order of events; a hang is the failure."""

import pytest
from soak import share

in_background = pytest.mark.parametrize("way", ["background"])
with_store = pytest.mark.parametrize("way", ["store"])


def test_other_threads_run_during_a_save_and_a_load(script):
    script("""
        events = []
        on_stall(lambda: events.append("thread"))
        save(1)
        events.append("saved")
        on_stall(lambda: events.append("thread"))
        store.load("run")
        assert events == ["thread", "saved", "thread"]
    """)


CTRL_C = """
        def ctrl_c():
            os.kill(os.getpid(), signal.SIGINT)
            # Signals are looked for only now and then, and a stalled call cannot look.
            time.sleep(0.2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.parametrize("way", ["store", "blocking"])
def test_ctrl_c_stops_a_save(script):
    script(f"""{CTRL_C}
        save(1)
        on_stall(ctrl_c)
        with raises(KeyboardInterrupt):
            save(2, 100_000_000)
        assert latest_step() == 1 and not litter()
        save(2)
        assert latest_step() == 2
    """)


@with_store
def test_ctrl_c_stops_a_load(script):
    script(f"""{CTRL_C}
        save(1, 200_000_000)
        before = bytes_passed()
        on_stall(ctrl_c)
        with raises(KeyboardInterrupt):
            store.load("run")
        assert bytes_passed() - before < 200_000_000
        assert latest_step() == 1
    """)


@in_background
def test_ctrl_c_stops_a_wait_and_the_save_goes_on(script):
    script("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ckpt = checkpointer()
        inject(room=100_000, stall=1)
        result = begin_save(1)
        for wait in (ckpt.wait, result):
            with raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
        with raises(TimeoutError):
            result(timeout=0.01)
        inject(stall=0)
        assert result().step == latest_step() == 1
    """)


LEAVE_DURING_A_SAVE = """
        def train():
            checkpointer()
            on_stall(lambda: time.sleep(0.5))
            begin_save(1)
"""


@in_background
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1)])
def test_interpreter_exit_waits_for_the_save(script, store, ending, status):
    script(f"{LEAVE_DURING_A_SAVE}\n        train(); {ending}", status=status)
    assert store.get("run").step == 1


@in_background
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_waits_for_the_save(script, method):
    script(f"""{LEAVE_DURING_A_SAVE}
        if __name__ == "__main__":
            import multiprocessing
            child = multiprocessing.get_context({method!r}).Process(target=train)
            child.start()
            child.join()
            assert child.exitcode == 0 and latest_step() == 1
    """)


def test_a_process_is_forked_during_a_save(script):
    script("""
        save(1)
        inject(room=100_000, stall=1)
        saver = threading.Thread(target=save, args=[2])
        saver.start()
        wait_for_stall()
        if not (child := os.fork()):
            inject(stall=0)
            assert store.load(store.save([store.get("run").step], "child")) == [1]
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        inject(stall=0)
        saver.join()
        assert [saved.step for saved in store.checkpoints("run", dropped=True)] == [2, 1] and latest_step() == 2
        assert all(attempt.status == "running" for attempt in store.run("run").attempts)
    """)


@in_background
def test_loader_workers_are_forked_during_a_save(script):
    script("""
        from torch.utils.data import DataLoader
        checkpointer()
        inject(room=100_000, stall=1)
        result = begin_save(1)
        wait_for_stall()
        loader = DataLoader(
            range(6), None, num_workers=2, multiprocessing_context="fork", worker_init_fn=lambda _: inject(stall=0)
        )
        assert list(loader) == list(loader) == list(range(6))
        inject(stall=0)
        assert [result()] == store.checkpoints(dropped=True) and latest_step() == 1
    """)


def test_hundreds_of_saves(script):
    count = share(300, 2000)
    done = script(f"""
        def usage():
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return np.array([len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), resident])

        for step in range({count}):
            save(step, 400_000)
            if step == 99:
                before = usage()
        files, threads, memory = usage() - before
        # One leaked state for each save would be 80 MB. Clean-up may be at work, with a few files and threads.
        assert files < 20 and threads < 20 and memory < 30e6, (files, threads, memory)
        assert latest_step() == {count} - 1
        print({count}, "saves: files, threads and bytes grew by", files, threads, memory)
    """)
    print(done.stdout)

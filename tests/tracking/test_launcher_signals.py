import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import termios

import pytest

FORWARDED = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]

ECHO = f"""
import os, signal
os.setpgid(0, 0)  # Out of the terminal's reach, so whatever arrives was forwarded.
signals = {[int(one) for one in FORWARDED]}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while (number := signal.sigwait(signals)) != signal.SIGTERM:
    print(int(number), flush=True)
"""


@pytest.fixture
def start(launcher):
    with contextlib.ExitStack() as stack:

        def begin(code, **options):
            command = [*launcher, "--name", "run", sys.executable, "-S", "-c", code]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n"
            return process

        yield begin


def test_signals_are_forwarded(start, store):
    process = start(ECHO)
    for number in FORWARDED[:-1]:
        process.send_signal(number)
        assert int(process.stdout.readline()) == number
    process.terminate()
    assert (process.wait(), store.run("run").status) == (0, "finished")


def test_ctrl_c_is_not_sent_again(start):
    keyboard, terminal = os.openpty()
    process = start(ECHO, stdin=terminal, start_new_session=True, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY))
    os.write(keyboard, b"\x03")
    assert os.read(keyboard, 2) == b"^C"
    process.send_signal(signal.SIGUSR1)
    assert int(process.stdout.readline()) == signal.SIGUSR1
    process.terminate()
    assert process.wait() == 0
    os.close(keyboard)
    os.close(terminal)


def test_death_by_a_signal_is_passed_on(start, store):
    process = start("import signal; print('ready', flush=True); signal.pause()")
    process.terminate()
    assert (process.wait(), store.run("run").status) == (-signal.SIGTERM, "failed")


def test_ignored_signal_stays_ignored(start):
    code = "import signal; print('ready'); print(signal.getsignal(signal.SIGHUP).name)"
    process = start(code, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert (process.stdout.read(), process.wait()) == ("SIG_IGN\n", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can")
def test_command_does_not_outlive_a_killed_launcher(start, tmp_path):
    code = "import time; print('ready', flush=True); time.sleep(60); print('survived')"
    process = start(code, env=os.environ | {"TMPDIR": str(tmp_path)})
    process.kill()
    assert process.stdout.read() == ""

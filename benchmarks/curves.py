"""What logging a point costs, and how soon a server has the curves of 100 runs, beside TensorBoard and trackio."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tables import print_table

import tensorkeep

RUNS = [f"run-{number}" for number in range(100)]
LOGGED = 20_000
SHORT, LONG = 10_000, 1_000_000

# The peers get shorter runs than ours, since a million points for each would take them gigabytes and many minutes.
OF_TENSORBOARD, OF_TRACKIO = 100_000, 10_000

# A browser sends so many requests to one server at once.
CONNECTIONS = 6

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}


def losses(count, seed=0):
    noise = np.random.default_rng(seed).lognormal(sigma=0.2, size=count)
    return (noise * 10 / np.log(np.arange(count) + 3)).astype("float32").tolist()


def log_with_tensorkeep(directory, values, run="run"):
    with tensorkeep.Checkpointer(directory, run, rng=False) as ckpt:
        start = time.perf_counter()
        for step, value in enumerate(values):
            ckpt.log({"loss": value}, step)
        ckpt.wait()
        return time.perf_counter() - start


def tick_with_tensorkeep(directory, values):
    with tensorkeep.Checkpointer(directory, "run", rng=False) as ckpt:
        start = time.perf_counter()
        for step, value in enumerate(values):
            ckpt.tick(step, {"loss": value})
        ckpt.wait()
        return time.perf_counter() - start


def log_json_lines(directory, values):
    directory.mkdir()
    with open(directory / "log.jsonl", "w") as file:
        start = time.perf_counter()
        for step, value in enumerate(values):
            file.write(json.dumps({"step": step, "loss": value, "time": time.time()}) + "\n")
        file.flush()
        return time.perf_counter() - start


def log_with_tensorboard(directory, values):
    # With TensorFlow installed, the writer would import it.
    sys.modules.setdefault("tensorflow", None)
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory) as writer:
        start = time.perf_counter()
        for step, value in enumerate(values):
            writer.add_scalar("loss", value, step)
        writer.flush()
        return time.perf_counter() - start


def log_with_trackio(directory, values):
    """Its queue is not waited for."""
    import trackio

    with contextlib.redirect_stdout(None):
        quiet = {"auto_log_gpu": False, "auto_log_cpu": False, "capture_console": False, "embed": False}
        run = trackio.init(directory.name, **quiet)
        start = time.perf_counter()
        for step, value in enumerate(values):
            run.log({"loss": value}, step)
        seconds = time.perf_counter() - start
        trackio.finish()
    return seconds


def logging(work, rounds):
    loggers = {
        "`log`": log_with_tensorkeep,
        "`tick` with the metric": tick_with_tensorkeep,
        "a JSON line": log_json_lines,
        "TensorBoard": log_with_tensorboard,
        "trackio": log_with_trackio,
    }
    values, times = losses(LOGGED), {name: [] for name in loggers}
    for number in range(rounds):
        for position, (name, log) in enumerate(loggers.items()):
            times[name].append(log(work / f"logged-{number}-{position}", values) / LOGGED * 1e6)
    each = {name: statistics.median(one) for name, one in times.items()}
    print_table(["", "µs for a point"], [[name, f"{one:.2f}"] for name, one in each.items()])
    yield "`log` / the faster peer", each["`log`"] / min(each["TensorBoard"], each["trackio"]), 0.1
    yield "`log` / a JSON line", each["`log`"] / each["a JSON line"], 1


def bytes_for_a_point(work):
    """Steps of a real training take uneven times, which cost more to store than those of a bare loop."""
    with tensorkeep.Checkpointer(work / "size", "run", rng=False) as ckpt:
        times = time.time() + np.random.default_rng(0).normal(0.25, 0.02, 100_000).cumsum()
        for step, (value, when) in enumerate(zip(losses(len(times)), times, strict=True)):
            ckpt._points.recorder.log_at({"loss": value}, step, when)
    return sum(file.stat().st_size for file in work.glob("size/history/*/*")) / len(times)


def write_runs(work):
    from trackio.sqlite_storage import SQLiteStorage

    for count in (SHORT, LONG):
        values = losses(count)
        for run in RUNS:
            log_with_tensorkeep(work / f"store-{count}", values, run)
    log_with_tensorboard(work / "events" / RUNS[0], losses(OF_TENSORBOARD))
    [events] = (work / "events" / RUNS[0]).iterdir()
    for run in RUNS[1:]:
        (work / "events" / run).mkdir()
        (work / "events" / run / events.name).hardlink_to(events)
    for run in RUNS:
        SQLiteStorage.bulk_log("runs", run, [{"loss": value} for value in losses(OF_TRACKIO)], range(OF_TRACKIO))


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()


def in_parallel(requests):
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(lambda request: fetch(*request), requests))


def batches():
    return [RUNS[first : first + 25] for first in range(0, len(RUNS), 25)]


def ask_tensorkeep(url):
    """What the page asks for: its list of runs, and then 400 buckets for each."""
    fetch(f"{url}/curves")
    answers = in_parallel([f"{url}/points?metric=loss&buckets=400&run={'&run='.join(runs)}"] for runs in batches())
    return lambda: [run["line"][-1][1] for answer in answers for run in json.loads(answer)["runs"]]


def ask_tensorboard(url):
    answers = in_parallel([f"{url}/data/plugin/scalars/scalars?tag=loss&run={run}"] for run in RUNS)
    return lambda: [json.loads(answer)[-1][1] for answer in answers]


def ask_trackio(url):
    bodies = [{"project": "runs", "runs": [{"run": run} for run in runs], "scalar_only": True} for runs in batches()]
    answers = in_parallel([f"{url}/api/get_logs_batch", body] for body in bodies)
    return lambda: [run["logs"][-1]["step"] for answer in answers for run in json.loads(answer)["data"]]


def serve(command, ask, count, waits_for_output=False):
    """Seconds from the launch until every curve has come whole, and for asking again. Parsing them is not counted."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    start, output = time.perf_counter(), subprocess.PIPE if waits_for_output else subprocess.DEVNULL
    command = [sys.executable, "-u", *map(str, command), str(port)]
    with subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as server:
        try:
            if waits_for_output:
                server.stdout.readline()
            while server.poll() is None:
                with contextlib.suppress(OSError, IndexError):
                    last_steps, first = ask(f"http://127.0.0.1:{port}"), time.perf_counter() - start
                    if last_steps() == [count - 1] * len(RUNS):
                        start = time.perf_counter()
                        ask(f"http://127.0.0.1:{port}")
                        return first, time.perf_counter() - start
                time.sleep(min(1, 0.02 * (time.perf_counter() - start)))
            raise RuntimeError(f"{command} has ended")
        finally:
            server.terminate()


def drawing(work, rounds):
    def ours(count):
        return ["-m", "tensorkeep", "--store", work / f"store-{count}", "ui", "--port"], ask_tensorkeep, count

    tensorboard = "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import run_main; run_main()"
    trackio = (
        "import sys, trackio; trackio.show(host='127.0.0.1', share=False, open_browser=False, block_thread=True, "
        "mcp_server=False, server_port=int(sys.argv[1]))"
    )
    options = ["--logdir", work / "events", "--load_fast=true", "--host=127.0.0.1", "--port"]
    servers = {
        "tensorkeep, short": ours(SHORT),
        "tensorkeep": ours(LONG),
        "TensorBoard": (["-c", tensorboard, *options], ask_tensorboard, OF_TENSORBOARD),
        # It checks on itself before it prints its address, and exits if our requests delay the answer.
        "trackio": (["-c", trackio], ask_trackio, OF_TRACKIO, True),
    }
    measured = [{name: serve(*server) for name, server in servers.items()} for _ in range(rounds)]
    times = {name: np.median([one[name] for one in measured], axis=0) for name in servers}
    rows = [[name, f"{servers[name][2]:,}", *(f"{one:.3f}" for one in both)] for name, both in times.items()]
    print_table(["100 runs", "Points in each", "From the launch, s", "Again, s"], rows)
    for case, when in enumerate(["from the launch", "again"]):
        long, faster = times["tensorkeep"][case], min(times["TensorBoard"][case], times["trackio"][case])
        yield f"curves {when}: a million points / the faster peer", long / faster, 0.1
        yield f"curves {when}: a million points / our {SHORT:,}", long / times["tensorkeep, short"][case], 2


def checks(directory, rounds):
    os.environ |= OFFLINE | {"TRACKIO_DIR": str(directory / "trackio")}
    yield from logging(directory, rounds)
    yield "bytes for a float32 point", bytes_for_a_point(directory), 6
    write_runs(directory)
    yield from drawing(directory, rounds)

"""How long the pages of `tensorkeep ui` take in a store of 100,000 checkpoints, half of them in one run."""

import math
import os
import random
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import msgpack
import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

import tensorkeep

PER_RUN = 100
PER_ENTRY = 1000

# The most milliseconds for each.
PAGES = {
    "the runs": ("/", 100),
    "a short run": ("/run?name=run-7", 100),
    "the long run": ("/run?name=long", 500),
    "a checkpoint of the long run": ("/checkpoint?ref=long", 200),
    "the lineage of the long run": ("/lineage?ref=long@1", 500),
    "the lineage of the store": ("/lineage", 500),
    "a check for changes": ("/revision", 20),
}


def build(store, count):
    """Writes copies of one real commit straight into the log, since so many durable saves would take many minutes.

    They share one pack. Each has a name of its own for the one manifest.
    """
    first = tensorkeep.Store(store).save({"weight": np.arange(1000.0)}, "base")
    (log,) = (store / "log").iterdir()
    sealed = max(log.iterdir()).read_bytes()
    entry = msgpack.unpackb(zstandard.decompress(sealed[13:-8]) if sealed[12] else sealed[13:-8])
    commit = entry["changes"][-1]["commit"]
    record, (manifest,) = commit["record"], commit["manifests"]
    content = (store / "manifests" / manifest["name"].hex()).read_bytes()
    parent = bytes.fromhex(first.id)

    def copy(index):
        nonlocal parent
        is_long = index < count // 2
        run, place = ("long", index) if is_long else (f"run-{(index - count // 2) // PER_RUN}", index % PER_RUN)
        metrics = {"loss": 1 / math.log(place + 2) + random.random() / 50, "lr": 1e-3 * (1 - place / count)}
        details = {"step": place + 1, "metrics": metrics, "parents": [parent if is_long else record["id"]]}
        parent, name = os.urandom(16), os.urandom(16)
        (store / "manifests" / name.hex()).write_bytes(content)
        own = {"id": parent, "run": run, "place": place, "created": record["created"] + index + 1}
        own["details"] = record["details"] | details
        return {"commit": commit | {"record": record | own, "manifests": [manifest | {"name": name}]}}

    for number, start in enumerate(range(0, count, PER_ENTRY), entry["number"] + 1):
        changes = [copy(index) for index in range(start, min(count, start + PER_ENTRY))]
        sealed = sealed[:12] + b"\0" + msgpack.packb({"number": number, "id": os.urandom(16), "changes": changes})
        (log / f"{number:012}").write_bytes(sealed + struct.pack("<Q", xxh3_64_intdigest(sealed)))
    # A last entry of the usual size, since every look at the store reads that one again.
    tensorkeep.Store(store).pin(first)


def fetch(url):
    """Milliseconds until the page is whole."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    while b"data-working" in opener.open(url).read():
        pass
    return 1000 * (time.perf_counter() - start)


def checks(directory, rounds, count=100_000):
    with tempfile.TemporaryDirectory(dir=directory) as work:
        build(Path(work, "store"), count)
        command = [sys.executable, "-m", "tensorkeep", "--store", Path(work, "store"), "ui", "--port", "0"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1].rstrip("/")
                yield f"`ui` at {count:,} checkpoints: ms to start", 1000 * (time.perf_counter() - start), 2000
                for page, (path, most) in PAGES.items():
                    yield f"`ui`: ms for {page}", statistics.median(fetch(url + path) for _ in range(rounds)), most
                yield "`ui`: ms to measure the storage", fetch(url + "/storage"), 5000
            finally:
                server.kill()

"""The real command as a server on 127.0.0.1, and a store with something of every kind in it."""

import contextlib
import http.client
import re
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import numpy as np

import tensorkeep

# Markup, both quotes, a backslash, a shell's and a URL's signs, and a mark that reverses what follows.
AWKWARD = "<img src=x onerror=alert(1)>\"'\\ $(x) &amp; #?%é\u202e"


class Server:
    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert line, process.stderr.read()
        self.link = re.search(r"http://127\.0\.0\.1:\S+", line)[0]
        self.port = urlsplit(self.link).port

    def url(self, path, **query):
        return f"http://127.0.0.1:{self.port}{path}?{urlencode(query)}"

    def get(self, path, method="GET", headers=(), **query):
        """The response, with its bytes as `body`. Redirects are not followed."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, f"{path}?{urlencode(query)}", headers=dict(headers))
            response = connection.getresponse()
            response.body = response.read()
            return response


def command(store, *options):
    return [sys.executable, "-m", "tensorkeep", "--store", store, "ui", *options]


@contextlib.contextmanager
def serving(store, *options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(store, "--port", "0", *options), **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


def flip_a_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.unlink()
    path.write_bytes(data)


def fill(directory):
    """`base` resumes at 30, is best at 20 and damaged at 50. `tuned` starts from its best, and moves two layers."""
    store = tensorkeep.Store(directory / "store")
    weights = {f"h.{layer}.weight": np.ones((20, 10), np.float32) for layer in range(3)}
    keep = tensorkeep.Keep(last=2, best=1, by="loss", mode="min")
    options = {"state": {"model": weights}, "rng": False, "background": False}
    for losses in ({10: 3.0, 20: 0.5, 30: 2.0}, {40: float("nan"), 50: 1.5, 60: 1.0}):
        config = {"optimizer": {"lr": 0.25}}
        with tensorkeep.Checkpointer(directory / "store", "base", keep=keep, config=config, **options) as ckpt:
            ckpt.restore()
            for step, loss in losses.items():
                packs = set(directory.glob("store/packs/*"))
                for array in weights.values():
                    array[...] = step
                ckpt.save(step, metrics={"loss": loss}).result()
                if step == 50:
                    (doomed,) = set(directory.glob("store/packs/*")) - packs
    flip_a_bit(doomed, 12)
    assert [checkpoint.step for checkpoint in store.verify().damaged] == [50]

    with tensorkeep.Checkpointer(directory / "store", "tuned", tags=["small"], **options) as ckpt:
        ckpt.restore(start_from="base@best", only=["model"])
        weights["h.1.weight"] *= 1.01
        weights["h.2.weight"] *= 1.5
        ckpt.save(5)
    store.register("base@best", "chat")
    store.alias(store.register("tuned", "chat"), "prod")

    files = directory / "files"
    (files / "deep").mkdir(parents=True)
    (files / f"{AWKWARD}.txt").write_bytes(b"<script>alert(1)</script>")
    (files / "deep" / "noise.bin").write_bytes(np.random.default_rng(0).bytes(700_000))
    (files / "empty").touch()
    store.import_path(files, "..")

    with tensorkeep.Checkpointer(
        directory / "store", AWKWARD, tags=[AWKWARD], config={AWKWARD: AWKWARD}, labels={AWKWARD: 1}, **options
    ) as ckpt:
        ckpt.restore(start_from="tuned", only=["model"])
        extras = {AWKWARD: np.arange(3), "text": AWKWARD}
        awkward = ckpt.save(1, name=AWKWARD, metrics={AWKWARD: 1.0}, extras=extras).result()
    store.annotate(awkward, note=AWKWARD)
    store.alias(store.register(awkward, AWKWARD), AWKWARD)
    return store

"""The real command as a server on 127.0.0.1, and a store with something of every kind in it."""

import contextlib
import http.client
import http.server
import json
import re
import subprocess
import sys
import threading
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
from playwright.sync_api import expect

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


@contextlib.contextmanager
def proxying(server, prefix, strips):
    """Gives the address of a proxy that serves nothing but `server`, under `prefix`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            path, _, query = self.path.removeprefix(prefix if strips else "").partition("?")
            response = server.get(path, headers=self.headers, **dict(parse_qsl(query)))
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}/"
        finally:
            proxy.shutdown()


def checkpointer(store, run, **options):
    state = {"model": {"weights": np.ones(4)}}
    return tensorkeep.Checkpointer(store, run, state=state, rng=False, background=False, **options)


def points(server, run, metric, **query):
    return json.loads(server.get("/points", run=run, metric=metric, **query).body)["runs"][0]


def drawn(plot):
    """The texts on its canvas, once it has all its points."""
    expect(plot.locator(".canvas")).to_have_attribute("aria-busy", "false")
    return plot.locator(".uplot canvas").evaluate("canvas => canvas.texts")


def drag(page, plot, start, end):
    """From and to a share of its width."""
    box = plot.locator(".canvas").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 100)
    page.mouse.up()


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

"""URLs as sources, against a server of the test's own."""

import base64
import contextlib
import hashlib
import os
import shutil
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

import tensorkeep


def weights(value):
    return save({"w": torch.full((5000,), float(value))})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        if body := self.do_HEAD():
            self.wfile.write(body[: self.server.cuts.pop(0) if self.server.cuts else None])

    def do_HEAD(self):
        server = self.server
        body = server.files.get(self.path, 404)
        if isinstance(body, int | str):
            self.send_response(302 if isinstance(body, str) else body)
            self.send_header("Location", body)
            return self.end_headers()
        tag = f'"{hashlib.sha256(body).hexdigest()}"'
        start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == tag else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        if server.has_tags:
            self.send_header("ETag", tag)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        return body[start:]

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None):
    """`files` holds bytes, a status or a redirect for each path. `cuts` are how many bytes the next answers get."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cuts, server.requests, server.has_tags = {"/a": weights(1)}, [], [], True
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


def test_a_url_is_downloaded_once_for_every_use(store, server):
    server.files |= {"/my%20model-7.safetensors": "/a"}
    url, weight = f"{server.url}/my model-7.safetensors", torch.zeros(5000)
    [imported] = store.import_path(url, "base")
    with tensorkeep.Checkpointer(store, "run", state={"w": weight}) as ckpt:
        assert ckpt.restore(url).checkpoint == imported
    assert (imported.step, imported.name, weight[0], len(server.requests)) == (7, "my model-7", 1, 2)
    assert store.export(url, "out.safetensors").read_bytes() == weights(1)


def test_urls_that_differ_anywhere_are_different_files(store, server):
    server.files = {"/a?v=1": weights(1), "/a?v=2": weights(2), "/b/a?v=1": weights(3)}
    assert [store.load(server.url + path)["w"][0] for path in server.files] == [1, 2, 3]


def test_a_broken_download_goes_on_where_it_stopped(store, server):
    server.files["/moved"], server.cuts = "/a", [1000] * 5
    assert store.export(f"{server.url}/moved", "out").read_bytes() == weights(1)
    assert [request["Range"] for request in server.requests[3::2]] == [f"bytes={n}000-" for n in range(1, 6)]


@pytest.mark.parametrize(("value", "has_tags"), [(1, True), (2, True), (2, False)])
def test_a_later_call_resumes_only_the_same_version(store, server, value, has_tags):
    server.cuts, server.has_tags = [9000, 0, 0, 0], has_tags
    with pytest.raises(tensorkeep.StorageError, match="cannot download"):
        store.load(f"{server.url}/a")
    server.files["/a"] = weights(value)
    assert store.export(f"{server.url}/a", "out").read_bytes() == weights(value)
    assert server.requests[-1]["Range"] == ("bytes=9000-" if has_tags else None)


def test_a_hash_is_checked_on_every_use(store, server):
    url = f"{server.url}/a#sha256={hashlib.sha256(weights(2)).hexdigest().upper()}"
    with pytest.raises(tensorkeep.Damaged, match="SHA-256"):
        store.load(url)
    server.files["/a"] = weights(2)
    assert store.load(url)["w"][0] == 2
    [cached] = Path("cache/downloads").glob("*.file")
    cached.write_bytes(weights(3))
    assert store.load(url)["w"][0] == 2
    for fragment in ("sha256=abc", "md5=" + "0" * 32):
        with pytest.raises(tensorkeep.TensorkeepError, match="cannot be checked"):
            store.load(f"{server.url}/a#{fragment}")


def test_an_error_page_is_named_and_not_kept(store, server):
    server.files["/a"] = b"<!doctype html><title>Sign in</title>"
    with pytest.raises(tensorkeep.Damaged, match="HTML"):
        store.load(f"{server.url}/a")
    server.files["/a"] = weights(1)
    assert store.load(f"{server.url}/a")["w"][0] == 1


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (404, tensorkeep.NotFound),
        (403, tensorkeep.StorageError),
        (503, tensorkeep.StorageError),
        ("/a?t=hunter2", OSError),
    ],
)
def test_failures_are_no_damage_and_give_no_secret_away(store, server, answer, error):
    server.files["/a?t=hunter2"] = answer
    with pytest.raises(error) as caught:
        store.load(server.url.replace("//", "//me:hunter2@") + "/a?t=hunter2")
    assert f"{server.url}/a" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_secrets_are_sent_but_never_stored(store, server, contents, tmp_path, monkeypatch):
    server.files["/a?t=hunter2"] = weights(1)
    url = server.url.replace("//", "//me:hunter2@") + "/a?t=hunter2"
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--init", url])
    with tensorkeep.Checkpointer(store, "run", state={"w": torch.zeros(5000)}) as ckpt:
        assert ckpt.restore(url).checkpoint.path == f"{server.url}/a"
    assert server.requests[0]["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert "hunter2" not in repr(contents(tmp_path)) + repr(store.run("run").attempts)


def test_the_cache_drops_what_was_used_least_recently(store, server, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "50kB")
    server.files = {f"/{value}": weights(value) for value in range(3)}
    for value in (0, 1, 0, 2, 0):
        assert store.load(f"{server.url}/{value}")["w"][0] == value
    assert len(server.requests) == 3
    assert {path.read_bytes() for path in Path("cache/downloads").glob("*.file")} == {weights(0), weights(2)}

    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "0")
    Path("cache/downloads/mine.txt").write_text("stays")
    assert store.load(f"{server.url}/1")["w"][0] == 1
    assert {path.read_bytes() for path in Path("cache/downloads").iterdir()} == {weights(1), b"", b"stays"}


def test_processes_share_one_download(server):
    command = [sys.executable, "-m", "tensorkeep", "export", f"{server.url}/a"]
    processes = [subprocess.Popen([*command, f"out{number}"]) for number in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert [path.read_bytes() for path in Path().glob("out*")] == [weights(1)] * 4
    assert len(server.requests) == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_https_trusts_only_known_certificates(store, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(f"{make} {extensions}".split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with serving(context) as server:
        with pytest.raises(tensorkeep.StorageError, match="certificate"):
            store.load(f"{server.url}/a")
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        assert store.load(f"{server.url}/a")["w"][0] == 1


def test_a_file_that_changed_on_the_server_is_downloaded_again(store, server):
    for value in (1, 1, 2, 2):
        server.files["/a"] = weights(value)
        assert store.load(f"{server.url}/a")["w"][0] == value
    assert len(server.requests) == 2


def test_an_old_copy_that_cannot_be_checked_is_used_with_a_warning(store, server, caplog):
    url = f"{server.url}/a"
    store.load(url)
    server.files["/a"] = 503
    assert store.load(url)["w"][0] == 1
    assert not caplog.text
    [cached] = Path("cache/downloads").glob("*.file")
    os.utime(cached, (0, 0))
    assert store.load(url)["w"][0] == 1
    assert "cannot tell whether" in caplog.text


def test_tracking_says_that_a_loaded_url_is_no_input(store, server, caplog):
    with tensorkeep.track("run", store=store):
        store.load(f"{server.url}/a")
    assert "is not recorded as an input" in caplog.text

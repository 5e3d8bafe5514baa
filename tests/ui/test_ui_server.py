"""What the server does without a browser: whom it answers, what it sends, and how it ends."""

import http.client
import io
import re
import signal
import subprocess
import tarfile
import time
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from ui_support import AWKWARD, command, flip_a_bit, serving

from tensorkeep import Checkpointer

PAGES = ["/", "/curves", "/models", "/lineage", "/compare", "/storage"]


def test_only_its_own_host_names_are_answered(site):
    for host in ["localhost", "LOCALHOST:9000", f"127.0.0.1:{site.port}", "[::1]:80"]:
        assert site.get("/", headers={"Host": host}).status == 200, host
    for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost", ""]:
        for path in ["/", "/revision", "/download", "/assets/page.js"]:
            response = site.get(path, headers={"Host": host}, ref="base")
            assert (response.status, b"--allow-host" in response.body) == (403, True), host


def test_a_point_of_a_finished_run_changes_the_revision(store):
    with Checkpointer(store, "run") as ckpt:
        ckpt.log({"loss": 1})
    with serving(store.location) as server:
        before, deadline = server.get("/revision").body, time.monotonic() + 30
        ckpt.log({"test": 1})
        while server.get("/revision").body == before:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_token_is_needed_everywhere_and_leaves_the_address(site):
    with serving(site.directory / "store", "--token", "--allow-host", "Box.test") as server:
        token = server.link.partition("?token=")[2]
        assert len(token) == 32
        for path in [*PAGES, "/revision", "/points", "/download", "/assets/page.js", "/nothing"]:
            assert server.get(path, ref="base").status == 401
        assert server.get("/", token=token[:-1]).status == 401
        assert server.get("/", headers={"Cookie": f"tensorkeep-{server.port}="}).status == 401
        assert server.get("/", headers={"Host": "other.test"}, token=token).status == 403

        entry = server.get("/run", token=token, name="base")
        assert (entry.status, entry.headers["Location"]) == (303, "./run?name=base")
        cookie, *attributes = entry.headers["Set-Cookie"].split("; ")
        assert "HttpOnly" in attributes
        assert server.get("/", headers={"Cookie": f"a=b; {cookie}", "Host": "box.test:80"}).status == 200
        assert server.get("/", headers={"Authorization": f"Bearer {token}"}).status == 200


def test_nothing_is_written_and_nothing_outside_the_store_is_read(site):
    def contents():
        return {path: path.read_bytes() for path in site.directory.rglob("*") if path.is_file()}

    before = contents()
    for path in [*PAGES, "/run", "/checkpoint", "/download"]:
        response = site.get(path, name="base", ref="tuned", a="base@best", b="tuned")
        assert response.status == 200
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert {site.get(path, method).status for method in ["POST", "PUT", "DELETE"]} == {405}
    assert contents() == before
    for source in [str(site.directory / "files"), site.url("/assets/page.js")]:
        for path in ["/checkpoint", "/download", "/lineage", "/compare"]:
            assert site.get(path, ref=source, a=source, b=source).status in (400, 404)


@pytest.mark.parametrize(
    ("path", "query", "status", "words"),
    [
        ("/nothing", {}, 404, "no such page"),
        ("/run", {}, 400, "lacks its name"),
        ("/run", {"name": "BASE"}, 404, "did you mean &quot;base&quot;"),
        ("/run", {"name": "base", "page": "99999999999999999999", "show": "?"}, 200, "among the best"),
        ("/checkpoint", {"ref": "base@10"}, 200, "only this record is left"),
        ("/checkpoint", {"ref": "base@50"}, 200, "found damage"),
        ("/compare", {"a": "base@10", "b": "base"}, 404, "was dropped"),
        ("/find", {"q": "base@11"}, 404, "no checkpoint at step 11"),
        ("/download", {"ref": "base@50"}, 500, "checksum"),
        ("/download", {"ref": "base", "key": "nothing"}, 404, "has no key"),
        ("/download", {"ref": "base", "as": "tar"}, 404, "holds state, not files"),
        ("/download", {"ref": "..", "file": "../files/empty"}, 404, "has no file"),
    ],
)
def test_what_cannot_be_had_says_why(site, path, query, status, words):
    response = site.get(path, **query)
    assert (response.status, words in response.body.decode()) == (status, True)


def test_state_downloads_as_export_writes_it(site, tmp_path):
    response = site.get("/download", ref="chat:prod", key="model")
    assert 'filename="tuned-5-model.safetensors"' in response.headers["Content-Disposition"]
    assert response.body == site.store.export("tuned", tmp_path / "a.safetensors", key="model").read_bytes()
    assert (safetensors.numpy.load(response.body)["h.2.weight"] == 30).all()


def test_files_download_byte_for_byte_and_their_names_stay_names(site):
    root = site.directory / "files"
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for name, data in files.items():
        response = site.get("/download", ref="..", file=name)
        assert (response.body, response.headers["Content-Length"]) == (data, str(len(data)))
        assert response.headers["Content-Type"] == "application/octet-stream"
    with tarfile.open(fileobj=io.BytesIO(site.get("/download", ref="..", **{"as": "tar"}).body)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == files

    for query in [{"ref": "..", "file": f"{AWKWARD}.txt"}, {"ref": AWKWARD}]:
        header = site.get("/download", **query).headers["Content-Disposition"]
        name = unquote(re.fullmatch(r"attachment; filename=\"[\w.-]+\"; filename\*=UTF-8''([\w%]+)", header)[1])
        assert "é" in name and not set(name) & set("/\\\u202e")


def test_damage_in_the_middle_of_a_download_breaks_it(store, tmp_path):
    noise = np.random.default_rng(0).bytes(1000)
    (tmp_path / "large").write_bytes(bytes(17 << 20) + noise)
    store.import_path(tmp_path / "large", "run")
    (pack,) = (path for path in tmp_path.glob("store/packs/*") if noise in path.read_bytes())
    flip_a_bit(pack, pack.read_bytes().index(noise))
    with serving(tmp_path / "store") as server:
        for query in [{"file": "large"}, {"as": "tar"}]:
            with pytest.raises(http.client.IncompleteRead):
                server.get("/download", ref="run", **query)


def test_ctrl_c_ends_it_quietly_and_no_store_is_made(tmp_path):
    with serving(tmp_path / "store") as server:
        assert [server.get(path).status for path in PAGES] == [200] * len(PAGES)
        taken = subprocess.run(command(tmp_path / "store", "--port", str(server.port)), capture_output=True, text=True)
        assert (taken.returncode, "hint: choose another --port" in taken.stderr) == (1, True)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(60), server.process.stderr.read()) == (0, "")
    assert not (tmp_path / "store").exists()

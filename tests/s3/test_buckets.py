"""What all three kinds of bucket have in common beyond a directory: conditions, plain files, and the page."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request

import numpy as np
import pytest
from s3_servers import Proxy
from s3_support import MIB, cli, failure_of, noise, refusal

import tensorkeep
from tensorkeep import Checkpointer, Store

in_every_cloud = pytest.mark.parametrize("cloud", ["minio", "azurite", "google"], indirect=True)


@pytest.fixture(params=["minio", *(pytest.param(one, marks=pytest.mark.ecosystem) for one in ("azurite", "google"))])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(cloud):
    with Proxy(cloud.port) as proxy:
        yield proxy


@pytest.fixture
def url(cloud, proxy, use):
    return use(cloud, proxy.endpoint)


def is_conditional(request):
    return request.headers["if-none-match"] or request.headers["x-goog-if-generation-match"]


@pytest.mark.parametrize(
    "answer", [(200, b"", {"etag": '"0"'}), refusal(501, "NotImplemented")], ids=["ignores", "lacks"]
)
@in_every_cloud
def test_a_server_without_conditions_is_caught_before_the_first_write(cloud, url, proxy, answer):
    Store(url).save(noise(0), "run")
    proxy.requests.clear()
    proxy.rule = lambda request: answer if is_conditional(request) else None
    for place in (url, cloud.new_url()):
        assert "conditional PUT" in str(failure_of(place, tensorkeep.Unsupported))
    assert all(request.path.endswith("probe") for request in proxy.requests if request.method == "PUT")
    np.testing.assert_equal(Store(url).load("run"), noise(0))


def test_a_commit_whose_reply_is_lost_happens_once(cloud, url, proxy):
    left = ["lose"]
    proxy.rule = lambda one: left.pop() if left and is_conditional(one) and "log" in one.path else None
    saved = Store(url).save(noise(0), "run")
    assert not left and Store(url).checkpoints() == [saved] and len(cloud.sizes(f"{url}/log")) == 1


@in_every_cloud
def test_a_wrong_bucket_is_not_an_empty_store(url):
    error = failure_of(url.replace("checkpoints", "other"))
    assert error.errno == errno.ENOENT and "has no such" in str(error)


@pytest.mark.parametrize(
    "url", ["gcs://b/x", "abfss://c@a/x", "s3+http://b", "simplecache::s3://b/x", " ftp://a", "r2:/b"]
)
def test_an_unknown_scheme_is_never_a_directory(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "gs://BUCKET" in str(failure_of(url, tensorkeep.Unsupported)) and not os.listdir()


def npz(array):
    np.savez(file := io.BytesIO(), w=array)
    return file.getvalue()


def test_a_plain_file_is_a_source_and_is_downloaded_once(cloud, url, proxy, store):
    source, weights = f"{url}/a b/model.npz", noise(1, 9 * MIB)
    cloud.write(source, npz(noise(0, 9 * MIB)))
    with Checkpointer(store, "run", state={"w": weights}, rng=False) as ckpt:
        ckpt.restore(source)
    np.testing.assert_equal(weights, noise(0, 9 * MIB))
    proxy.requests.clear()
    (imported,) = store.import_path(source, "imported")
    assert [request.method for request in proxy.requests] == ["HEAD"]
    np.testing.assert_equal(store.load(imported)["w"], weights)
    cloud.write(source, npz(noise(2)))
    np.testing.assert_equal(store.load(source)["w"], noise(2))


@in_every_cloud
def test_a_folder_is_a_source_but_a_store_is_not(cloud, url, store, tmp_path):
    files = {"model.npz": npz(noise(0)), "config.json": b"{}", "more/empty": b""}
    for name, data in files.items():
        cloud.write(f"{url}/model/{name}", data)
    cloud.write(f"{url}/model2/other", b"x")
    store.export(*store.import_path(f"{url}/model", "run"), tmp_path / "out")
    found = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {str(path.relative_to(tmp_path / "out")): path.read_bytes() for path in found} == files
    with pytest.raises(tensorkeep.NotFound, match="no object or folder"):
        store.load(f"{url}/mode")
    Store(f"{url}/store").save(noise(0), "run")
    with pytest.raises(ValueError, match="tensorkeep pull"):
        store.import_path(f"{url}/store", "run")


def test_a_folder_may_have_more_objects_than_the_process_has_open_files(minio, s3_url, python, tmp_path, monkeypatch):
    """The cache keeps none of them either."""
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "0")
    files = {f"part-{number}": noise(number, 37 * number % 100).tobytes() for number in range(70)}
    for name, data in files.items():
        minio.write(f"{s3_url}/model/{name}", data)
    python(f"""
        import resource, tensorkeep
        resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))
        store = tensorkeep.Store("store")
        store.export(*store.import_path("{s3_url}/model", "run"), "out")
    """)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == files
    assert not os.listdir(tmp_path / "cache/downloads")


def test_the_marker_of_an_empty_folder_is_no_file(minio, s3_url, store):
    minio.write(f"{s3_url}/model/model.npz", npz(noise(0)))
    minio.write(f"{s3_url}/model/logs/", b"")
    np.testing.assert_equal(store.load(*store.import_path(f"{s3_url}/model", "run")), {"w": noise(0)})


@pytest.mark.parametrize("scheme", ["s3", "az", "foo"])
def test_an_export_to_a_url_makes_no_directory(store, scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.save(noise(0), "run")
    with pytest.raises(ValueError, match="URL"):
        store.export("run", f"{scheme}://bucket/model.npz")
    assert not os.path.exists(f"{scheme}:")


def test_a_file_that_is_replaced_during_its_download_is_not_joined(minio, s3_url, s3_proxy, store):
    minio.write(source := f"{s3_url}/model.npz", npz(noise(0, 9 * MIB)))

    def replace(request):
        if request.method == "GET" and not request.headers["range"].startswith("bytes=0-"):
            s3_proxy.rule = lambda request: None
            minio.write(source, npz(noise(1, 9 * MIB)))

    s3_proxy.rule = replace
    with pytest.raises(tensorkeep.TensorkeepError, match="changed during its download"):
        store.load(source)
    np.testing.assert_equal(store.load(source)["w"], noise(1, 9 * MIB))


def test_the_page_shows_the_store(url):
    Store(url).save(noise(0), "a-remote-run")
    command = [sys.executable, "-m", "tensorkeep", "--json", "--store", url, "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")["url"]
            opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor)
            assert b"a-remote-run" in opener.open(address).read()
        finally:
            server.kill()


def stale_listing(request):
    if "list-type" in request.path:
        return 200, b"<ListBucketResult></ListBucketResult>"


def lax_in_races(request):
    if request.matches("PUT", "race-"):
        return 200, b"", {"etag": '"0"'}


@pytest.mark.parametrize(
    ("rule", "failed", "says"),
    [
        (stale_listing, "read after write", "missing from the listing"),
        (lax_in_races, "atomic create", "8 of 8 writers"),
        (lambda request: 403 if request.method == "DELETE" else None, "delete", "s3:DeleteObject"),
    ],
)
def test_doctor_says_what_is_unsafe(minio, s3_url, s3_proxy, rule, failed, says):
    s3_proxy.rule = rule
    (check,) = [check for check in cli(s3_url, "doctor", status=1)["checks"] if check["status"] == "failed"]
    assert check["name"] == failed and says in check["detail"] + check["hint"]
    assert bool(minio.sizes(s3_url)) == (failed == "delete") and sum(minio.sizes(s3_url).values()) < MIB


def test_doctor_cleans_up_after_ctrl_c(minio, s3_url, s3_proxy):
    is_racing, is_signalled = threading.Event(), threading.Event()
    s3_proxy.rule = lambda request: (is_racing.set(), is_signalled.wait())[0] if "race-" in request.path else None
    with subprocess.Popen([sys.executable, "-m", "tensorkeep", "--store", s3_url, "doctor"]) as doctor:
        assert is_racing.wait(120)
        doctor.send_signal(signal.SIGINT)
        is_signalled.set()
    assert doctor.returncode != 0 and minio.sizes(s3_url) == {}
    assert not any(request.matches("PUT", "large-") for request in s3_proxy.requests)

"""Fixtures for all tests. Being here, it also puts `tests/` on the import path."""

import contextlib
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
from cloud_servers import Azurite, Google
from s3_servers import HOST, Minio, Proxy

import tensorkeep

# Sums differ with the number of threads, and tests compare the bits that several processes arrive at.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def forkable_autograd():
    """`torch.export` leaves a fake CUDA device behind. A first backward pass after that would rule out forks."""
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_available():
        torch.ones(1, requires_grad=True).backward()


@pytest.fixture(autouse=True)
def no_default_store(monkeypatch):
    """A test must never reach the store of whoever runs it."""
    monkeypatch.delenv("TENSORKEEP_STORE", raising=False)


@pytest.fixture(scope="session")
def closed_endpoint():
    """A port of our own that refuses every connection."""
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        yield f"http://{HOST}:{closed.getsockname()[1]}"


@pytest.fixture(scope="session", autouse=True)
def no_cloud(closed_endpoint, tmp_path_factory):
    """No test may reach a cloud or a metadata address, or use the key, proxy or cache of whoever runs it."""
    clouds = ("AWS_", "AZURE_", "IDENTITY_", "GOOGLE_", "GCE_", "GCP_", "GS_", "CLOUDSDK_")
    ours = tuple(f"TENSORKEEP_{start}" for start in (*clouds, "S3_", "CACHE"))
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(clouds + ours) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"):
            patch.setenv(name, os.devnull)
        for name in (
            *("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"),
            *("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_AUTHORITY_HOST", "IDENTITY_ENDPOINT"),
            *("STORAGE_EMULATOR_HOST", "GCE_METADATA_HOST"),
        ):
            patch.setenv(name, closed_endpoint)
        patch.setenv("TENSORKEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@contextlib.contextmanager
def running(server, program, tmp_path_factory):
    if not shutil.which(program):
        give_up = pytest.fail if os.environ.get("TENSORKEEP_REQUIRE_ALL") == "1" else pytest.skip
        give_up(f"needs `{program}` on PATH, which `make servers` installs")
    directory = tmp_path_factory.mktemp(program)
    with server(directory) as started:
        yield started
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real S3 server. It can also list, read, write and delete the objects of a store."""
    with running(Minio, "minio", tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with running(Azurite, "azurite-blob", tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def google(minio, tmp_path_factory):
    with Google(minio, tmp_path_factory.mktemp("google")) as server:
        yield server


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Leads this process and its children to a server, or to a proxy before it. Returns a new URL there."""

    def lead_to(server, endpoint=None):
        for name, value in (server.environment(endpoint) | {"TENSORKEEP_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        return server.new_url()

    return lead_to


@pytest.fixture
def s3_url(minio, use):
    """The URL of a new store on S3. The environment leads this process and its children there."""
    return use(minio)


@pytest.fixture
def s3_proxy(minio, s3_url, monkeypatch):
    """Stands between the server and every store that is opened from now on. It lists requests and injects faults."""
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(params=[False, True], ids=["by way of the host", "on the device"])
def either_gpu_path(request, monkeypatch):
    monkeypatch.setattr("tensorkeep.gpu.IS_DEFAULT", request.param)


@pytest.fixture
def store(tmp_path):
    return tensorkeep.Store(tmp_path / "store")


@pytest.fixture
def python(tmp_path):
    """Runs the given pieces of code as one script in a new process, in `tmp_path`, and checks its exit status."""

    def run(*pieces, status=0, timeout=200, **options):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, pieces)))
        command = [sys.executable, script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run

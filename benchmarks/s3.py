"""Counts the requests that a store on a local MinIO makes."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import tensorkeep

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from s3_servers import Minio, Proxy

MB = 1_000_000
TENSOR_BYTES = 10 * MB
# Enough to meet every distance from the last summary twice.
SAVES_WATCHED = 20


def checks(directory, rounds, size=1000 * MB, checkpoints=2000):
    """Needs `minio` on PATH."""
    with tempfile.TemporaryDirectory(dir=directory) as name, Minio(name) as minio, Proxy(minio.port) as proxy:
        work, values = Path(name), np.random.default_rng(0).standard_normal(size // 4, np.float32) * np.float32(0.02)
        state = dict(enumerate(np.array_split(values, max(1, size // TENSOR_BYTES))))

        def store(url):
            own = {
                "AWS_ENDPOINT_URL": proxy.endpoint,
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
            with mock.patch.dict(os.environ, minio.environment() | own, clear=True):
                return tensorkeep.Store(url)

        def requests(function, *arguments):
            proxy.requests.clear()
            function(*arguments)
            return len(proxy.requests)

        url = minio.new_url()
        yield f"S3: requests to save {size // MB} MB", requests(store(url).save, state, "run"), 100
        with mock.patch.dict(os.environ, TENSORKEEP_CACHE=str(work / "cache"), TENSORKEEP_CACHE_SIZE="20GB"):
            for _ in range(2):
                requests(store(url).load, "run")
        yield "S3: MB fetched by a second load", sum(request.received for request in proxy.requests) / MB, 1

        url, counts = long_history(minio, work / "history", checkpoints - SAVES_WATCHED), []
        writer = store(url)
        for step in range(SAVES_WATCHED):
            writer.save(np.array([step]), "run")
            counts.append(requests(store(url).get, "run@latest"))
        yield f"S3: requests for a cold `@latest` among {checkpoints}, at worst", max(counts), 20


def long_history(minio, directory, count):
    """Made in a directory and copied, which is much quicker."""
    store, url = tensorkeep.Store(directory), minio.new_url()
    for step in range(count):
        store.save(np.array([-1, step]), "run", step=step)
    files = [path for path in directory.rglob("*") if path.is_file()]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: minio.write(f"{url}/{path.relative_to(directory)}", path.read_bytes()), files))
    return url

"""Saves and loads 1 GB in each kind of bucket, beside the provider's own parallel client on the same local server."""

import json
import os
import shutil
import statistics
import sys
import time
import urllib.parse
from pathlib import Path
from unittest import mock

import numpy as np

import tensorkeep

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from cloud_servers import Azurite, Google
from s3_servers import BUCKET, Minio, Request

MB = 1_000_000
TENSOR_BYTES = 10 * MB
PART, THREADS = 32 << 20, 8
# A round moves 12 GB through the servers.
MOST_ROUNDS = 3


def checks(directory, rounds, size=1000 * MB):
    """Needs `minio` and `azurite-blob` on PATH."""
    values = np.random.default_rng(0).standard_normal(size // 4, np.float32) * np.float32(0.02)
    rounds = min(rounds, MOST_ROUNDS)
    for name in ("minio", "azurite"):
        (directory / name).mkdir()
    with Minio(directory / "minio") as minio:
        yield from compare("S3", "boto3", minio, boto3_client(minio), values, directory, rounds)
        with GoogleForItsClient(minio, directory) as google:
            yield from compare("GCS", "google-cloud-storage", google, google_client(google), values, directory, rounds)
    with Azurite(directory / "azurite") as azurite:
        yield from compare("Azure", "azure-storage-blob", azurite, azure_client(azurite), values, directory, rounds)


def compare(cloud, peer, server, client, values, directory, rounds):
    settings = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    settings["TENSORKEEP_CACHE"] = str(directory / "cache")
    with mock.patch.dict(os.environ, server.environment() | settings, clear=True):
        # A server is slow on its first requests, which would count against whoever goes first.
        one_round(server, client, values[: len(values) // 10], directory)
        times = [one_round(server, client, values, directory) for _ in range(rounds)]
    saving, uploading, loading, downloading = map(statistics.median, zip(*times, strict=True))
    yield f"{cloud}: save ({saving:.1f} s) / parallel upload with {peer}", saving / uploading, 1.15
    yield f"{cloud}: load ({loading:.1f} s) / parallel download with {peer}", loading / downloading, 1.15


def one_round(server, client, values, directory):
    """The load starts with an empty cache and fills it, as the download writes a new file."""
    state, (upload, download) = dict(enumerate(np.array_split(values, max(1, values.nbytes // TENSOR_BYTES)))), client
    url, raw, copy = server.new_url(), directory / "raw", directory / "copy"
    name = f"{url.rpartition('/')[2]}/raw"
    if not raw.exists() or raw.stat().st_size != values.nbytes:
        values.tofile(raw)
    saving, _ = timed(tensorkeep.Store(url).save, state, "run")
    uploading, _ = timed(upload, raw, name)
    loading, loaded = timed(tensorkeep.Store(url).load, "run")
    downloading, _ = timed(download, name, copy)
    assert all(np.array_equal(loaded[key], state[key]) for key in state)
    assert np.array_equal(np.memmap(copy, np.float32, "r"), values)
    shutil.rmtree(directory / "cache")
    copy.unlink()
    for name in server.sizes(url):
        server.delete(f"{url}/{name}")
    return saving, uploading, loading, downloading


def timed(work, *arguments):
    os.sync()
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def boto3_client(minio):
    from boto3.s3.transfer import TransferConfig

    client = minio.new_client(max_pool_connections=2 * THREADS)
    config = TransferConfig(max_concurrency=THREADS, multipart_chunksize=PART, preferred_transfer_client="classic")
    return (
        lambda path, name: client.upload_file(path, BUCKET, name, Config=config),
        lambda name, path: client.download_file(BUCKET, name, path, Config=config),
    )


def azure_client(azurite):
    client = azurite.new_client(max_block_size=PART, max_chunk_get_size=PART)

    def upload(path, name):
        with open(path, "rb") as file:
            client.upload_blob(name, file, max_concurrency=THREADS)

    def download(name, path):
        with open(path, "wb") as file:
            client.download_blob(name, max_concurrency=THREADS).readinto(file)

    return upload, download


def google_client(google):
    from google.cloud import storage
    from google.cloud.storage import transfer_manager as manager
    from google.oauth2.credentials import Credentials

    google.tokens.add("benchmark")
    client = storage.Client("none", Credentials("benchmark"), client_options={"api_endpoint": google.endpoint})
    bucket, options = client.bucket(BUCKET), {"chunk_size": PART, "max_workers": THREADS, "worker_type": manager.THREAD}
    # The stand-in has none of Google's checksums.
    return (
        lambda path, name: manager.upload_chunks_concurrently(str(path), bucket.blob(name), checksum=None, **options),
        lambda name, path: manager.download_chunks_concurrently(
            bucket.blob(name), str(path), crc32c_checksum=False, **options
        ),
    )


class GoogleForItsClient(Google):
    """Google's client uploads in parts through the XML API, but downloads through the JSON API."""

    def forward(self, request):
        start, is_json, name = urllib.parse.urlsplit(request.path).path.partition(f"/storage/v1/b/{BUCKET}/o/")
        if not is_json:
            return super().forward(request)
        path = f"/{BUCKET}/{name}"
        status, body, headers = super().forward(Request("GET" if start else "HEAD", path, request.headers, b""))
        if start:
            return status, body, headers
        return status, json.dumps({"size": headers["content-length"], "generation": "1"}).encode(), {}

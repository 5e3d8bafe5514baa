"""Small inputs that ask for huge things, in a process that may not have much memory."""

import io
import pickle
import resource
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import zstandard
from xxhash import xxh3_64_intdigest

CAP = 400 << 20


def capped(*arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "tensorkeep", *arguments]
    return subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)


def torch_file(pickled):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as entries:
        entries.writestr("archive/data.pkl", pickled)
        entries.writestr("archive/version", "3\n")
    return archive.getvalue()


def doubling(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return pickle.dumps(value, 2)


def npy(header):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header


FILES = {
    "deep nesting": lambda: torch_file(b"\x80\x02N" + b"\x85" * 1_000_000 + b"."),
    "a value that doubles": lambda: torch_file(doubling(60)),
    "a huge string": lambda: torch_file(b"\x80\x04\x8d" + struct.pack("<Q", 1 << 40)),
    "a far memo": lambda: torch_file(b"\x80\x02Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f."),
    "endless objects": lambda: torch_file(b"\x80\x02" + b"]" * 100_000_000),
    "a huge header": lambda: struct.pack("<Q", 1 << 40) + b'{"a":',
    "a huge shape": lambda: npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (1099511627776, 1099511627776)}"),
    "a deep dtype": lambda: npy(b"{'descr': " + b"[('a', " * 5000),
}


@pytest.mark.parametrize("make", FILES.values(), ids=FILES)
def test_a_file_is_refused(tmp_path, make):
    (tmp_path / "model.pt").write_bytes(make())
    done = capped("show", tmp_path / "model.pt")
    assert done.returncode in (1, 3) and done.stderr.startswith("error: ") and "internal" not in done.stderr


BODIES = {
    "zeros without end": lambda: [bytes(1 << 24)] * 100,
    "a huge list": lambda: [b"\x83\xa6number\x00\xa7changes\xdd\xff\xff\xff\xff"],
    "deep nesting": lambda: [b"\x81\xa7changes" + b"\x91" * 1_000_000],
}


@pytest.mark.parametrize("make", BODIES.values(), ids=BODIES)
def test_a_log_entry_is_refused(store, make):
    store.save(1, "run")
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    sealed = b"TKEEPLOG\x01\x00\x01\x00\x01" + b"".join([*map(compressor.compress, make()), compressor.flush()])
    [entry] = Path(store.location, "log").glob("*/*")
    entry.write_bytes(sealed + struct.pack("<Q", xxh3_64_intdigest(sealed)))
    done = capped("--store", store.location, "ls")
    assert done.returncode == 1 and "cannot understand log/" in done.stderr

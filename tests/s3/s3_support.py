import json
import subprocess
import sys

import numpy as np

MIB = 1 << 20


def noise(seed, size=4096):
    """Bytes that neither compress nor repeat."""
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def cli(location, *words, status=0):
    command = [sys.executable, "-m", "tensorkeep", "--json", "--store", location, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if done.stdout else done.stderr


def flip_middle(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def refusal(status, code, more=""):
    return status, f"<Error><Code>{code}</Code>{more}</Error>".encode()

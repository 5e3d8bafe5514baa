import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import numpy as np
import pytest

from tensorkeep import StorageError, Store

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


def key_lines(key_id, secret):
    return f"aws_access_key_id = {key_id}\naws_secret_access_key={secret}\n"


def failure_of(url, kind=StorageError):
    with pytest.raises(kind) as caught:
        Store(url).save(noise(0), "run")
    return caught.value


def round_trip(url, size=4096):
    """Saves, and loads from the server."""
    store = url if isinstance(url, Store) else Store(url)
    state = np.random.default_rng().integers(0, 256, size, dtype=np.uint8)
    np.testing.assert_equal(store.load(store.save(state, "run")), state)
    return store


def as_json(**fields):
    return 200, json.dumps(fields).encode()


def program(directory, name, script):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    return directory / name


def write_certificate(directory, names=("127.0.0.1",), days=1):
    """A certificate that is its own authority, as `openssl req -x509` makes them. Returns its path, and its key's."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={directory.name}")
    others = [x509.IPAddress(ip_address(name)) if name[0].isdigit() else x509.DNSName(name) for name in names]
    dates = now - timedelta(days=9), now + timedelta(days=days)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *dates)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    certificate = builder.add_extension(x509.SubjectAlternativeName(others), critical=False).sign(key, hashes.SHA256())
    pem, paths = serialization.Encoding.PEM, (directory / "public.crt", directory / "private.key")
    directory.mkdir(exist_ok=True)
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths

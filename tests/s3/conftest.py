import base64
import hashlib
import json
import time

import pytest
from s3_servers import Minio, Proxy
from s3_support import as_json, write_certificate


@pytest.fixture
def no_key(s3_url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """An empty `~/.aws`, which counts."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.fixture
def service():
    """A server that only answers by its `rule`."""
    with Proxy(None) as server:
        server.rule = lambda request: 404
        yield server


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Issuer(Proxy):
    """An OpenID provider, as far as MinIO needs one."""

    def __init__(self):
        from cryptography.hazmat.primitives.asymmetric import rsa

        super().__init__(None)
        self.key = rsa.generate_private_key(65537, 2048)
        modulus = encoded(self.key.public_key().public_numbers().n.to_bytes(256))
        keys = [{"kty": "RSA", "alg": "RS256", "use": "sig", "kid": "1", "e": "AQAB", "n": modulus}]
        self.rule = lambda request: as_json(issuer=self.endpoint, jwks_uri=f"{self.endpoint}/keys", keys=keys)

    def token(self, seconds):
        """MinIO's key for this token expires when the token does."""
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        claims = {"iss": self.endpoint, "sub": "trainer", "aud": "tests"}
        parts = [{"alg": "RS256", "typ": "JWT", "kid": "1"}, claims | {"exp": int(time.time() + seconds)}]
        signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{encoded(self.key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


@pytest.fixture(scope="session")
def company(minio, tmp_path_factory):
    """A MinIO with a self-signed certificate, a region, buckets as host names, and single sign-on by its `issuer`."""
    directory = tmp_path_factory.mktemp("company")
    write_certificate(directory / "certs", ["127.0.0.1", "s3.company.test", "*.s3.company.test"])
    with Issuer() as issuer:
        settings = {"MINIO_SITE_REGION": "eu-west-9", "MINIO_DOMAIN": "s3.company.test"}
        settings |= {"MINIO_IDENTITY_OPENID_CONFIG_URL": issuer.endpoint, "MINIO_IDENTITY_OPENID_CLIENT_ID": "tests"}
        settings["MINIO_IDENTITY_OPENID_ROLE_POLICY"] = "readwrite"
        with Minio(directory, **settings) as server:
            server.issuer = issuer
            server.role = f"arn:minio:iam:eu-west-9::role/{encoded(hashlib.sha1(b'tests').digest())}"
            yield server


@pytest.fixture
def company_url(company, use, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", company.certificate)
    return use(company)

"""Servers that are like S3, bucket settings, TLS and proxies."""

import base64
import shutil
import socket
import ssl
import subprocess
import time

import numpy as np
import pytest
from cloud_servers import Tunnel
from s3_servers import HOST, Proxy, free_port
from s3_support import MIB, cli, failure_of, noise, round_trip, write_certificate

from tensorkeep import StorageError, Store


@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "profile"])
def test_a_self_signed_certificate_counts_once_it_is_named(company, use, aws, monkeypatch, setting):
    """The server's region is not the default one either, so each store has to follow it there."""
    url = use(company)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert "not trusted\nhint: set $AWS_CA_BUNDLE to a PEM file" in str(failure_of(url))
    if setting == "profile":
        (aws / "config").write_text(f"[default]\nca_bundle = {company.certificate}\n")
    else:
        monkeypatch.setenv(setting, str(company.directory / "certs") if "DIR" in setting else company.certificate)
    round_trip(url, 2 * MIB)


@pytest.mark.parametrize(
    ("options", "is_named", "says"),
    [
        ({"names": ["other.test"]}, True, "for another name"),
        ({"days": -1}, True, "has expired"),
        ({}, False, "trusted"),
    ],
)
def test_a_certificate_that_is_wrong_is_refused(minio, use, tmp_path, monkeypatch, options, is_named, says):
    own, other = write_certificate(tmp_path / "own", **options), write_certificate(tmp_path / "other")
    monkeypatch.setenv("AWS_CA_BUNDLE", str((own if is_named else other)[0]))
    context, proxy = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Proxy(minio.port)
    context.load_cert_chain(*own)
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    with proxy:
        assert says in str(failure_of(use(minio, proxy.endpoint.replace("http:", "https:")))) and not proxy.requests


@pytest.mark.parametrize("setting", ["$AWS_CA_BUNDLE", "$SSL_CERT_FILE", "the profile's ca_bundle"])
def test_a_missing_bundle_stops_only_a_server_with_tls(minio, company, use, aws, monkeypatch, setting):
    if setting.startswith("$"):
        monkeypatch.setenv(setting[1:], "missing.pem")
    else:
        (aws / "config").write_text("[default]\nca_bundle = missing.pem\n")
    round_trip(use(minio))
    text = str(failure_of(use(company)))
    assert "cannot read missing.pem" in text and f"hint: check {setting}" in text


@pytest.mark.parametrize("style", ["virtual", "auto"])
def test_the_bucket_goes_into_the_host_name_if_asked(company, company_url, aws, monkeypatch, style):
    (aws / "config").write_text(f"[default]\ns3 =\n  addressing_style = {style}\n")
    with Tunnel(company.port, login=b"me:p@ss") as tunnel:
        # Only the proxy knows these names.
        monkeypatch.setenv("HTTPS_PROXY", f"me:p%40ss@{tunnel.address}")
        monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.company.test")
        round_trip(company_url)
    assert set(tunnel.targets) == {f"{'checkpoints.' * (style == 'virtual')}s3.company.test:443"}
    assert "tensorkeep.json" in company.sizes(company_url)


@pytest.mark.parametrize(
    ("name", "exceptions", "is_used"),
    [("http_proxy", "", True), ("HTTPS_PROXY", "", False), ("HTTP_PROXY", f"a, {HOST}", False)],
)
def test_a_proxy_is_chosen_by_the_scheme_and_no_proxy(s3_url, minio, monkeypatch, name, exceptions, is_used):
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv(name, proxy.endpoint)
        monkeypatch.setenv("no_proxy", exceptions)
        round_trip(s3_url)
    assert bool(proxy.requests) == is_used


def test_plain_http_is_passed_on_by_the_proxy_without_a_tunnel(s3_url, minio, monkeypatch):
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint.replace("//", "//me:p%40ss@"))
        # Only the proxy knows this name.
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://s3.company.test:9000")
        round_trip(s3_url, 2 * MIB)
    assert {"GET", "PUT"} <= {request.method for request in proxy.requests}
    for request in proxy.requests:
        assert request.path.startswith("http://s3.company.test:9000/checkpoints")
        assert request.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
        assert (request.headers["cache-control"] == "no-cache") == (request.method in ("GET", "HEAD"))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_is_named(s3_url, minio, monkeypatch, scheme):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint.replace("http", scheme))
    with Tunnel(minio.port, login=b"me:right") as tunnel:
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:hunter2@{tunnel.address}")
        text = str(failure_of(s3_url))
    assert f"the proxy in ${scheme}_proxy" in text and "407" in text and "hunter2" not in text


@pytest.mark.ecosystem
@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="needs tinyproxy")
@pytest.mark.parametrize("name", ["company", "minio", "azurite"])
def test_a_store_works_through_tinyproxy(request, company, use, tmp_path, monkeypatch, name):
    """It opens tunnels only to the server with TLS."""
    url, port = use(request.getfixturevalue(name)), free_port()
    settings = f"Listen {HOST}\nPort {port}\nBasicAuth me secret\nTimeout 60\nConnectPort {company.port}\n"
    (tmp_path / "proxy.conf").write_text(settings)
    monkeypatch.setenv("AWS_CA_BUNDLE", company.certificate)
    monkeypatch.setenv("all_proxy", f"http://me:secret@{HOST}:{port}")
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"], stdout=log) as proxy,
    ):
        try:
            while proxy.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((HOST, port)) == 0:
                        break
                time.sleep(0.05)
            round_trip(url, 20 * MIB)
        finally:
            proxy.kill()
    assert (f"CONNECT {HOST}" if name == "company" else f"PUT http://{HOST}") in (tmp_path / "log").read_text()


def test_reads_follow_a_redirect_without_the_key(minio, s3_url, s3_proxy, service):
    Store(s3_url).save(noise(0, 2 * MIB), "run")
    signer = minio.new_client(signature_version="s3v4")

    def redirect(request):
        if request.matches("GET", "/packs/"):
            _, bucket, name = request.path.split("/", 2)
            return 302, b"", {"location": signer.generate_presigned_url("get_object", {"Bucket": bucket, "Key": name})}

    s3_proxy.rule = redirect
    np.testing.assert_equal(Store(s3_url).load("run"), noise(0, 2 * MIB))
    # A link that leads nowhere is no sign that the object is gone.
    s3_proxy.rule = lambda request: (307, b"", {"location": service.endpoint}) if "/packs/" in request.path else None
    with pytest.raises(StorageError, match="404"):
        Store(s3_url).load("run")
    sent = {name.lower() for request in service.requests for name in request.headers}
    assert "host" in sent and not any(name.startswith(("authorization", "x-amz")) for name in sent)


@pytest.mark.parametrize("part", ["/log/", "/manifests/"])
def test_a_login_page_is_not_taken_for_an_object(s3_url, s3_proxy, service, part):
    for step in range(2):
        Store(s3_url).save(noise(step), "run", step=step)
    service.rule = lambda _: (200, b"<html>Sign in</html>", {"content-type": "text/html"})
    s3_proxy.rule = lambda request: (302, b"", {"location": service.endpoint}) if part in request.path else None
    with pytest.raises(StorageError, match="the answer does not look like it came from"):
        Store(s3_url).load("run")


def test_a_key_is_used_although_other_programs_are_told_to_sign_nothing(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    Store(s3_url).save(noise(0), "run")
    np.testing.assert_equal(Store(s3_url).load("run"), noise(0))


def test_a_bucket_with_object_lock_gets_its_checksum(minio, s3_proxy):
    locked = minio.with_bucket("locked", ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    minio.client.put_object_lock_configuration(Bucket="locked", ObjectLockConfiguration=rule)
    # MinIO does not insist as AWS does.
    words = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock parameters"
    refusal = 400, f"<Error><Code>InvalidRequest</Code><Message>{words}</Message></Error>".encode()
    s3_proxy.rule = lambda one: refusal if one.method == "PUT" and "x-amz-checksum-sha256" not in one.headers else None
    round_trip(locked.new_url(), 2 * MIB)
    checks = {check["name"]: check for check in cli(locked.new_url(), "doctor")["checks"]}
    assert checks["retention"]["status"] == "warning" and "speed" not in checks


def test_requester_pays_and_encryption_send_their_headers(s3_url, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    round_trip(s3_url).gc()
    assert {request.headers["x-amz-request-payer"] for request in s3_proxy.requests} == {"requester"}
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", "ours")
    s3_proxy.rule = lambda request: 403 if request.method == "PUT" else None
    failure_of(s3_url)
    sent = next(request.headers for request in reversed(s3_proxy.requests) if request.method == "PUT")
    assert [sent[f"x-amz-server-side-encryption{end}"] for end in ("", "-aws-kms-key-id")] == ["aws:kms", "ours"]


def test_a_public_bucket_is_read_without_a_key(minio, s3_url, monkeypatch):
    url = minio.with_bucket("public", public=["s3:GetObject", "s3:ListBucket"]).new_url()
    Store(url).save(noise(0), "run")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert "AWS_NO_SIGN_REQUEST=1" in str(failure_of(url))
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    np.testing.assert_equal(Store(url).load("run"), noise(0))
    assert "unset $AWS_NO_SIGN_REQUEST" in str(failure_of(url))

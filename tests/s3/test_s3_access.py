"""Where the key and the endpoint come from, and what each mistake says."""

import errno
import json
import os
import traceback

import pytest
from s3_support import cli, failure_of, key_lines, noise, refusal

import tensorkeep
from tensorkeep import Store


def test_a_profile_gives_the_key_and_the_region(s3_url, s3_proxy, minio, no_key, aws, monkeypatch):
    (aws / "config").write_text(
        "[default]\nregion = eu-1\n# mine\n[profile  work]\nregion = eu-2\ns3 =\n  region = no\n"
    )
    (aws / "credentials").write_text(f"[default]\n{key_lines('a', 'b')}[work]\n{key_lines(minio.key_id, minio.secret)}")
    assert 'access key from the profile "default"' in str(failure_of(s3_url))
    monkeypatch.setenv("AWS_PROFILE", "work")
    Store(s3_url).save(noise(0), "run")
    assert "/eu-2/s3/" in s3_proxy.requests[-1].headers["authorization"]
    assert not any(minio.secret.encode() in minio.read(f"{s3_url}/{name}") for name in minio.sizes(s3_url))
    monkeypatch.setenv("AWS_PROFILE", "play")
    assert 'no AWS profile "play"' in str(failure_of(s3_url))


def test_the_endpoint_of_a_profile_counts_and_variables_come_first(s3_url, aws, monkeypatch):
    # Each is refused as the store is opened, so nothing is sent whichever is taken.
    (aws / "config").write_text(f"[default]\nendpoint_url = nonsense\n{key_lines('a', 'b')}")
    Store(s3_url).save(noise(0), "run")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(ValueError, match="endpoint"):
        Store(s3_url)


@pytest.mark.parametrize(
    "config",
    [
        "[default]\nendpoint_url: {}\n",
        "[default]\ns3 =\n  endpoint_url = {}\n",
        "[default]\nservices = own\n[services own]\nsts =\n  endpoint_url = no\ns3 =\n  endpoint_url = {}\n",
    ],
)
def test_an_endpoint_counts_wherever_the_profile_has_it(s3_url, minio, aws, monkeypatch, config):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Opening sends nothing, so the test ends here if a request would go to AWS.
    (aws / "config").write_text(config.format("nonsense"))
    with pytest.raises(ValueError, match="endpoint"):
        Store(s3_url)
    (aws / "config").write_text(config.format(endpoint))
    Store(s3_url).save(noise(0), "run")
    assert minio.sizes(f"{s3_url}/log")


@pytest.mark.parametrize("first", range(5))
def test_of_several_endpoints_the_one_that_boto3_takes_counts(s3_url, minio, aws, closed_endpoint, monkeypatch, first):
    """Each place in turn has the right endpoint. Those before it have none, and those after it a wrong one."""
    own, general, in_services, in_profile, nested = [""] * first + [minio.endpoint] + [closed_endpoint] * (4 - first)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", own)
    monkeypatch.setenv("AWS_ENDPOINT_URL", general)
    (aws / "config").write_text(
        f"[default]\nservices = own\nendpoint_url = {in_profile}\ns3 =\n  endpoint_url = {nested}\n"
        f"[services own]\ns3 =\n  endpoint_url = {in_services}\n"
    )
    # With this, no request can leave the machine, even if every endpoint were ignored.
    monkeypatch.setenv("https_proxy", closed_endpoint)
    assert Store(s3_url).save(noise(0), "run").held and minio.sizes(f"{s3_url}/log")


def test_a_missing_services_section_is_refused_unless_endpoints_are_ignored(s3_url, aws, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (aws / "config").write_text("[default]\nservices = own\n")
    with pytest.raises(ValueError, match=r"add \[services own\]"):
        Store(s3_url)
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    Store(s3_url)


def test_a_key_that_is_replaced_in_the_profile_is_picked_up(s3_url, minio, no_key, aws):
    (aws / "credentials").write_text(f"[default]\n{key_lines('old', 'old')}")
    store = Store(s3_url)
    (aws / "credentials").write_text(f"[default]\n{key_lines(minio.key_id, minio.secret)}")
    assert store.save(noise(0), "run").held


def test_the_instance_role_is_used_only_when_asked_for(s3_url, s3_proxy, minio, no_key, monkeypatch):
    key = {"AccessKeyId": minio.key_id, "SecretAccessKey": minio.secret, "Token": "", "Code": "Success"}
    answers = {
        "/latest/api/token": "ticket",
        "/latest/meta-data/iam/security-credentials/": "trainer",
        "/latest/meta-data/iam/security-credentials/trainer": json.dumps(key | {"Expiration": "2200-01-01T00:00:00Z"}),
    }
    s3_proxy.rule = lambda request: (200, answers[request.path].encode()) if request.path in answers else None
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", s3_proxy.endpoint)
    assert "TENSORKEEP_AWS_INSTANCE_ROLE=1" in str(failure_of(s3_url)) and not s3_proxy.requests
    monkeypatch.setenv("TENSORKEEP_AWS_INSTANCE_ROLE", "1")
    Store(s3_url).save(noise(0), "run")
    assert [request.path for request in s3_proxy.requests if request.path in answers] == list(answers)
    s3_proxy.rule = lambda request: refusal(404, "NoSuchKey")
    assert "cannot get credentials from the instance role" in str(failure_of(s3_url))


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2", "does not know the access key from the environment"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "the secret key from the environment is wrong"),
        ("AWS_SESSION_TOKEN", "hunter2", "the session token from the environment is not valid"),
        ("AWS_SESSION_TOKEN", "hunter2\nmore", "a character that keys cannot have"),
        ("AWS_SECRET_ACCESS_KEY", "", "half of a key"),
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1", "not a plain http"),
        ("AWS_ENDPOINT_URL", "127.0.0.1", "not a plain http"),
        ("AWS_REGION", "eu/1", "is not a valid region"),
        ("AWS_S3_ADDRESSING_STYLE", "both", "is not a valid addressing style"),
        ("AWS_REQUEST_PAYER", "me", "set it to requester"),
        ("AWS_SERVER_SIDE_ENCRYPTION", "yes", "do not name a known kind of encryption"),
        ("http_proxy", "socks5://me:hunter2@127.0.0.1:1", "the proxy in $http_proxy"),
        ("TENSORKEEP_S3_TIMEOUT", "soon", "give seconds"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is(s3_url, minio, monkeypatch, name, value, says):
    monkeypatch.setenv(name, value)
    text = "".join(traceback.format_exception_only(failure_of(s3_url, tensorkeep.TensorkeepError)))
    assert says in text and "hint: " in text and "hunter2" not in text and minio.secret not in text


@pytest.mark.parametrize(
    "url", ["s3://", "s3://me:hunter2@bucket/x", "s3://a b", "s3://b/x/../y", "s3://b/x?k=hunter2"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="hint: ") as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)


def test_a_wrong_bucket_is_not_an_empty_store(s3_url):
    assert failure_of("s3://other/x").errno == errno.ENOENT
    assert "has no such bucket" in cli("s3://other/x", "ls", status=1)


def test_no_route_says_so(s3_url, closed_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_endpoint)
    error = failure_of(s3_url)
    assert f"cannot reach {closed_endpoint}" in str(error) and error.errno == errno.ECONNREFUSED


def test_a_server_without_tls_is_not_trusted_for_https(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("http:", "https:"))
    assert "cannot make a secure connection" in str(failure_of(s3_url))


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        ((*refusal(301, "PermanentRedirect"), {"x-amz-bucket-region": "eu-9"}), "set AWS_REGION=eu-9"),
        (
            refusal(403, "AccessDenied", "<Message>hunter2 may not perform: kms:Decrypt</Message>"),
            "kms:GenerateDataKey",
        ),
        (refusal(400, "KMS.DisabledException"), "KMS key"),
        (refusal(403, "AccessDenied", "<Message>hunter2 with an explicit deny</Message>"), "a policy forbids it"),
        (refusal(403, "InvalidObjectState"), "archived"),
        (refusal(400, "PathStyleRequestNotAllowed"), "AWS_S3_ADDRESSING_STYLE=virtual"),
        (refusal(403, "AccessDenied"), "AWS_REQUEST_PAYER=requester"),
        (refusal(400, "ExpiredToken", "<Token-0>hunter2</Token-0>"), "session token"),
        (refusal(403, "AccessDenied"), "s3:ListBucket"),
        ((403, b"<html>hunter2", {"content-type": "text/html"}), "a proxy or gateway"),
        ((200, b"<html>hunter2"), "does not look like it came from an S3 server"),
    ],
)
def test_an_answer_is_explained_and_not_quoted(s3_url, s3_proxy, answer, says):
    s3_proxy.rule = lambda request: answer
    text = str(failure_of(s3_url))
    assert says in text and "hunter2" not in text


def test_a_lifecycle_rule_that_expires_the_store_is_named_once(s3_url, minio, caplog):
    bucket, prefix = s3_url.removeprefix("s3://").split("/")
    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": f"{prefix}/"}, "Expiration": {"Days": 30}}
    minio.client.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [rule]})
    Store(minio.new_url()).save(noise(0), "run")
    assert not caplog.text
    store = Store(s3_url)
    for step in range(2):
        store.save(noise(step), "run")
    assert caplog.text.count("lifecycle rule") == 1

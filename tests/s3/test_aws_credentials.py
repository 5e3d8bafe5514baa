"""Keys that expire: from roles, SSO, programs and containers. MinIO's STS issues them, and refuses them in time."""

import hashlib
import json
import os
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from s3_support import MIB, as_json, cli, failure_of, key_lines, noise, program, refusal, round_trip
from soak import share

from tensorkeep import Checkpointer, StorageError, Store

ROLE = "arn:minio:iam:::role/trainer"


def in_seconds(seconds):
    return f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S.%fZ}"


def short_key(company, seconds):
    sts = company.new_client("sts")
    asked = {"RoleArn": company.role, "RoleSessionName": "me", "WebIdentityToken": company.issuer.token(seconds)}
    return sts.assume_role_with_web_identity(**asked)["Credentials"]


def export(monkeypatch, key):
    for name, field in [("ACCESS_KEY_ID", "AccessKeyId"), ("SECRET_ACCESS_KEY", "SecretAccessKey")]:
        monkeypatch.setenv(f"AWS_{name}", key[field])
    monkeypatch.setenv("AWS_SESSION_TOKEN", key["SessionToken"])


def key_ids(requests):
    signed = [request.headers["authorization"] or "" for request in requests if request.method != "POST"]
    return {header.split("=")[1].split("/")[0] for header in signed if header.startswith("AWS4")}


@pytest.fixture
def key_file(tmp_path, minio):
    """Writes what a `credential_process` prints."""

    def write(**changes):
        key = {"Version": 1, "AccessKeyId": minio.key_id, "SecretAccessKey": minio.secret}
        (tmp_path / "the key.json").write_text(json.dumps(key | changes))
        return f"sh -c 'echo >> {tmp_path}/runs; cat \"{tmp_path}/the key.json\"'"

    return write


def test_a_web_identity_outlives_the_keys_that_it_gets(company, company_url, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ROLE_ARN", company.role)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    (tmp_path / "token").write_text(company.issuer.token(4))
    store = Store(company_url)
    assert store.checkpoints() == []
    time.sleep(4.1)
    with pytest.raises(StorageError, match="cannot get credentials from the web identity"):
        store.checkpoints()
    (tmp_path / "token").write_text(company.issuer.token(600))
    round_trip(store)


def test_an_exported_key_that_has_expired_is_named_and_can_be_replaced(company, company_url, monkeypatch):
    export(monkeypatch, short_key(company, 4))
    store = Store(company_url)
    assert store.checkpoints() == []
    time.sleep(4.1)
    with pytest.raises(StorageError, match=r"from the environment.*\nhint: .*(expired|a new one)"):
        store.checkpoints()
    export(monkeypatch, short_key(company, 600))
    round_trip(store)


@pytest.mark.parametrize("source", ["base", "default", "process"])
def test_a_profile_assumes_a_role(s3_url, s3_proxy, minio, no_key, aws, key_file, source):
    key = key_lines(minio.key_id, minio.secret)
    (aws / "config").write_text(
        f"[default]\nrole_arn = {ROLE}\nexternal_id = outer\nsource_profile = {source}\n{key}"
        f"[profile base]\n{key}[profile process]\ncredential_process = {key_file()}\n"
    )
    round_trip(s3_url)
    (asked,) = [request for request in s3_proxy.requests if request.method == "POST"]
    assert b"ExternalId=outer" in asked.body and len(key_ids(s3_proxy.requests) - {minio.key_id}) == 1
    assert minio.key_id not in key_ids(s3_proxy.requests)


@pytest.mark.skipif(share(True, False), reason="the shortest role lasts 15 minutes, so only `make soak` waits for it")
@pytest.mark.timeout(1500)
def test_training_outlasts_an_assumed_role(s3_url, s3_proxy, minio, no_key, aws):
    (aws / "config").write_text(
        f"[default]\nrole_arn = {ROLE}\nduration_seconds = 900\nsource_profile = base\n"
        f"[profile base]\n{key_lines(minio.key_id, minio.secret)}"
    )
    state = {}
    with Checkpointer(s3_url, "run", state={"state": state}, rng=False) as ckpt:
        for step in range(1, 34):
            state["w"] = noise(step)
            ckpt.save(step).result()
            time.sleep(30)
    assert len(key_ids(s3_proxy.requests)) == 3 and Store(s3_url).get("run").step == 33


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ("role_arn = a\n", "does not say which key"),
        ("role_arn = a\nsource_profile = gone\n", 'the missing profile "gone"'),
        ("role_arn = a\nsource_profile = b\n[profile b]\nrole_arn = b\nsource_profile = default\n", "back to itself"),
        ("role_arn = a\nsource_profile = default\nmfa_serial = m\n", "MFA code"),
        ("role_arn = a\ncredential_source = Ec2InstanceMetadata\n", "TENSORKEEP_AWS_INSTANCE_ROLE=1"),
        (f"role_arn = a\nsource_profile = default\n{key_lines('wrong', 'hunter2')}", "sts:AssumeRole"),
        ("credential_process = sh -c 'echo hunter2; echo log in first >&2; exit 3'\n", "log in first"),
        ("credential_process = echo '\"hunter2\"'\n", "did not give a readable key"),
        ("credential_process = no-such-program hunter2\n", 'cannot run "no-such-program"'),
        ("credential_process = echo 'hunter2\n", "open quote"),
        ("sso_account_id = 1\nsso_role_name = r\nsso_start_url = u\nsso_region = eu-1\n", "aws sso login"),
    ],
)
def test_a_source_that_fails_is_named_and_no_other_is_tried(s3_url, no_key, aws, service, monkeypatch, lines, says):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", service.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.endpoint)
    (aws / "config").write_text(f"[default]\n{lines}")
    text = str(failure_of(s3_url))
    assert says in text and "hint: " in text and "hunter2" not in text and not service.requests


def test_a_process_is_run_again_before_its_key_expires_and_may_fail_until_then(s3_url, no_key, aws, key_file, tmp_path):
    def runs():
        return len((tmp_path / "runs").read_text())

    (aws / "config").write_text(f"[default]\ncredential_process = {key_file(Expiration=in_seconds(600))}\n")
    round_trip(s3_url)
    assert runs() == 1
    key_file(Expiration=in_seconds(4))
    store, expiry = Store(s3_url), time.monotonic() + 4
    store.checkpoints()
    key_file(Version="broken")
    while runs() == 2:
        assert store.checkpoints() and time.monotonic() < expiry
        time.sleep(0.1)
    time.sleep(max(0, expiry - time.monotonic()))
    with pytest.raises(StorageError, match="cannot get credentials from the credential_process"):
        store.checkpoints()
    key_file()
    round_trip(store)


@pytest.fixture
def hanging(no_key, aws, key_file, tmp_path):
    """A `credential_process` that hangs until the returned file is deleted. Each run that hangs adds its id to it."""
    (ids := tmp_path / "ids").touch()
    script = f"if [ -e {ids} ]; then echo hunter2; echo $$ >> {ids}; exec sleep 600; fi\n{key_file()}"
    (aws / "config").write_text(f"[default]\ncredential_process = {program(tmp_path, 'hang', script)}\n")
    return ids


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def test_a_process_that_hangs_is_killed(s3_url, hanging, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_S3_TIMEOUT", "0.4")
    store = Store(s3_url)
    with pytest.raises(StorageError, match=r"did not finish within 1\.6 seconds") as caught:
        store.checkpoints()
    (pid,) = hanging.read_text().split()
    assert not is_running(pid) and "hunter2" not in str(caught.value)


def test_ctrl_c_ends_a_process_that_hangs_and_the_store_works_afterwards(s3_url, hanging):
    def interrupt():
        while not hanging.read_text():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    store = Store(s3_url)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        store.checkpoints()
    (pid,) = hanging.read_text().split()
    hanging.unlink()
    round_trip(store)
    assert not is_running(pid)


def test_a_process_may_be_talkative_and_leave_an_agent_behind(s3_url, no_key, aws, key_file, tmp_path):
    script = f"sleep 600 > /dev/null & echo $! > {tmp_path}/agent\nhead -c 300000 /dev/zero >&2\n{key_file()}"
    (aws / "config").write_text(f"[default]\ncredential_process = {program(tmp_path, 'talk', script)}\n")
    try:
        round_trip(s3_url)
    finally:
        os.kill(int((tmp_path / "agent").read_text()), signal.SIGKILL)


def test_a_key_in_the_credentials_file_comes_before_a_process(s3_url, minio, no_key, aws):
    (aws / "config").write_text("[default]\ncredential_process = false\n")
    (aws / "credentials").write_text(f"[default]\n{key_lines(minio.key_id, minio.secret)}")
    round_trip(s3_url)


def test_a_console_login_is_asked_of_the_aws_command(s3_url, no_key, aws, key_file, tmp_path, monkeypatch):
    program(tmp_path, "aws", f'[ "$*" = "configure export-credentials --format process --profile me" ] && {key_file()}')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("AWS_PROFILE", "me")
    (aws / "config").write_text("[profile me]\nlogin_session = arn:aws:iam::1:user/me\n")
    round_trip(s3_url)


@pytest.mark.parametrize("fault", [refusal(400, "ExpiredToken"), "reset"], ids=["refused", "hung up"])
def test_a_key_that_ends_during_an_upload_is_renewed(s3_url, s3_proxy, minio, no_key, aws, key_file, fault):
    old = minio.new_client("sts").assume_role(RoleArn=ROLE, RoleSessionName="me")["Credentials"]
    (aws / "config").write_text(f"[default]\ncredential_process = {key_file(**old | {'Expiration': None})}\n")
    store, refused = round_trip(s3_url), []
    key_file()
    s3_proxy.early_rule = lambda headers: (refused.append(1) or fault) if "x-amz-security-token" in headers else None
    round_trip(store, 2 * MIB)
    assert refused


SSO_PROFILE = "sso_session = corp\nsso_account_id = 1\nsso_role_name = trainer\n"
SSO_SESSION = "sso_region = eu-1\nsso_start_url = https://corp.test/start\n"


@pytest.mark.parametrize(
    ("profile", "config"),
    [
        ("default", f"[default]\n{SSO_PROFILE}[sso-session corp]\n{SSO_SESSION}"),
        ("default", f"[profile default]\n{SSO_PROFILE}[sso-session corp]\n{SSO_SESSION}"),
        ("my work", f"[profile 'my work']\n{SSO_PROFILE}[sso-session  \"corp\"]\n{SSO_SESSION}"),
        (
            "work",
            f"\ufeff[default]\nsso_account_id = 2\n[profile work] # mine\n{SSO_PROFILE}s3 =\n  sso_role_name = other\n"
            f"[sso-session corp]\n{SSO_SESSION}[profile other]\ncredential_process = C:\\x\\key.exe\n",
        ),
    ],
    ids=["usual", "titled default", "quoted", "among others"],
)
def test_single_sign_on_refreshes_its_token(s3_url, minio, no_key, aws, service, monkeypatch, profile, config):
    monkeypatch.setenv("AWS_PROFILE", profile)
    for name in ("SSO", "SSO_OIDC"):
        monkeypatch.setenv(f"AWS_ENDPOINT_URL_{name}", service.endpoint)
    (aws / "config").write_text(config)
    login = {"accessToken": "old", "expiresAt": in_seconds(-1), "refreshToken": "hunter2", "clientId": "c"}
    (aws / "sso/cache").mkdir(parents=True)
    (aws / f"sso/cache/{hashlib.sha1(b'corp').hexdigest()}.json").write_text(
        json.dumps(login | {"clientSecret": "s", "registrationExpiresAt": in_seconds(9999)})
    )
    key = minio.new_client("sts").assume_role(RoleArn=ROLE, RoleSessionName="me")["Credentials"]
    role = {name[0].lower() + name[1:]: value for name, value in key.items()} | {"expiration": 4 * 10**12}

    def rule(request):
        if request.path == "/token" and json.loads(request.body)["refreshToken"] == "hunter2":
            return as_json(accessToken="new", expiresIn=3600)
        is_right = request.path == "/federation/credentials?role_name=trainer&account_id=1"
        return as_json(roleCredentials=role) if is_right and request.headers["x-amz-sso_bearer_token"] == "new" else 401

    service.rule = rule
    round_trip(s3_url)
    assert len(service.requests) == 2
    service.rule = lambda request: (400, request.body)
    text = str(failure_of(s3_url))
    assert "hint: run `aws sso login`" in text and "hunter2" not in text


@pytest.mark.parametrize("token", ["TOKEN", "TOKEN_FILE", None])
def test_a_container_needs_no_switch_and_no_proxy(s3_url, minio, no_key, service, monkeypatch, tmp_path, token):
    key = {"AccessKeyId": minio.key_id, "SecretAccessKey": minio.secret, "Token": "", "Expiration": in_seconds(7000)}
    service.rule = lambda request: as_json(**key)
    (tmp_path / "token").write_text("ticket\n")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{service.endpoint}/key")
    monkeypatch.setenv("http_proxy", service.endpoint)
    monkeypatch.setenv("no_proxy", minio.endpoint.removeprefix("http://"))
    if token:
        monkeypatch.setenv(
            f"AWS_CONTAINER_AUTHORIZATION_{token}", str(tmp_path / "token") if "FILE" in token else "ticket"
        )
    round_trip(s3_url)
    assert [(one.path, one.headers["authorization"]) for one in service.requests] == [("/key", token and "ticket")]


def test_doctor_says_when_a_key_expires_and_whether_it_is_renewed(
    s3_url, s3_proxy, minio, no_key, aws, key_file, monkeypatch
):
    def credentials():
        # The bucket takes no writes, which keeps this short.
        return cli(s3_url, "doctor", status=1)["checks"][0]

    s3_proxy.rule = lambda request: 403 if request.method == "PUT" else None
    assert "no credentials were found" in credentials()["detail"]
    (aws / "config").write_text(f"[default]\ncredential_process = {key_file(Expiration=in_seconds(5 * 3600 + 900))}")
    found = credentials()
    assert found["status"] == "ok" and "in 5 hours" in found["detail"] and "is renewed" in found["detail"]
    export(monkeypatch, minio.new_client("sts").assume_role(RoleArn=ROLE, RoleSessionName="me")["Credentials"])
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", in_seconds(5 * 3600 + 900))
    found = credentials()
    assert found["status"] == "warning" and "in 5 hours" in found["detail"] and "not renewed" in found["detail"]

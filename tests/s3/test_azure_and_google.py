"""Where the keys of `az://` and `gs://` come from. The services that hand out tokens are stand-ins."""

import json
import time
import urllib.parse

import pytest
from s3_servers import Proxy
from s3_support import as_json, cli, failure_of, program, round_trip

import tensorkeep


@pytest.fixture
def az_url(azurite, use, monkeypatch, tmp_path):
    """The account is named by variables, with no key, and there is no `az` to ask for one."""
    url = use(azurite)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", azurite.account)
    monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", f"{azurite.endpoint}/{azurite.account}")
    monkeypatch.setenv("PATH", str(tmp_path))
    return url


@pytest.fixture
def bearer_url(azurite, az_url, monkeypatch):
    """Takes only the bearer token "granted". Azurite takes none without TLS, so a SAS token is put in its place."""

    def rule(request):
        if request.headers["authorization"] != "Bearer granted":
            return 401
        del request.headers["authorization"]
        request.path += "?&"["?" in request.path] + sas

    with Proxy(azurite.port) as proxy:
        sas, proxy.rule = azurite.sas(), rule
        monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", f"{proxy.endpoint}/{azurite.account}")
        yield az_url


def with_clean_up(url):
    store = round_trip(url)
    store.remove("run")
    store.gc()
    return store


@pytest.mark.parametrize("kind", ["key", "sas", "sas in a connection string"])
def test_azure_takes_a_key_or_a_sas_token(azurite, az_url, monkeypatch, kind):
    if kind == "sas in a connection string":
        text = f"BlobEndpoint={azurite.endpoint}/{azurite.account}/;SharedAccessSignature={azurite.sas()}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    else:
        monkeypatch.setenv(
            *{"key": ("AZURE_STORAGE_KEY", azurite.key), "sas": ("AZURE_STORAGE_SAS_TOKEN", f"?{azurite.sas()}")}[kind]
        )
    with_clean_up(az_url)
    assert azurite.sizes(f"{az_url}/log") and not azurite.sizes(f"{az_url}/manifests")


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("AZURE_STORAGE_KEY", "", "set TENSORKEEP_AZURE_INSTANCE_ROLE=1"),
        ("AZURE_STORAGE_KEY", "hunter22", "check the key"),
        ("AZURE_STORAGE_KEY", "hunter2!", "is malformed"),
        ("AZURE_STORAGE_SAS_TOKEN", "hunter2", "is malformed"),
        ("AZURE_STORAGE_CONNECTION_STRING", "hunter2", "not NAME=VALUE"),
        ("AZURE_STORAGE_CONNECTION_STRING", "AccountKey=hunter22", "does not name a storage account"),
        ("AZURE_STORAGE_ACCOUNT", "me:hunter2@a", "name alone"),
        ("AZURE_CLIENT_SECRET", "hunter2", "$AZURE_TENANT_ID"),
    ],
)
def test_a_bad_azure_setting_is_named_and_no_secret_is(az_url, monkeypatch, name, value, says):
    monkeypatch.setenv(name, value)
    text = str(failure_of(az_url, tensorkeep.TensorkeepError))
    assert says in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("code", "is_final"),
    [
        ("BlobImmutableDueToPolicy", True),
        ("ContainerBeingDeleted", True),
        ("AccountIsDisabled", True),
        ("PublicAccessNotPermitted", True),
        ("SnapshotsPresent", True),
        ("ConditionalRequestConflict", False),
    ],
)
def test_a_conflict_that_will_not_pass_is_not_retried(azurite, use, code, is_final):
    def rule(request):
        return left.pop() if left and request.matches("PUT", "packs") else None

    with Proxy(azurite.port) as proxy:
        left, proxy.rule = [(409, b"", {"x-ms-error-code": code})], rule
        url = use(azurite, proxy.endpoint)
        if is_final:
            assert f"409 {code}" in str(failure_of(url))
        else:
            round_trip(url)
    assert sum(request.matches("PUT", "packs") for request in proxy.requests) == (1 if is_final else 2)


def test_a_sas_token_that_only_reads_is_named_with_its_expiry(azurite, az_url, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", azurite.sas("rl"))
    key, write = cli(az_url, "doctor", status=1)["checks"]
    assert key["status"] == "warning" and "2200-01-01" in key["detail"] and "rcwdl" in write["hint"]


@pytest.mark.parametrize("name", ["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"])
def test_azure_asks_entra_for_a_token(bearer_url, service, monkeypatch, tmp_path, name):
    (tmp_path / "token").write_text("hunter2")
    monkeypatch.setenv(name, str(tmp_path / "token") if "FILE" in name else "hunter2")
    for variable, value in {"CLIENT_ID": "me", "TENANT_ID": "corp", "AUTHORITY_HOST": f"{service.endpoint}/"}.items():
        monkeypatch.setenv(f"AZURE_{variable}", value)
    service.rule = lambda request: as_json(access_token="granted", expires_in=3600)
    with_clean_up(bearer_url)
    (asked,) = service.requests
    assert asked.path == "/corp/oauth2/v2.0/token" and b"=hunter2" in asked.body
    service.rule = lambda request: (401, request.body)
    text = str(failure_of(bearer_url))
    assert f"hint: check ${name}" in text and "hunter2" not in text


def test_azure_asks_its_command_line(bearer_url, tmp_path):
    program(tmp_path, "az", "echo 'Please log in' >&2; exit 1")
    assert "Please log in" in str(failure_of(bearer_url))
    program(tmp_path, "az", '[ "$1 $2" = "account get-access-token" ] && echo granted')
    round_trip(bearer_url)


def test_the_managed_identity_is_used_only_when_asked_for(bearer_url, service, monkeypatch):
    service.rule = lambda request: as_json(access_token="granted", expires_on=str(int(time.time()) + 3600))
    monkeypatch.setenv("IDENTITY_ENDPOINT", f"{service.endpoint}/identity")
    assert "TENSORKEEP_AZURE_INSTANCE_ROLE=1" in str(failure_of(bearer_url)) and not service.requests
    monkeypatch.setenv("TENSORKEEP_AZURE_INSTANCE_ROLE", "1")
    round_trip(bearer_url)
    assert [request.headers["metadata"] for request in service.requests] == ["true"]


@pytest.fixture
def gs_url(google, use, monkeypatch, tmp_path):
    """There are no credentials yet, and no `gcloud`."""
    url = use(google)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    return url


def issuing(google):
    def rule(request):
        google.tokens.add(token := f"token-{time.monotonic_ns()}")
        return as_json(access_token=token, expires_in=3600)

    return rule


def test_a_gcloud_login_is_renewed_when_its_token_is_refused(google, gs_url, service, tmp_path):
    login = {"type": "authorized_user", "client_id": "c", "client_secret": "s", "refresh_token": "hunter2"}
    (tmp_path / "application_default_credentials.json").write_text(json.dumps(login | {"token_uri": service.endpoint}))
    service.rule = issuing(google)
    store = round_trip(gs_url)
    google.tokens.clear()
    round_trip(store)
    assert [urllib.parse.parse_qs(one.body)[b"refresh_token"] for one in service.requests] == [[b"hunter2"]] * 2
    google.tokens.clear()
    service.rule = lambda request: (400, request.body)
    with pytest.raises(tensorkeep.StorageError, match=r"hint: run `gcloud auth application-default login`$"):
        store.checkpoints()


def test_other_google_credentials_are_left_to_gcloud(google, gs_url, tmp_path):
    path = tmp_path / "application_default_credentials.json"
    for text, says in [
        ('"hunter2"', "not a valid file of Google credentials"),
        ('{"type": "external_account"}', "install gcloud"),
    ]:
        path.write_text(text)
        assert says in str(error := failure_of(gs_url)) and "hunter2" not in str(error)
    google.tokens.add("granted")
    program(tmp_path, "gcloud", '[ "$*" = "auth application-default print-access-token" ] && echo granted')
    round_trip(gs_url)


def test_the_machines_service_account_is_used_only_when_asked_for(google, gs_url, service, monkeypatch):
    service.rule = issuing(google)
    monkeypatch.setenv("GCE_METADATA_HOST", service.endpoint.removeprefix("http://"))
    assert "needs a key" in str(failure_of(gs_url)) and not service.requests
    monkeypatch.setenv("TENSORKEEP_GCP_INSTANCE_ROLE", "1")
    round_trip(gs_url)
    assert [request.headers["metadata-flavor"] for request in service.requests] == ["Google"]
    service.rule = lambda request: 404
    assert "cannot get credentials from the machine's service account" in str(failure_of(gs_url))

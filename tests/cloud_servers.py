"""Microsoft's emulator of Azure Blob Storage, a stand-in for Google Cloud Storage, and a proxy. All on 127.0.0.1."""

import base64
import contextlib
import json
import secrets
import select
import socket
import socketserver
import threading
import urllib.parse
from pathlib import Path

from s3_servers import BUCKET, HOST, Proxy, Request, Server, object_name


class Azurite(Server):
    """An Azure Blob Storage server with a dummy key of its own."""

    scheme, account = "az", "tests"

    def __init__(self, directory):
        self.directory, self.key = Path(directory), base64.b64encode(secrets.token_bytes(32)).decode()

    def command(self):
        command = ["azurite-blob", "--disableTelemetry", "--silent", "--skipApiVersionCheck"]
        command += ["--blobHost", HOST, "--blobPort", str(self.port), "--location", self.directory]
        return command, {"AZURITE_ACCOUNTS": f"{self.account}:{self.key}"}

    def is_ready(self):
        return "successfully listens" in self.log.read_text()

    def create_bucket(self):
        self.client.create_container()

    def new_client(self, **options):
        from azure.storage.blob import ContainerClient

        (text,) = self.environment().values()
        return ContainerClient.from_connection_string(text, BUCKET, use_env_settings=False, **options)

    def environment(self, endpoint=None):
        fields = {"DefaultEndpointsProtocol": "http", "AccountName": self.account, "AccountKey": self.key}
        fields["BlobEndpoint"] = f"{endpoint or self.endpoint}/{self.account}"
        return {"AZURE_STORAGE_CONNECTION_STRING": "".join(f"{name}={value};" for name, value in fields.items())}

    def sas(self, permission="rcwdl", expiry="2200-01-01T00:00:00Z"):
        from azure.storage.blob import generate_container_sas

        return generate_container_sas(self.account, BUCKET, self.key, permission=permission, expiry=expiry)

    def sizes(self, url):
        prefix = object_name(url) + "/"
        return {blob.name.removeprefix(prefix): blob.size for blob in self.client.list_blobs(prefix)}

    def read(self, url):
        return self.client.download_blob(object_name(url)).readall()

    def write(self, url, data):
        self.client.upload_blob(object_name(url), data, overwrite=True)

    def delete(self, url):
        self.client.delete_blob(object_name(url))


class Google(Proxy):
    """Speaks the part of Google's XML API that a store uses, and keeps the objects in a MinIO. It is not Google.

    It takes the tokens in `tokens`, and those that its service account has signed. It has the methods of `Minio`.
    """

    def __init__(self, minio, directory):
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import rsa

        super().__init__(minio.port)
        self.port, self.tokens, self.keeps_requests = self.server_port, set(), False
        self.minio = minio.with_bucket(f"google-{secrets.token_hex(4)}", public=["s3:*"])
        self.key, self.key_file = rsa.generate_private_key(65537, 2048), Path(directory) / "service-account.json"
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        account = {"type": "service_account", "client_email": "tests@example.test", "private_key_id": "1"}
        self.key_file.write_text(json.dumps(account | {"private_key": self.key.private_bytes(*form).decode()}))

    def environment(self, endpoint=None):
        return {
            "GOOGLE_APPLICATION_CREDENTIALS": str(self.key_file),
            "STORAGE_EMULATOR_HOST": endpoint or self.endpoint,
        }

    def new_url(self):
        return f"gs://{BUCKET}/{secrets.token_hex(8)}"

    def __getattr__(self, name):
        if name in ("sizes", "read", "write", "delete"):
            return getattr(self.minio, name)
        raise AttributeError(name)

    def takes(self, token):
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        if token not in self.tokens:
            signed, _, signature = token.rpartition(".")
            with contextlib.suppress(InvalidSignature, ValueError):
                signature = base64.urlsafe_b64decode(signature + "==")
                self.key.public_key().verify(signature, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
                self.tokens.add(token)
        return token in self.tokens

    def forward(self, request):
        if not self.takes(request.headers.get("authorization", "").removeprefix("Bearer ")):
            return _error(401, "AuthenticationRequired")
        path, mark, query = request.path.partition("?")
        _, bucket, *name = path.split("/", 2)
        if urllib.parse.unquote(bucket) != BUCKET:
            return _error(404, "NoSuchBucket")
        path = "/".join(["", self.minio.bucket, *(urllib.parse.quote(urllib.parse.unquote(one)) for one in name)])
        # Google looks at If-None-Match only when reading. A write is conditional on the generation, where 0 is none.
        headers = {name: request.headers[name] for name in ("range", "content-type") if name in request.headers}
        if request.headers["x-goog-if-generation-match"] == "0":
            headers["if-none-match"] = "*"
        if request.method == "DELETE" and super().forward(Request("HEAD", path, {}, b""))[0] == 404:
            return _error(404, "NoSuchKey")
        status, body, answered = super().forward(Request(request.method, path + mark + query, headers, request.body))
        kept = {name: value for name, value in answered.items() if not name.startswith(("x-amz-", "x-minio-"))}
        return status, body, kept | {"x-goog-generation": "1"}


def _error(status, code):
    return status, f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code></Error>".encode(), {}


class Tunnel(socketserver.ThreadingTCPServer):
    """An HTTP proxy that leads every CONNECT to one port of this machine, and lists the `targets` asked for."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port, login=None):
        super().__init__((HOST, 0), _Tunnelling)
        self.port, self.login, self.targets = port, login, []
        self.address = f"{HOST}:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnelling(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        first, *headers = iter(lambda: self.rfile.readline().decode().strip(), "")
        login = self.server.login and f"Proxy-Authorization: Basic {base64.b64encode(self.server.login).decode()}"
        if not first.startswith("CONNECT ") or (login and login not in headers):
            return self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        self.server.targets.append(first.split()[1])
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.server.port)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(1 << 20)):
                        return
                    other[ready].sendall(data)

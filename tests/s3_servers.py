"""A real MinIO, and a proxy that counts requests and injects faults. Both listen on 127.0.0.1 only."""

import contextlib
import copy
import dataclasses
import http.client
import http.server
import json
import os
import secrets
import socket
import ssl
import struct
import subprocess
import threading
import time
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "checkpoints"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def object_name(url):
    return url.split("/", 3)[3]


class Server:
    """A program that serves one bucket on a free port, for as long as the `with` block lasts.

    Tests reach into the bucket with its `sizes`, `read`, `write` and `delete`, which take URLs.
    """

    bucket, certificate = BUCKET, None

    def __enter__(self):
        self.port, self.log = free_port(), self.directory / "server.log"
        self.endpoint = f"{'https' if self.certificate else 'http'}://{HOST}:{self.port}"
        command, environment = self.command()
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                command, env={"PATH": os.environ["PATH"]} | environment, stdout=log, stderr=log
            )
        try:
            deadline = time.monotonic() + 120
            while not self.is_ready():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{self.log.read_text()}")
                time.sleep(0.05)
            self.client = self.new_client()
            self.create_bucket()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def new_url(self):
        return f"{self.scheme}://{self.bucket}/{secrets.token_hex(8)}"


class Minio(Server):
    """An S3 server with a dummy key of its own.

    `settings` are more of its variables. It uses TLS if `directory` has `certs/public.crt` and `certs/private.key`.
    """

    scheme = "s3"

    def __init__(self, directory, **settings):
        self.directory, self.settings = Path(directory), settings
        self.certificate = next(map(str, self.directory.glob("certs/public.crt")), None)
        self.key_id, self.secret = f"id{secrets.token_hex(6)}", f"secret{secrets.token_hex(12)}"

    def command(self):
        environment = {"HOME": str(self.directory), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        environment |= {"MINIO_ROOT_USER": self.key_id, "MINIO_ROOT_PASSWORD": self.secret}
        command = ["minio", "server", "--quiet", "--address", f"{HOST}:{self.port}"]
        command += ["--certs-dir", self.directory / "certs", self.directory / "data"]
        return command, environment | self.settings

    def is_ready(self):
        connection = http.client.HTTPConnection(HOST, self.port, timeout=10)
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection(HOST, self.port, timeout=10, context=context)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False

    def create_bucket(self):
        self.client.create_bucket(Bucket=BUCKET)

    def new_client(self, service="s3", **options):
        import boto3
        import botocore.config
        import botocore.session

        # No profile of whoever runs this may count.
        ignored = {"profile": (None, None, None, None)}
        ignored |= dict.fromkeys(["config_file", "credentials_file"], (None, None, os.devnull, None))
        key = {"aws_access_key_id": self.key_id, "aws_secret_access_key": self.secret}
        region = self.settings.get("MINIO_SITE_REGION", "us-east-1")
        session = boto3.Session(botocore_session=botocore.session.Session(ignored), region_name=region, **key)
        config = botocore.config.Config(proxies={}, defaults_mode="legacy", **options)
        return session.client(service, endpoint_url=self.endpoint, config=config, verify=self.certificate)

    def with_bucket(self, name, public=(), **options):
        """The same server with a new bucket, on which anybody may do the `public` actions."""
        other = copy.copy(self)
        other.bucket = name
        self.client.create_bucket(Bucket=name, **options)
        if public:
            resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
            rule = {"Effect": "Allow", "Principal": "*", "Action": public, "Resource": resources}
            self.client.put_bucket_policy(
                Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
            )
        return other

    def environment(self, endpoint=None):
        """The variables that lead a store here, or to a proxy at `endpoint`."""
        key = {"AWS_ACCESS_KEY_ID": self.key_id, "AWS_SECRET_ACCESS_KEY": self.secret}
        return key | {"AWS_ENDPOINT_URL": endpoint or self.endpoint}

    def sizes(self, url):
        """The size of each object under `url`, by the rest of its name."""
        prefix = object_name(url) + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return {one["Key"].removeprefix(prefix): one["Size"] for page in pages for one in page.get("Contents", [])}

    def read(self, url):
        return self.client.get_object(Bucket=self.bucket, Key=object_name(url))["Body"].read()

    def write(self, url, data):
        self.client.put_object(Bucket=self.bucket, Key=object_name(url), Body=data)

    def delete(self, url):
        self.client.delete_object(Bucket=self.bucket, Key=object_name(url))


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes
    received: int = 0
    """How many bytes of a body the proxy sent back."""

    def matches(self, method, part):
        return self.method == method and part in self.path


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a port, and lists them in `requests`. `rule(request)` returns a fault, or `None`:

    - `"reset"`, `"stall"`: the request goes nowhere, and the connection is reset, or is silent until the proxy ends.
    - `"lose"`, `"lose and stall"`: the same, after the request was carried out.
    - `"cut"`: half of the answer's body arrives.
    - A status, or a status with a body and perhaps headers: the answer, in place of the server's.
    - A function, which rewrites the body of the answer.
    """

    request_queue_size = 128
    keeps_requests = True

    def __init__(self, port):
        super().__init__((HOST, 0), _Handler)
        self.target, self.endpoint = port, f"http://{HOST}:{self.server_port}"
        self.requests, self.rule, self.ending = [], lambda request: None, threading.Event()
        self.early_rule = lambda headers: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.target)) as connection:
            connection.request(request.method, request.path, request.body or None, dict(request.headers))
            answer = connection.getresponse()
            return answer.status, answer.read(), {name.lower(): value for name, value in answer.getheaders()}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        """`early_rule(headers)` may answer or hang up before the body is sent, as a server that refuses a key does."""
        fault = self.server.early_rule(self.headers)
        if fault is None:
            return super().handle_expect_100()
        if fault != "reset":
            self.answer(Request(self.command, self.path, self.headers, b""), *fault)
        self.close_connection = True
        return False

    def handle(self):
        with contextlib.suppress(ssl.SSLError, ConnectionError, http.client.IncompleteRead):
            super().handle()

    def relay(self):
        length = int(self.headers.get("content-length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        if len(request.body) < length:
            return self.reset()
        if self.server.keeps_requests:
            self.server.requests.append(request)
        fault = self.server.rule(request)
        if isinstance(fault, int | tuple):
            return self.answer(request, *(fault if isinstance(fault, tuple) else [fault]))
        if fault not in ("reset", "stall"):
            status, body, headers = self.server.forward(request)
        if fault in ("stall", "lose and stall"):
            self.server.ending.wait()
        if fault in ("reset", "stall", "lose", "lose and stall"):
            return self.reset()
        self.answer(request, status, fault(body) if callable(fault) else body, headers, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, request, status, body=b"", headers=(), cut=False):
        headers, body = dict(headers), b"" if request.method == "HEAD" else body
        headers.pop("transfer-encoding", None)
        if request.method != "HEAD" or "content-length" not in headers:
            headers["content-length"] = len(body)
        request.received = len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass

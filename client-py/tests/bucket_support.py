"""A real S3 server on loopback, and a proxy before it that can fail as networks and clouds do.

Every test gets an endpoint and credentials from the `bucket` fixture, so that no client ever turns
to a cloud's metadata service.
"""

import contextlib
import hashlib
import hmac
import http.client
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode
from xml.etree import ElementTree

import pytest
from shard_support import free_ports
from support import BACKEND, ROOT, cli, eventually

BUCKET = "graphs"
ACCESS_KEY, SECRET_KEY = "AKIAHOPFEEDTESTS", "the-secret-of/the+tests"
EDGES = "src,dst\n0,1\n1,2\n"
CONDITIONS = ("if-match", "if-none-match")

once_for_both_backends = pytest.mark.skipif(
    BACKEND == "open", reason="it does not depend on the backend, and has run with the other"
)


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # The connection is cut after so many bytes of the body.
    cut: int | None = None


def error_reply(status, code, more=""):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{more}</Message></Error>".encode())


def _exchange(port, method, target, body, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, target, body, headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.read(), {k.lower(): v for k, v in reply.getheaders()})


class S3:
    """SeaweedFS, and just enough of a client to look into it."""

    def __init__(self, program, folder):
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        roles = ("master", "volume", "filer", "s3")
        names = [f"{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port, self._log, self._ports = ports["s3.port"], folder / "log", ports.values()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        flags = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "dir": folder,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "master.volumeSizeLimitMB": 1000,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [program, "server", *(f"-{name}={value}" for name, value in flags.items())],
                stdout=log,
                stderr=log,
                cwd=folder,
                # A young master takes 15 seconds to make more than one volume for a bucket.
                env={"HOME": folder, "TMPDIR": folder, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
            )

    def is_ready(self):
        assert self.process.poll() is None, self._log.read_text()[-2000:]
        with contextlib.suppress(OSError):
            self.request("PUT", f"/{BUCKET}")
            return self.request("PUT", f"/{BUCKET}/ready", body=b"ready").status == 200

    def stop(self):
        self.process.kill()
        self.process.wait()
        # No flag moves these.
        for port in self._ports:
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink()

    def request(self, method, path, query=None, body=b""):
        """Signed with Signature Version 4."""
        now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body)
        path, query = quote(path), urlencode(sorted((query or {}).items()), quote_via=quote)
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": digest.hexdigest(),
            "x-amz-date": now,
        }
        lines, names = [f"{name}:{value}" for name, value in headers.items()], ";".join(headers)
        canonical = "\n".join([method, path, query, *lines, "", names, digest.hexdigest()])
        scope = f"{now[:8]}/us-east-1/s3/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        key = f"AWS4{SECRET_KEY}".encode()
        for part in [*scope.split("/"), text]:
            key = hmac.digest(key, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, "
            f"Signature={key.hex()}"
        )
        return _exchange(self.port, method, f"{path}?{query}".rstrip("?"), body, headers)


class Bucket:
    """A folder of the bucket that is one test's own. Keys are relative to it."""

    _numbers = itertools.count()

    def __init__(self, s3):
        self.s3, self._prefix = s3, f"test{next(self._numbers)}/"

    def url(self, key=""):
        return f"s3://{BUCKET}/{self._prefix}{key}"

    def _call(self, method, key, body=b""):
        reply = self.s3.request(method, f"/{BUCKET}/{self._prefix}{key}", body=body)
        assert reply.status < 300, reply
        return reply.body

    def put(self, key, content):
        self._call("PUT", key, content.encode() if isinstance(content, str) else content)
        return self.url(key)

    def put_folder(self, key, folder):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{key}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(key)

    def get(self, key):
        return self._call("GET", key)

    def delete(self, key):
        self._call("DELETE", key)

    def names(self, folder):
        """Of up to 1,000 objects."""
        query = {"list-type": 2, "prefix": f"{self._prefix}{folder}/"}
        page = ElementTree.fromstring(self.s3.request("GET", f"/{BUCKET}", query).body)
        return {key.text.removeprefix(query["prefix"]) for key in page.iterfind(".//{*}Key")}

    def files(self, folder):
        return {name: self.get(f"{folder}/{name}") for name in self.names(folder)}


@pytest.fixture(scope="session")
def s3():
    installed = ROOT / ".cache/seaweedfs/bin"
    program = shutil.which("weed", path=f"{installed}{os.pathsep}{os.environ.get('PATH', '')}")
    if not program:
        pytest.skip("SeaweedFS is not installed: run `make environments`, or put weed on PATH")
    # Not pytest's folder, since the paths of sockets must be short.
    with tempfile.TemporaryDirectory() as folder:
        server = S3(program, Path(folder))
        try:
            eventually(server.is_ready, seconds=180)
            yield server
        finally:
            server.stop()


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """It also points this process and its children at the server, and at the cache `cache`."""
    for name in list(os.environ):
        if name.startswith(
            ("AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT": s3.endpoint,
        "AWS_METADATA_ENDPOINT": s3.endpoint,
        "AWS_ALLOW_HTTP": "true",
        # A request that a rule holds would be sent again, and counted twice.
        "AWS_TIMEOUT": "10m",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "HOPFEED_CACHE_DIR": str(tmp_path / "cache"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return Bucket(s3)


class Request(BaseHTTPRequestHandler):
    """What a rule of the proxy is given."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        return _exchange(self.server.s3.port, self.command, self.path, self.body, self.headers)

    def forward_changed(self, **query):
        """With other parameters, and without its conditions."""
        return self.server.s3.request(self.command, self.key, self.query | query, self.body)

    def is_data(self, method):
        return self.command == method and self.name.endswith(".hop") and "probe" not in self.name

    def is_publication(self):
        return (self.command, self.name) == ("PUT", "manifest.json")

    def answer(self):
        path, _, query = self.path.partition("?")
        self.key, self.query = unquote(path), dict(parse_qsl(query, keep_blank_values=True))
        self.name = self.key.rpartition("/")[2]
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = self.server.rule(self)
        self.server.seen.append((self.command, self.name, self.headers.get("range")))
        self.close_connection = reply is None or reply.cut is not None
        if reply is not None:
            self.send_response_only(reply.status)
            for name, value in ({"content-length": len(reply.body)} | reply.headers).items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body[: reply.cut])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()


class Proxy(ThreadingHTTPServer):
    """`rule` gives the `Reply` to each `Request`, or None to hang up."""

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), Request)
        self.s3, self.rule, self.seen = s3, Request.forward, []
        self.tls = None
        # Set at the end of the test, so that a rule may wait for it.
        self.released = threading.Event()

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True)
        return connection, address

    def data_files(self, method):
        """The names of those that were asked for since the last call, as often as they were."""
        seen, self.seen = self.seen, []
        names = (name for each, name, _ in seen if each == method and "probe" not in name)
        return sorted(name for name in names if name.endswith(".hop"))


@pytest.fixture
def proxy(bucket, monkeypatch):
    """All of hopfeed's requests go through it, and those of `bucket` do not."""
    with Proxy(bucket.s3) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.released.set()
        server.shutdown()


@contextlib.contextmanager
def killed_at_the_end(command, **pipes):
    """Also if the test fails, since the proxy may be holding its request."""
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def succeeds(*arguments):
    done = cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(*arguments):
    """Returns the error, with all that was logged before it."""
    done = cli(*arguments)
    assert done.returncode == 1, done.stderr
    return done.stderr


def by_stem(files):
    """A store's data without the digits in its names, which differ in a bucket."""
    stems = {name.rpartition("-")[0]: data for name, data in files.items() if name.endswith(".hop")}
    # The manifests of earlier versions hold such names.
    return {stem: data for stem, data in stems.items() if not stem.startswith("version")}


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

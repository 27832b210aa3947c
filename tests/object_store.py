"""A real S3 server on loopback (moto's), behind a proxy that records requests and breaks connections.

    with ObjectStore() as store:                  # takes a second or two, so share it among a module's tests
        url = store.upload(folder)                # "s3://bucket-1"
        store.faults += [Cut(1000), 503, STALL]   # for the next three downloads
        store.cut_every = 5                       # and break each fifth download halfway
        store.rule = lambda request: 503 if request.method == "PUT" else None   # for any request
        Shards(url, storage_options=store.options)

Other processes find the store through `store.environment`. Both ways name the endpoint, so nothing asks AWS.
"""

import contextlib
import http.client
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
STALL = "stall"
"""A fault: the request gets no answer."""
_SIGNED = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"}
# It ends when its standard input does, so a killed test leaves no server behind.
_SERVER = """
import logging, sys, threading
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.disable()
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()
"""


class Cut(NamedTuple):
    """A fault: the connection ends after this much of the body."""

    after_bytes: int


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


class ObjectStore:
    def __init__(self):
        self._moto = subprocess.Popen(
            [sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._moto_port = int(self._moto.stdout.readline())
        self._lock, self._ended, self._buckets = threading.Lock(), threading.Event(), 0
        self.reset()
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), _Proxy)
        self._proxy.store = self
        self._proxy.socket.listen(128)
        threading.Thread(target=self._proxy.serve_forever, args=[0.02], daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._proxy.server_port}"
        self.direct_endpoint = f"http://127.0.0.1:{self._moto_port}"
        """Without the proxy, for measuring speed."""
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def reset(self):
        """Forget the requests and the faults, but not the objects."""
        self.requests = []
        self.faults = []
        """One for each of the next downloads: a `Cut`, an HTTP status, `STALL`, or None for no fault."""
        self.cut_every = 0
        self.refusing = False
        """Whether every request gets S3's answer to a wrong key."""
        self.ignoring_ranges = False
        self.rule = None
        """Gives any request's fault, or None. The request waits for as long as that takes."""

    @property
    def downloads(self):
        return [request for request in self.requests if request.range]

    def upload(self, folder, bucket=None):
        """Copy a folder's files to a bucket, by default a new one. Anyone may read them, also over HTTP."""
        self._buckets += 1
        bucket = bucket or f"bucket-{self._buckets}"
        self._put(f"/{bucket}", b"")
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self._put(f"/{bucket}/{quote(str(path.relative_to(folder)))}", path.read_bytes())
        return f"s3://{bucket}"

    def new_bucket(self):
        self._buckets += 1
        self._put(f"/bucket-{self._buckets}", b"")
        return f"s3://bucket-{self._buckets}"

    def names(self, url):
        """Of the objects under a URL, from there. Like `read` and `write`, it goes round the proxy."""
        bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
        listing = self.read(f"s3://{bucket}?list-type=2&prefix={prefix}").decode()
        return sorted(key.removeprefix(prefix) for key in re.findall("<Key>(.*?)</Key>", listing))

    def read(self, url):
        status, _, answer = self._ask_moto("GET", url.removeprefix("s3:/"), _SIGNED, b"")
        assert status == 200, answer
        return answer

    def write(self, url, content):
        self._put(url.removeprefix("s3:/"), content)

    def download(self, url, folder):
        for name in self.names(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{url}/{name}"))
        return folder

    def _put(self, path, body):
        headers = {"x-amz-acl": "public-read", "Content-Type": "application/octet-stream", **_SIGNED}
        status, _, answer = self._ask_moto("PUT", path, headers, body)
        assert status == 200, answer

    def _ask_moto(self, method, path, headers, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._moto_port)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def _fault_for(self, request):
        if (rule := self.rule) and (fault := rule(request)):
            return fault
        with self._lock:
            self.requests.append(request)
            if self.refusing or not request.range:
                return 403 if self.refusing else None
            if self.faults:
                return self.faults.pop(0)
            return "halfway" if self.cut_every and len(self.downloads) % self.cut_every == 0 else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._proxy.shutdown()
        self._proxy.server_close()
        self._moto.kill()
        self._moto.communicate()


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        store = self.server.store
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = store._fault_for(Request(self.command, self.path, self.headers.get("Range")))
        if fault == STALL:
            store._ended.wait()
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = "InvalidAccessKeyId" if fault == 403 else "InternalError"
            # S3, too, quotes the key's id in its answer.
            body = f"<Error><Code>{code}</Code><Message>{KEY}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", str(len(body)))]
        else:
            if store.ignoring_ranges:
                del self.headers["Range"]
            status, headers, body = store._ask_moto(self.command, self.path, dict(self.headers), sent)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if isinstance(fault, Cut) or fault == "halfway":
            body = body[: len(body) // 2 if fault == "halfway" else fault.after_bytes]
            self.close_connection = True
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

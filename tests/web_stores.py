"""Mocks on loopback: a folder's files as a web server, S3, the Hugging Face Hub and Google's store give them.

with WebStores(folder) as stores:
    stores.rule = lambda request: (429, {"Retry-After": "1"}) if request.range else None
    url, options = stores.place("hf", "a.tar")
    Shards(url, storage_options=options)

It also answers as an HTTP proxy does, for any host. It never connects to one.
"""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

_HUB_API, _GCS_API = "/api/datasets/me/set", "/storage/v1/b/bucket/o"
_DOWNLOADS = re.compile(rf"/(?:files|bucket|cdn)/(.+)|/download{_GCS_API}/(.+)")


class Request(NamedTuple):
    method: str
    target: str
    """As it was sent. A proxy gets the whole URL."""
    range: str | None
    headers: Any
    time: float


class WebStores:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.requests, self.sent_bytes = [], 0
        self.rule = lambda request: None
        """Gives None, or the status and the headers with which to refuse a request."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stores, self._lock = self, threading.Lock()
        self._server.socket.listen(128)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def place(self, protocol, name):
        """A file's URL, and the storage options that keep its library from asking any other host."""
        return {
            "http": (f"{self.endpoint}/files/{name}", {}),
            "s3": (f"s3://bucket/{name}", {"endpoint_url": self.endpoint, "key": "id", "secret": "dummy"}),
            "hf": (f"hf://datasets/me/set/{name}", {"endpoint": self.endpoint, "token": False}),
            "gs": (f"gs://bucket/{name}", {"endpoint_url": self.endpoint, "token": "anon"}),
        }[protocol]

    def refuse(self, status, headers, seconds, which=lambda request: request.range):
        """Refuse `which` requests, for this long from the first. Returns the list that collects them."""
        refused = []

        def rule(request):
            if which(request) and (not refused or request.time < refused[0].time + seconds):
                refused.append(request)
                return status, headers() if callable(headers) else headers

        self.rule = rule
        return refused

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            if refusal := self.rule(request):
                code = "SlowDown" if refusal[0] == 503 else "Refused"
                return *refusal, f"<Error><Code>{code}</Code></Error>".encode()
        url = urlsplit(request.target)
        path, query = unquote(url.path), parse_qs(url.query)
        if (match := _DOWNLOADS.fullmatch(path)) and (file := self.folder / (match[1] or match[2])).is_file():
            return self._download(file, request.range)
        if (name := path.removeprefix("/datasets/me/set/resolve/main/")) != path:
            return 302, {"Location": f"/cdn/{quote(name)}", "X-Linked-Etag": f'"{self._hash(name)}"'}, b""
        if path == _HUB_API:
            found = {"id": "me/set"}
        elif path.startswith(f"{_HUB_API}/tree/main"):
            found = [self._hub_entry(name) for name in self._names()]
        elif path == _GCS_API:
            names = [name for name in self._names() if name.startswith(query.get("prefix", [""])[0])]
            found = {"kind": "storage#objects", "items": [self._gcs_entry(name) for name in names]}
        elif (name := path.removeprefix(f"{_GCS_API}/")) in self._names():
            found = self._gcs_entry(name)
        else:
            return 404, {}, b""
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()

    def _download(self, file, span):
        size, version = file.stat().st_size, str(file.stat().st_mtime_ns)
        headers = {"ETag": f'"{version}"', "x-goog-generation": version}
        if not span:
            return 200, headers, file.read_bytes()
        start, last = map(int, span.removeprefix("bytes=").split("-"))
        with file.open("rb") as opened:
            opened.seek(start)
            body = opened.read(last + 1 - start)
        with self._lock:
            self.sent_bytes += len(body)
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}, body

    def _names(self):
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def _hash(self, name):
        return hashlib.sha256(str((self.folder / name).stat().st_mtime_ns).encode()).hexdigest()

    def _hub_entry(self, name):
        size = (self.folder / name).stat().st_size
        lfs = {"oid": self._hash(name), "size": size, "pointerSize": 130}
        return {"type": "file", "path": name, "size": size, "oid": self._hash(name)[:40], "lfs": lfs}

    def _gcs_entry(self, name):
        status = (self.folder / name).stat()
        return {"name": name, "size": str(status.st_size), "generation": str(status.st_mtime_ns), "etag": "e"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        request = Request(self.command, self.path, self.headers.get("Range"), self.headers, time.monotonic())
        status, headers, body = self.server.stores._answer(request)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_CONNECT = answer

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

"""Real HTTP and S3 servers on loopback that misbehave."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

FAULTS = ("drop", None, "cut", None, "busy", None, None)


class Unreliable(BaseHTTPRequestHandler):
    """Serves a folder, or relays to an S3 server, and spoils replies to GET in turn."""

    def do_GET(self) -> None:
        fault = next(self.server.faults) if self.command == "GET" else None
        self.server.log.append((self.path, self.headers["Range"], fault))
        if fault == "drop":
            return
        status, headers, body = (503, {}, b"") if fault == "busy" else self._reply()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def _reply(self) -> tuple[int, dict, bytes]:
        if isinstance(self.server.origin, int):
            connection = HTTPConnection("127.0.0.1", self.server.origin)
            connection.request(self.command, self.path, headers=dict(self.headers))
            with connection.getresponse() as reply:
                headers = {k: v for k, v in reply.getheaders() if k not in ("Server", "Date")}
                return reply.status, headers, reply.read()
        if self.server.signed not in (None, self.path):
            return 403, {}, b""
        url = urlsplit(self.path)
        named = parse_qs(url.query).get("file")  # as a download script takes it, whatever the path
        path = self.server.origin / (named[0] if named else url.path.lstrip("/"))
        if not path.is_file():
            return 404, {}, b""
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and self.server.ranges:
            return 206, {}, path.read_bytes()[int(span[1]) : int(span[2]) + 1]
        return 200, {}, path.read_bytes()

    def log_message(self, *_) -> None:
        pass


@contextmanager
def serve(origin: Path | int, faults=(None,), ranges: bool = True) -> Iterator[ThreadingHTTPServer]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as server:
        server.origin, server.faults, server.ranges, server.log = origin, cycle(faults), ranges, []
        server.signed = None  # if set, the only path and query that it grants
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serve_s3(folder: Path, faults, monkeypatch) -> Iterator[ThreadingHTTPServer]:
    """`folder` as s3://bucket, behind an unreliable proxy."""
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    store = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    try:
        port = store.get_host_and_port()[1]
        direct = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}")
        if direct.exists("bucket"):  # the servers of one process share their contents
            direct.rm("bucket", recursive=True)
        direct.mkdir("bucket")
        direct.put(f"{folder}/", "bucket", recursive=True)
        with serve(port, faults) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
            s3fs.S3FileSystem.clear_instance_cache()
            yield proxy
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        store.stop()

"""Servers on loopback: files over HTTP with faults and latency, or a proxy with the same."""

import contextlib
import email.utils
import http.client
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from support import free_port, wait_until

KEYS = {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}
_TLS_HANDSHAKE = b"\x16"


@dataclass
class Request:
    method: str
    url: str
    headers: dict[str, str]
    body: bytes
    is_secure: bool = False
    # Of the answer's body.
    sent: int = 0

    @property
    def path(self):
        return unquote(urlsplit(self.url).path)

    @property
    def is_shard_read(self):
        return self.method == "GET" and ".mds" in self.path


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    # The connection is reset, or falls silent, after this many bytes of the body.
    reset_after: int | None = None
    stall_after: int | None = None
    # Between pieces of 1 kB.
    pause: float = 0
    # Sent in chunks, so that it needs no length and can differ from one.
    is_chunked: bool = False

    def flip(self, at=-1):
        self.body = bytearray(self.body)
        self.body[at] ^= 1


class Server(ThreadingHTTPServer):
    """`meddle(request, answer)` may change the answer, or return another."""

    request_queue_size = 512

    def __init__(self, source, latency=0, certificate=None):
        """With a certificate, it also speaks https, on the same port."""
        self.tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if certificate:
            self.tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        super().__init__(("127.0.0.1", 0), _Handler)
        self.source, self.latency = source, latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.options = KEYS | {"endpoint_url": self.url}
        self.requests = []
        self.meddle = lambda request, answer: None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        if not self.tls or request.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            return super().finish_request(request, client_address)
        with self.tls.wrap_socket(request, server_side=True) as secure:
            super().finish_request(secure, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)

    def shard_reads(self):
        return [request for request in self.requests if request.is_shard_read]

    def shard_bytes(self):
        return sum(request.sent for request in self.shard_reads())

    def answer(self, request):
        answer = _file(self.source, request) if isinstance(self.source, Path) else None
        answer = answer or _forward(self.source, request)
        return self.meddle(request, answer) or answer


def _file(root, request):
    try:
        file = (root / request.path.lstrip("/")).open("rb")
    except OSError:
        return Answer(404)
    with file:
        stat = os.fstat(file.fileno())
        etag, size = f'"{stat.st_ino}-{stat.st_ctime_ns}"', stat.st_size
        modified = email.utils.formatdate(stat.st_mtime, usegmt=True)
        headers = {"etag": etag, "last-modified": modified, "accept-ranges": "bytes"}
        if request.headers.get("if-match", etag) != etag:
            return Answer(412)
        if request.method == "HEAD":
            return Answer(200, headers=headers | {"content-length": str(size)})
        if "range" not in request.headers:
            return Answer(200, file.read(), headers)
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        headers["content-range"] = f"bytes {first}-{last}/{size}"
        return Answer(206, os.pread(file.fileno(), last + 1 - first, first), headers)


def _forward(url, request):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as upstream:
        upstream.request(request.method, request.url, request.body or None, request.headers)
        response = upstream.getresponse()
        own = ("connection", "transfer-encoding", "date", "server")
        headers = {name.lower(): v for name, v in response.getheaders() if name.lower() not in own}
        return Answer(response.status, response.read(), headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        is_secure = isinstance(self.connection, ssl.SSLSocket)
        request = Request(self.command, self.path, headers, body, is_secure)
        self.server.requests.append(request)
        time.sleep(self.server.latency)
        answer = self.server.answer(request)
        cut = answer.stall_after if answer.reset_after is None else answer.reset_after
        if cut != 0:
            self.send_response(answer.status)
            framing = {"content-length": len(answer.body)}
            if answer.is_chunked:
                framing = {"transfer-encoding": "chunked"}
            for name, value in (framing | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
        body = b"" if self.command == "HEAD" else answer.body[:cut]
        if answer.is_chunked and self.command != "HEAD":
            chunks = [body[at : at + 100] for at in range(0, len(body), 100)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
        step = 1000 if answer.pause else 1 << 20
        for at in range(0, len(body), step):
            request.sent += len(body[at : at + step])
            self.wfile.write(body[at : at + step])
            time.sleep(answer.pause)
        if answer.stall_after is not None:
            self.server.closing.wait()
        if cut is not None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(*command):
    """Starts a real server on the port that takes the place of "{port}", and gives its URL."""
    if shutil.which(command[0]) is None:
        pytest.skip(f"needs {command[0]}")
    port = free_port()
    words = [str(word).replace("{port}", str(port)) for word in command]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_up():
            assert process.poll() is None, f"{command[0]} did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_up, 0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def rclone(protocol, directory, *options):
    address = ("--addr", "127.0.0.1:{port}")
    return running("rclone", "serve", protocol, directory, *address, "--config", "", *options)


def make_certificate(directory):
    """For 127.0.0.1. Its key is beside it."""
    certificate = directory / "certificate.pem"
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    words += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    words += ["-keyout", certificate.with_suffix(".key"), "-out", certificate]
    subprocess.run(words, check=True, capture_output=True)
    return certificate


def backdate(directory, seconds=100):
    """As if the files had been there for a while."""
    for path in directory.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)
    return directory


def cached(directory):
    return sorted(path for path in directory.glob("shmstream-cache-*/*"))


def stored_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.mds*"))


@contextlib.contextmanager
def watching_disk(directory):
    """Gives a list whose last item is the most bytes that the directory has held."""
    peaks, done = [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            with contextlib.suppress(FileNotFoundError):
                paths = [path for path in directory.rglob("*") if path.is_file()]
                stats = [path.stat() for path in paths]
                # Only a count that no removal has overtaken is of one moment.
                if all(path.exists() for path in paths):
                    taken = sum(min(stat.st_size, stat.st_blocks * 512) for stat in stats)
                    peaks.append(max(peaks[-1], taken))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()

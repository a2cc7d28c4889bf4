"""A loopback S3 server over the benchmark's data, and a proxy that adds latency."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
PIPE_BYTES = 1 << 20


@contextlib.contextmanager
def serving(directory: Path, latency: float, sent=None):
    """Gives the variables for a client. Each subdirectory is a bucket.

    `sent` is a `multiprocessing.Value` that counts the bytes of all answers.
    """
    if shutil.which("rclone") is None:
        pytest.skip("needs rclone 1.65 or later on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = ["rclone", "serve", "s3", directory, "--addr", f"127.0.0.1:{address[1]}"]
    # It hashes each file for its ETag, and then remembers that for this long.
    command += ["--auth-key", f"{KEY},{SECRET}", "--dir-cache-time", "24h", "--config", "", "-q"]
    with contextlib.ExitStack() as stack:
        stack.callback(
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill
        )
        while True:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                break
            time.sleep(0.05)
        if latency or sent:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
            arguments = listener, address, latency, sent
            proxy = multiprocessing.get_context("spawn").Process(target=_relay, args=arguments)
            proxy.start()
            stack.callback(proxy.kill)
            address = listener.getsockname()
        endpoint = f"http://127.0.0.1:{address[1]}"
        yield {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "S3_ENDPOINT_URL": endpoint,
        }


def _relay(listener, address, latency, sent):
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(address)
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_delay_requests, args=(client, server, latency)).start()
        threading.Thread(target=_pass_answers, args=(server, client, sent)).start()


def _delay_requests(client, server, latency):
    with contextlib.suppress(OSError):
        while request := client.recv(1 << 16):
            time.sleep(latency)
            server.sendall(request)
    with contextlib.suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _pass_answers(server, client, sent):
    """Inside the kernel, so that the proxy takes little of the CPUs."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with server, client, open(out), open(into, "w"), contextlib.suppress(OSError):
        while left := os.splice(server.fileno(), into, PIPE_BYTES):
            if sent:
                with sent.get_lock():
                    sent.value += left
            while left:
                left -= os.splice(out, client.fileno(), left)

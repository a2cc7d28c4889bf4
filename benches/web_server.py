"""nginx on loopback, for datasets of so many files or ranges that rclone would be what is timed."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    log_format sizes $body_bytes_sent; access_log sizes.log sizes;
    sendfile on; keepalive_requests 1000000;
    server {{ listen 127.0.0.1:{port}; root "{root}"; }}
}}
"""


@contextlib.contextmanager
def serving_http(directory: Path):
    """Gives its URL, and a function that lists the size of each answer so far."""
    if shutil.which("nginx") is None:
        pytest.skip("needs nginx on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with tempfile.TemporaryDirectory() as scratch:
        text = CONFIGURATION.format(port=address[1], root=directory)
        Path(scratch, "nginx.conf").write_text(text)
        with subprocess.Popen(["nginx", "-p", scratch, "-c", "nginx.conf", "-e", "stderr"]) as run:
            try:
                while run.poll() is None:
                    with contextlib.suppress(OSError), socket.create_connection(address):
                        break
                    time.sleep(0.05)
                log = Path(scratch, "sizes.log")
                yield f"http://127.0.0.1:{address[1]}", lambda: [*map(int, log.read_text().split())]
            finally:
                run.kill()

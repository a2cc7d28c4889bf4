"""Cheap launches: processes forked from a server that has imported torch, but not shmstream.

A launch imports shmstream itself, finds its own job, and runs its exit handlers. Test modules get
the `launch` fixture through `pytest_plugins`, after importing this: PYTEST_DONT_REWRITE.
"""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import pytest

# `make soak` sets it, for the full counts.
IS_SOAK = bool(os.environ.get("SOAK"))

_to_test = None


def tell(message):
    """In a launch: sends something to the test."""
    _to_test.send(message)


def is_released():
    """In a launch: whether the test has let it go on."""
    return _to_test.poll()


def pause(message=None):
    """In a launch: sends something to the test, and waits to be released."""
    tell(message)
    _to_test.recv()


class Launch:
    def __init__(self, server, function, arguments, environment):
        self._server = server
        self._connection, theirs = multiprocessing.Pipe()
        self._status = None
        with theirs:
            server.send("fork")
            send_handle(server, theirs.fileno(), None)
        self.pid = server.recv()
        self._connection.send((dict(os.environ) | environment, pickle.dumps((function, arguments))))

    def receive(self):
        return self._connection.recv()

    def release(self):
        self._connection.send(None)

    def result(self):
        """What the function returned, once the process has ended well."""
        returned = self.receive()
        assert self.wait() == 0, f"the exit status is {self._status}"
        return returned

    def kill(self):
        """Ends the process and its workers, and returns its exit status."""
        if self._status is None:
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()

    def wait(self):
        while self._status is None:
            time.sleep(0.001)
            self._server.send(self.pid)
            self._status = self._server.recv()
        self._connection.close()
        return self._status


@pytest.fixture(scope="session")
def launch_server():
    ours, theirs = multiprocessing.Pipe()
    call = [sys.executable, __file__, str(theirs.fileno())]
    with subprocess.Popen(call, pass_fds=[theirs.fileno()]):
        theirs.close()
        yield ours
        ours.send("stop")


@pytest.fixture
def launch(launch_server, shm_dir, tmp_path):
    """Calls a module's function in a new process, and kills that after the test if need be."""
    launches = []

    def launch(function, *arguments, **environment):
        launches.append(Launch(launch_server, function, arguments, environment))
        return launches[-1]

    yield launch
    for each in launches:
        each.kill()


def as_rank(rank, world_size, port=29500):
    """A launcher's variables. The port only names the job: nothing listens on it."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size}
    variables |= {"LOCAL_WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in variables.items()}


def _serve(connection):
    """Returns only in a launch, with its connection to the test."""
    import torch  # noqa: F401

    assert "shmstream" not in sys.modules
    # Otherwise each launch's collections copy the whole heap.
    gc.freeze()
    while (request := connection.recv()) != "stop":
        if request == "fork":
            handle = recv_handle(connection)
            if (pid := os.fork()) == 0:
                connection.close()
                return Connection(handle)
            os.setpgid(pid, pid)
            os.close(handle)
            connection.send(pid)
        else:
            pid, status = os.waitpid(request, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if pid else None)
    sys.exit()


def _main(handle):
    global _to_test
    _to_test = _serve(Connection(handle))
    environment, call = _to_test.recv()
    os.environ.clear()
    os.environ.update(environment)
    function, arguments = pickle.loads(call)
    tell(function(*arguments))
    # Tearing down the interpreter would copy all of torch's heap, which takes most of a second.
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    # Under its own name, so that launched functions see the same globals.
    import launches

    launches._main(int(sys.argv[1]))

"""Lightning's `ddp_notebook` in a real Jupyter kernel."""

import os
import textwrap
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support import check_fit, leftovers, wait_until

IMPORT = """
    import multiprocessing, pathlib, time
    from fitting import Data, Model, loaders, trainer

    class Stuck(Model):
        def on_train_batch_start(self, batch, index):
            if index == 3:
                (self.out / f"stuck{self.global_rank}").touch()
                while True:
                    time.sleep(0.01)
"""
BUILD = "train, val = loaders(data, 'train')"
FIT = "trainer('ddp_notebook').fit(Model(out, len(train)), train, val)"


@pytest.fixture
def kernel(tmp_path):
    variables = {"PYTHONPATH": str(Path(__file__).parent), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = start_new_kernel(env=os.environ | variables)
    yield manager, client
    client.stop_channels()
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


def test_interrupts_and_rerun_cells(kernel, data, shm_dir, cache_dir):
    manager, client = kernel

    def execute(*cells):
        for cell in cells:
            reply = client.execute(textwrap.dedent(cell), reply=True)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])

    def fit(name, *cells):
        execute(f"out = '{data / name}'", *cells)
        check_fit(data / name)

    def interrupt_a_fit():
        marks = [data / f"stuck{rank}" for rank in range(2)]
        client.execute("trainer('ddp_notebook').fit(Stuck(data), train, val)", stop_on_error=False)
        wait_until(lambda: all(mark.exists() for mark in marks))
        assert leftovers(shm_dir) != []
        manager.interrupt_kernel()
        assert client.get_shell_msg()["content"]["ename"] == "SystemExit"
        for mark in marks:
            mark.unlink()
        execute("for rank in multiprocessing.active_children(): rank.join()")

    execute(IMPORT, f"data = '{data}'", BUILD)
    fit("first", FIT)
    assert leftovers(shm_dir, cache_dir) == []
    interrupt_a_fit()
    assert leftovers(shm_dir, cache_dir) == []
    fit("same-datasets", FIT)
    # A look at a sample gives the kernel a region of its own, before it forks.
    execute("train.dataset[0]")
    interrupt_a_fit()
    fit("new-datasets", BUILD, FIT)
    fit("setup", "trainer('ddp_notebook').fit(Model(out), Data(lambda: loaders(data, 'val')))")
    manager.shutdown_kernel()
    assert leftovers(shm_dir, cache_dir) == []

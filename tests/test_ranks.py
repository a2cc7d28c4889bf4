"""Ranks under real launchers, with an all-reduce on every step."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import check_training, free_port, leftovers

TORCHRUN = ["-m", "torch.distributed.run"]
TRAIN = """
    import sys, torch
    from training import build, join_and_train

    if __name__ == "__main__":
        dataset = build(sys.argv[1])
        if len(sys.argv) > 2:
            arguments = (dataset, 2, f"file://{sys.argv[2]}")
            torch.multiprocessing.start_processes(
                join_and_train, arguments, nprocs=2, start_method=sys.argv[3]
            )
        else:
            join_and_train(-1, dataset)
"""


def test_torchrun(run, uneven, shm_dir, cache_dir):
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=3"]
    check_training(run(TRAIN, uneven, launcher=launcher), 3)
    assert leftovers(shm_dir, cache_dir) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_known_only_to_the_process_group(run, uneven, tmp_path, shm_dir, cache_dir, method):
    check_training(run(TRAIN, uneven, tmp_path / "rendezvous", method), 2)
    assert leftovers(shm_dir, cache_dir) == []


def test_two_agents_with_unequal_ranks(start, uneven, tmp_path, shm_dir):
    def agent(node, ranks):
        options = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
        launcher = [*TORCHRUN, *options, "--master-addr=127.0.0.1", f"--master-port={port}"]
        roots = {
            "SHMSTREAM_SHM_DIR": f"{shm_dir}/{node}",
            "SHMSTREAM_CACHE_DIR": f"{tmp_path}/{node}",
        }
        return start(TRAIN, uneven, launcher=launcher, ROUNDS="5", **roots)

    port = free_port()
    agents = [agent(0, 2), agent(1, 1)]
    outputs = [process.communicate()[0] for process in agents]
    assert [process.returncode for process in agents] == [0, 0]
    check_training(outputs[0], 3, epochs=10)


def test_an_elastic_restart_sweeps_the_killed_attempt(run, uneven, shm_dir, cache_dir):
    program = """
        import os, signal, sys
        from shmstream import StreamingDataset
        from support import regions

        dataset = StreamingDataset(sys.argv[1], shuffle=True)
        seen = [sample["id"] for sample in dataset]
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        sys.stdout.write(f"{len({region['job'] for region in regions()})} {len(seen)}\\n")
    """
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    assert run(program, uneven, launcher=launcher).splitlines() == ["1 279"] * 2
    assert leftovers(shm_dir, cache_dir) == []


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_open_mpi_without_a_process_group(run, uneven, shm_dir, cache_dir):
    program = """
        import json, sys
        from shmstream._cluster import _launchers
        from shmstream import StreamingDataLoader, StreamingDataset
        from support import ids

        seen = ids(StreamingDataLoader(StreamingDataset(sys.argv[1], shuffle=True), 7))
        sys.stdout.write(json.dumps([_launchers.find_job(), seen]) + "\\n")
    """
    prefix = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-n", "2"]
    (job, first), (same_job, second) = map(
        json.loads, run(program, uneven, prefix=prefix).splitlines()
    )
    assert (job, len(first), len(second)) == (same_job, 279, 279)
    assert set(first + second) == set(range(557))
    assert leftovers(shm_dir, cache_dir) == []


def test_the_demo():
    demo = Path(__file__).parents[1] / "examples/demo.py"
    output = subprocess.check_output([sys.executable, demo, "--files", "60"], text=True)
    assert output.count("equal steps: yes") == output.count("every sample seen: yes") == 2
    assert ": nothing" in output.splitlines()[-1]

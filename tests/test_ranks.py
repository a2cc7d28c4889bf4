"""Ranks under real launchers, with an all-reduce on every step."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import free_port, leftovers, write_numbered

TORCHRUN = ["-m", "torch.distributed.run"]
TRAIN = """
    import json, os, sys
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader
    from shmstream import StreamingDataLoader, StreamingDataset
    from support import decodes, ids

    def train(rank, dataset, rendezvous=None):
        if rendezvous:
            dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
        else:
            dist.init_process_group("gloo")
        epochs = []
        loaders = [StreamingDataLoader(dataset, 7), DataLoader(dataset, 7, num_workers=2)]
        for loader in loaders * int(os.environ.get("ROUNDS", 1)):
            seen, steps = [], 0
            for steps, batch in enumerate(loader, 1):
                seen += ids([batch])
                dist.all_reduce(torch.ones(1))
            assert steps == len(loader)
            epochs.append(seen)
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, epochs)
        assert not torch.cuda.is_initialized()
        if dist.get_rank() == 0:
            print(json.dumps({"ranks": ranks, "decodes": decodes()}))
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        dataset = StreamingDataset(sys.argv[1], shuffle=True)
        assert not dist.is_initialized()
        if len(sys.argv) > 2:
            torch.multiprocessing.start_processes(
                train, (dataset, sys.argv[2]), nprocs=2, start_method=sys.argv[3]
            )
        else:
            train(None, dataset)
"""


@pytest.fixture
def uneven(tmp_path):
    return write_numbered(tmp_path / "d", 557, [5, 52, 500], compression="zstd")


def check_training(output, world_size, epochs=2):
    result = json.loads(output)
    assert len(result["ranks"]) == world_size
    orders = list(zip(*result["ranks"], strict=True))
    assert len(set(map(str, orders))) == epochs
    for epoch in orders:
        assert {len(seen) for seen in epoch} == {-(-557 // world_size)}
        assert {number for seen in epoch for number in seen} == set(range(557))
    assert result["decodes"] == 3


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
        from shmstream import StreamingDataLoader, StreamingDataset, _launchers
        from support import ids

        seen = ids(StreamingDataLoader(StreamingDataset(sys.argv[1], shuffle=True), 7))
        sys.stdout.write(json.dumps([_launchers.find_job(None, None), seen]) + "\\n")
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

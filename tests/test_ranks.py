"""Ranks under real launchers, with an all-reduce on every step."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ids, leftovers, write_numbered
from torch.utils.data import DataLoader

from shmstream import StreamingDataset
from shmstream.errors import ConfigError

TRAIN = """
    import json, sys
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
        for loader in (StreamingDataLoader(dataset, 7), DataLoader(dataset, 7, num_workers=2)):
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


def check_training(output, world_size):
    result = json.loads(output)
    assert len(result["ranks"]) == world_size
    first, second = zip(*result["ranks"], strict=True)
    assert first != second
    for epoch in (first, second):
        assert {len(seen) for seen in epoch} == {-(-557 // world_size)}
        assert {number for seen in epoch for number in seen} == set(range(557))
    assert result["decodes"] == 3


def test_torchrun(run, uneven, shm_dir, cache_dir):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    check_training(run(TRAIN, uneven, launcher=launcher), 3)
    assert leftovers(shm_dir, cache_dir) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_known_only_to_the_process_group(run, uneven, tmp_path, shm_dir, cache_dir, method):
    check_training(run(TRAIN, uneven, tmp_path / "rendezvous", method), 2)
    assert leftovers(shm_dir, cache_dir) == []


def test_variables_are_read_when_needed_not_at_construction(plain, monkeypatch):
    dataset = StreamingDataset(plain)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(dataset) == 52
    assert ids(DataLoader(dataset, 2))[:4] == [2, 3, 6, 7]


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": "1"},
        {"RANK": "0"},
        {"WORLD_SIZE": "2"},
        {"RANK": "2", "WORLD_SIZE": "2"},
        {"RANK": "first", "WORLD_SIZE": "2"},
    ],
    ids=str,
)
@pytest.mark.parametrize("workers", [0, 1])
def test_partial_evidence_is_never_rank_0_of_1(plain, monkeypatch, variables, workers):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    dataset = StreamingDataset(plain)
    assert dataset[3]["id"] == 3
    with pytest.raises(ConfigError, match=next(iter(variables))):
        next(iter(DataLoader(dataset, num_workers=workers)))


def test_the_demo():
    demo = Path(__file__).parents[1] / "examples/demo.py"
    output = subprocess.check_output([sys.executable, demo, "--files", "60"], text=True)
    assert output.count("equal steps: yes") == output.count("every sample seen: yes") == 2
    assert ": nothing" in output.splitlines()[-1]

"""The training loop that every launcher runs, with an all-reduce on every step."""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import decodes, ids
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset


def build(path):
    """From a relative path that then stops leading anywhere."""
    os.chdir(Path(path).parent)
    dataset = StreamingDataset(Path(path).name, shuffle=True)
    os.chdir("/")
    assert not dist.is_initialized()
    return dataset


def train(dataset, rounds=1):
    """Two epochs a round in the default group. Every rank returns the report."""
    epochs = []
    loaders = [StreamingDataLoader(dataset, 7), DataLoader(dataset, 7, num_workers=2)]
    for loader in loaders * rounds:
        seen, steps = [], 0
        for batch in loader:
            seen += ids([batch])
            steps += 1
            dist.all_reduce(torch.ones(1))
        assert steps == len(loader)
        epochs.append(seen)
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, epochs)
    assert not torch.cuda.is_initialized()
    report = json.dumps({"ranks": ranks, "decodes": decodes()})
    dist.barrier()
    return report


def join_and_train(rank, dataset, world_size=-1, rendezvous=None):
    """Prints the report. A rank of -1 is the launcher's."""
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=world_size)
    report = train(dataset, int(os.environ.get("ROUNDS", 1)))
    if dist.get_rank() == 0:
        print(report)
    dist.destroy_process_group()


def watch_example(out, *command, whole=False):
    """Runs a script as it is, and writes the batches that reached its embedding, or their ids."""
    seen = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 256:
            seen.append((inputs[0] if whole else inputs[0][:, 0]).tolist())

    sys.argv = list(command)
    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        runpy.run_path(command[0], run_name="__main__")
    rank = os.environ["LOCAL_RANK"]
    Path(out).mkdir(exist_ok=True)
    Path(out, f"rank{rank}.json").write_text(json.dumps(seen))

"""Trains a tiny next-byte model: `torchrun --nproc-per-node=2 train.py DATA --report=FILE`."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shmstream import StreamingDataLoader, StreamingDataset

CONTEXT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    dataset = StreamingDataset(arguments.data, shuffle=True, shuffle_seed=arguments.seed)
    loader = StreamingDataLoader(dataset, batch_size=128)

    layers = [nn.Embedding(256, 8), nn.Flatten(), nn.Linear(8 * CONTEXT, 256)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    ids, losses = [], []
    started = time.perf_counter()
    for batch in loader:
        text = batch["text"][:, : CONTEXT + 1].long()
        loss = nn.functional.cross_entropy(model(text[:, :-1]), text[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ids.append(batch["id"])
        losses.append(loss.item())
    trained = time.perf_counter()
    for _ in loader:
        pass
    measured = {
        "read_seconds": time.perf_counter() - trained,
        "train_seconds": trained - started,
        "steps": len(losses),
        "expected_steps": len(loader),
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "ids": torch.cat(ids).tolist(),
    }

    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, measured)
    if dist.get_rank() == 0:
        status = subprocess.check_output([sys.executable, "-m", "shmstream", "status", "--json"])
        jobs = [job for job in json.loads(status)["jobs"] if job["job"].startswith("torchrun")]
        regions = [region["path"] for job in jobs for region in job["regions"]]
        arguments.report.write_text(json.dumps({"ranks": ranks, "regions": regions}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

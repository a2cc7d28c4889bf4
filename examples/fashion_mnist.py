"""Trains a small classifier on label-sorted Fashion-MNIST, to show what the shuffle is worth.

    python examples/fashion_mnist.py [DIRECTORY]

DIRECTORY holds the four `.gz` files, as Debian's `dataset-fashion-mnist` installs them. The data is
by Zalando Research, under the MIT licence.
"""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shmstream import MDSWriter, StreamingDataLoader, StreamingDataset

BATCH_SIZE = 64


def read(directory, split):
    images = gzip.decompress((directory / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return torch.tensor(pixels), torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def accuracy(batches, steps, seed, test):
    """After one epoch, with a learning rate that falls to zero."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"]).backward()
        optimizer.step()
        schedule.step()
    return (model(test[0] / 255).argmax(1) == test[1]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "directory", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist"
    )
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    (images, labels), test = (read(arguments.directory, split) for split in ("train", "t10k"))

    with tempfile.TemporaryDirectory() as path:
        columns = {"image": "ndarray:uint8:784", "label": "int"}
        with MDSWriter(out=path, columns=columns, size_limit="48kb") as writer:
            for row in labels.argsort(stable=True):
                writer.write({"image": images[row].numpy(), "label": int(labels[row])})

        def streamed(**options):
            return StreamingDataLoader(StreamingDataset(path, **options), BATCH_SIZE)

        def in_memory(seed):
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            return [
                {"image": images[rows], "label": labels[rows]} for rows in order.split(BATCH_SIZE)
            ]

        orders = {
            "uniform shuffle in memory": in_memory,
            "shmstream, shuffle=True": lambda seed: streamed(shuffle=True, shuffle_seed=seed),
            "shmstream, naive shuffle": lambda seed: streamed(
                shuffle=True, shuffle_seed=seed, shuffle_algo="naive"
            ),
            "shmstream, shuffle=False": lambda _: streamed(),
        }
        for name, make in orders.items():
            loaders = [make(seed) for seed in range(arguments.seeds)]
            results = [accuracy(each, len(each), seed, test) for seed, each in enumerate(loaders)]
            spread = f"{min(results):.2%} to {max(results):.2%}"
            print(f"{name:26} {statistics.mean(results):.2%} ({spread})")


if __name__ == "__main__":
    main()

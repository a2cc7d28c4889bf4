"""Trains a next-byte model with Fabric, and goes on from OUT: `python train_fabric.py DATA OUT`."""

import argparse
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch import nn

from shmstream import StreamingDataLoader, StreamingDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path, help="a file for the checkpoint")
    parser.add_argument("--column", default="text", help="an array of byte values, of one length")
    arguments = parser.parse_args()

    fabric = Fabric(devices=2)
    fabric.launch()
    dataset = StreamingDataset(arguments.data, columns=[arguments.column], shuffle=True)
    loader = fabric.setup_dataloaders(StreamingDataLoader(dataset, 8))
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if arguments.out.exists():
        fabric.load(arguments.out, state)

    for _ in range(dataset.next_epoch, 2):
        for step, batch in enumerate(loader):
            text = batch[arguments.column].long()
            loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            if step % 100 == 0:
                fabric.save(arguments.out, state)


if __name__ == "__main__":
    main()

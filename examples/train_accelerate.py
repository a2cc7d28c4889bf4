"""Trains a next-byte model with Accelerate: `accelerate launch train_accelerate.py DATA`."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn

from shmstream import StreamingDataLoader, StreamingDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--column", default="text", help="an array of byte values, of one length")
    arguments = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    # No rank, sampler or set_epoch is needed.
    dataset = StreamingDataset(arguments.data, columns=[arguments.column], shuffle=True)
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = StreamingDataLoader(dataset, 8, device=accelerator.device)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for epoch in range(2):
        for batch in loader:
            text = batch[arguments.column].long()
            loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.2f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()

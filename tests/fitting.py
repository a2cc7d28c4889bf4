"""The Lightning fit that every strategy and launcher runs, on the `data` fixture."""

import collections
import json
import os
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset


def loaders(data, native_split, **options):
    """For training and validation, from relative paths that then stop leading anywhere."""

    def loader(split):
        kind = StreamingDataLoader if split == native_split else DataLoader
        dataset = StreamingDataset(Path(data).name, split=split, shuffle=split == "train")
        return kind(dataset, 8, num_workers=1, **options)

    os.chdir(Path(data).parent)
    both = loader("train"), loader("val")
    os.chdir("/")
    return both


class Data(L.LightningDataModule):
    def __init__(self, make_loaders):
        super().__init__()
        self.make_loaders = make_loaders

    def setup(self, stage):
        self.loaders = self.make_loaders()

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]


class Model(L.LightningModule):
    """Writes the ids that each rank saw into the directory `out`."""

    def __init__(self, out, early_len=None):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.out = Path(out)
        self.seen = collections.defaultdict(list, early_len=early_len)

    def training_step(self, batch):
        self.seen[f"train{self.current_epoch}"] += batch["id"].tolist()
        return self.layer(batch["x"].float()).mean()

    def validation_step(self, batch):
        torch.distributed.all_reduce(torch.ones(1))
        if not self.trainer.sanity_checking:
            self.seen[f"val{self.current_epoch}"] += batch["id"].tolist()

    def on_train_end(self):
        self.out.mkdir(exist_ok=True)
        (self.out / f"rank{self.global_rank}.json").write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def trainer(strategy, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet, **options
    )

"""Real trainers with their default settings, on two gloo ranks."""

import json

import pytest
from support import leftovers, write_numbered

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.fixture
def data(tmp_path):
    """Wildly unequal shards for training, and fewer shards than ranks for validation."""
    write_numbered(tmp_path / "data/train", 101, [1, 10, 90], compression="zstd")
    write_numbered(tmp_path / "data/val", 37, 37, compression="zstd")
    return tmp_path / "data"


def reports(data):
    return [json.loads((data / f"rank{rank}.json").read_text()) for rank in range(2)]


def check_complete(first, second, count):
    assert len(first) == len(second) == -(-count // 2)
    assert set(first + second) == set(range(count))


LIGHTNING = """
    import collections, json, sys
    from pathlib import Path
    import lightning as L, torch
    from torch.utils.data import DataLoader
    from shmstream import StreamingDataLoader, StreamingDataset

    data, strategy, native_split = Path(sys.argv[1]), *sys.argv[2:4]

    def loader(split):
        kind = StreamingDataLoader if split == native_split else DataLoader
        dataset = StreamingDataset(data, split=split, shuffle=split == "train")
        return kind(dataset, 8, num_workers=1, persistent_workers=strategy == "ddp_spawn")

    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.loaders = loader("train"), loader("val")

        def train_dataloader(self):
            return self.loaders[0]

        def val_dataloader(self):
            return self.loaders[1]

    class Model(L.LightningModule):
        def __init__(self, early_len):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
            self.seen = collections.defaultdict(list, early_len=early_len)

        def training_step(self, batch):
            self.seen[f"train{self.current_epoch}"] += batch["id"].tolist()
            return self.layer(batch["x"].float()).mean()

        def validation_step(self, batch):
            torch.distributed.all_reduce(torch.ones(1))
            if not self.trainer.sanity_checking:
                self.seen[f"val{self.current_epoch}"] += batch["id"].tolist()

        def on_train_end(self):
            (data / f"rank{self.global_rank}.json").write_text(json.dumps(self.seen))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    if __name__ == "__main__":
        train, val = loader("train"), loader("val")
        model = Model(len(train))
        trainer = L.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, logger=False,
            enable_checkpointing=False, enable_progress_bar=False,
        )
        if sys.argv[4] == "early":
            trainer.fit(model, train, val)
        else:
            trainer.fit(model, Data())
"""


@pytest.mark.parametrize(
    ("strategy", "native_split", "built"),
    [
        ("ddp", "train", "early"),
        ("ddp", "val", "setup"),
        ("ddp_spawn", "train", "early"),
        ("ddp_fork", "val", "early"),
        ("ddp_fork", "train", "setup"),
    ],
)
def test_lightning(run, data, shm_dir, cache_dir, strategy, native_split, built):
    run(LIGHTNING, data, strategy, native_split, built)
    first, second = reports(data)
    assert first["early_len"] == second["early_len"]
    assert first["train0"] != first["train1"]
    for epoch in range(2):
        check_complete(first[f"train{epoch}"], second[f"train{epoch}"], 101)
        check_complete(first[f"val{epoch}"], second[f"val{epoch}"], 37)
    assert leftovers(shm_dir, cache_dir) == []


def test_fabric(run, data):
    program = """
        import json, sys
        from pathlib import Path
        import torch
        from lightning.fabric import Fabric
        from torch.utils.data import DataLoader
        from shmstream import StreamingDataset

        loader = DataLoader(StreamingDataset(sys.argv[1], split="train", shuffle=True), 8)
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        seen = []
        for batch in fabric.setup_dataloaders(loader):
            fabric.all_reduce(torch.ones(1))
            seen += batch["id"].tolist()
        Path(sys.argv[1], f"rank{fabric.global_rank}.json").write_text(json.dumps(seen))
        fabric.barrier()
    """
    run(program, data)
    check_complete(*reports(data), 101)


def test_twenty_fits_leave_nothing_in_the_process(run, data):
    program = """
        import gc, multiprocessing, os, sys
        import lightning as L, torch
        from torch.utils.data import DataLoader
        from shmstream import StreamingDataLoader, StreamingDataset
        from support import regions, wait_until

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch["x"].float()).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1e-6)

        def fit(kind):
            os.chdir(sys.argv[1])
            loader = kind(StreamingDataset("train", shuffle=True), 8, num_workers=1)
            os.chdir("/")
            L.Trainer(accelerator="cpu", max_steps=3, barebones=True).fit(Model(), loader)

        def held():
            gc.collect()
            counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
            return [*counts, len(multiprocessing.active_children()), len(regions())]

        fit(DataLoader)
        before = held()
        for kind in [DataLoader, StreamingDataLoader] * 10:
            fit(kind)
        wait_until(lambda: all(now <= then for now, then in zip(held(), before)))
        print(held()[2:])
    """
    assert run(program, data).splitlines()[-1] == "[0, 0]"


def test_accelerate(run, data):
    program = """
        import json, sys
        from pathlib import Path
        import torch
        from accelerate import Accelerator
        from accelerate.data_loader import prepare_data_loader
        from torch.utils.data import DataLoader
        from shmstream import ShmStreamError, StreamingDataLoader, StreamingDataset

        def dataset(**options):
            return StreamingDataset(sys.argv[1], split="train", shuffle=True, **options)

        def read(loader):
            try:
                batches = [accelerator.gather(batch["id"]).tolist() for batch in loader]
            except ShmStreamError as error:
                return str(error)
            assert len(batches) == len(loader)
            return sum(batches, [])

        accelerator = Accelerator(cpu=True)
        rank = accelerator.process_index
        loaders = {
            "native": StreamingDataLoader(dataset(), 8),
            "stock": DataLoader(dataset(), 8),
            "workers": DataLoader(dataset(), 8, num_workers=2, persistent_workers=True),
            "explicit": DataLoader(dataset(rank=rank, world_size=2), 8),
        }
        loaders = {name: accelerator.prepare(loader) for name, loader in loaders.items()}
        for workers in (0, 1):
            stock = DataLoader(dataset(), 8, num_workers=workers)
            loaders[f"undispatched{workers}"] = prepare_data_loader(stock, dispatch_batches=False)
        results = {name: [read(loader), read(loader)] for name, loader in loaders.items()}
        Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(results))
        accelerator.end_training()
    """
    run(program, data, launcher=TORCHRUN)
    for results in reports(data):
        for name in ("native", "stock", "workers"):
            first, second = results[name]
            assert first != second
            assert set(first) == set(second) == set(range(101))
        assert "remove rank= and world_size=" in results["explicit"][0]
        for name in ("undispatched0", "undispatched1"):
            assert "use StreamingDataLoader" in results[name][0]


def test_the_transformers_trainer(run, data):
    program = """
        import json, sys
        from pathlib import Path
        import torch
        from transformers import Trainer, TrainingArguments
        from shmstream import StreamingDataset

        seen = []

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def forward(self, id, x):
                seen.append(id.tolist())
                return {"loss": self.layer(x.float()).mean()}

        arguments = TrainingArguments(sys.argv[1], use_cpu=True, num_train_epochs=2)
        dataset = StreamingDataset(sys.argv[1], split="train", shuffle=True)
        Trainer(Model(), arguments, train_dataset=dataset).train()
        Path(sys.argv[1], f"rank{arguments.process_index}.json").write_text(json.dumps(seen))
    """
    run(program, data, launcher=TORCHRUN, HF_HUB_OFFLINE="1")
    first, second = reports(data)
    assert len(first) == len(second) == 14
    for epoch in (slice(7), slice(7, None)):
        assert {n for batch in first[epoch] + second[epoch] for n in batch} == set(range(101))

"""Real trainers with their default settings, on two gloo ranks."""

from pathlib import Path

import pytest
from support import check_complete, check_fit, leftovers, reports, write_numbered

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("strategy", "early_native", "setup_native"),
    [("ddp", "train", "val"), ("ddp_spawn", "train", "val"), ("ddp_fork", "val", "train")],
)
def test_lightning(run, data, shm_dir, cache_dir, strategy, early_native, setup_native):
    program = """
        import functools, sys

        if __name__ == "__main__":
            from fitting import Data, Model, loaders, trainer

            data, strategy, early_native, setup_native = sys.argv[1:]
            make = functools.partial(loaders, data, persistent_workers=strategy == "ddp_spawn")
            train, val = make(early_native)
            trainer(strategy).fit(Model(f"{data}/early", len(train)), train, val)
            module = Data(functools.partial(make, setup_native))
            trainer(strategy).fit(Model(f"{data}/setup"), module)
    """
    run(program, data, strategy, early_native, setup_native)
    check_fit(data / "early")
    check_fit(data / "setup")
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
    check_complete(reports(data), 101)


def test_twenty_fits_from_two_directories_leave_nothing_in_the_process(run, tmp_path):
    program = """
        import gc, multiprocessing, os, sys
        import lightning as L, torch
        from torch.utils.data import DataLoader
        from shmstream import StreamingDataLoader, StreamingDataset
        from support import regions, wait_until

        seen = []

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                seen.extend(batch["id"].tolist())
                return self.layer(batch["x"].float()).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1e-6)

        def fit(kind, directory="0"):
            os.chdir(f"{sys.argv[1]}/{directory}")
            loader = kind(StreamingDataset("train", shuffle=True), 8, num_workers=1)
            os.chdir("/")
            L.Trainer(accelerator="cpu", max_steps=3, barebones=True).fit(Model(), loader)
            assert len(set(seen)) == 24 and {n // 1000 for n in seen} == {int(directory)}
            seen.clear()

        def held():
            gc.collect()
            counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
            return [*counts, len(multiprocessing.active_children()), len(regions())]

        fit(DataLoader)
        before = held()
        for kind, directory in zip([DataLoader, StreamingDataLoader] * 10, "1100" * 5):
            fit(kind, directory)
        wait_until(lambda: all(now <= then for now, then in zip(held(), before)))
        print(held()[2:])
    """
    for n in range(2):
        directory = tmp_path / f"{n}/train"
        write_numbered(directory, 101, [1, 10, 90], first=1000 * n, compression="zstd")
    assert run(program, tmp_path).splitlines()[-1] == "[0, 0]"


def check_example(data):
    """Two epochs of seven steps, each with all the data."""
    first, second = reports(data / "example")
    assert len(first) == len(second) == 14
    assert first[:7] != first[7:]
    for epoch in (slice(7), slice(7, None)):
        assert {n for batch in first[epoch] + second[epoch] for n in batch} == set(range(101))


def test_accelerate(run, data):
    program = """
        import json, sys
        from pathlib import Path
        import torch
        from accelerate import Accelerator
        from accelerate.data_loader import prepare_data_loader
        from torch.utils.data import DataLoader
        from shmstream import ShmStreamError, StreamingDataLoader, StreamingDataset
        from training import watch_example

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
        watch_example(f"{sys.argv[1]}/example", *sys.argv[2:])
    """
    example = [EXAMPLES / "train_accelerate.py", data / "train", "--column=x"]
    run(program, data, *example, launcher=TORCHRUN, CUDA_VISIBLE_DEVICES="")
    check_example(data)
    for results in reports(data):
        for name in ("native", "stock", "workers"):
            first, second = results[name]
            assert first != second
            assert set(first) == set(second) == set(range(101))
        assert "remove rank= and world_size=" in results["explicit"][0]
        for name in ("undispatched0", "undispatched1"):
            assert "use StreamingDataLoader" in results[name][0]


def test_the_transformers_trainer(run, data, tmp_path):
    program = "import sys, training; training.watch_example(*sys.argv[1:])"
    example = [EXAMPLES / "train_transformers.py", data / "train", tmp_path / "out", "--column=x"]
    offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    run(program, data / "example", *example, launcher=TORCHRUN, **offline)
    check_example(data)


def test_the_transformers_trainer_resumes_without_reading(run, data, tmp_path):
    program = """
        import json, sys
        from pathlib import Path
        import torch
        from transformers import Trainer, TrainingArguments
        from shmstream import StreamingDataset

        class Model(torch.nn.Linear):
            def forward(self, id, x):
                if len(seen) == crash_at:
                    raise ZeroDivisionError
                seen.append(id.tolist())
                return {"loss": super().forward(x.float()).mean()}

        def train(out, crash=None, resume=None):
            global seen, read, crash_at
            seen, read, crash_at = [], [], crash
            count = lambda sample: read.append(sample) or sample
            dataset = StreamingDataset(sys.argv[1], split="train", shuffle=True, transform=count)
            arguments = TrainingArguments(
                f"{sys.argv[2]}/{out}", per_device_train_batch_size=5, max_steps=20, save_steps=5,
                use_cpu=True, disable_tqdm=True, report_to=[], learning_rate=0,
            )
            try:
                Trainer(Model(4, 1), arguments, train_dataset=dataset).train(resume)
            except ZeroDivisionError:
                pass
            return seen, len(read)

        whole = train("whole")
        train("crashed", crash=6)
        results = [whole, train("crashed", 11, resume=True), train("crashed", resume=True)]
        rank = torch.distributed.get_rank()
        Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(results))
    """
    run(program, data, tmp_path, launcher=TORCHRUN, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    for rank, ((whole, _), (first, _), (second, read)) in enumerate(reports(data)):
        # The last step of an epoch is padded from the first that Accelerate read.
        assert first[:5] + first[6:] == whole[5:10] + whole[11:16]
        assert rank or first[5] == whole[10]
        assert second == whole[15:]
        assert read <= 61

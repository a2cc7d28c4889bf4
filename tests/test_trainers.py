"""Lightning, Fabric and Accelerate with their default settings, on two gloo ranks."""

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


def test_fabric(run, data):
    program = """
        import itertools, json, sys
        from pathlib import Path
        import torch
        from lightning.fabric import Fabric
        from torch.utils.data import DataLoader
        from shmstream import StreamingDataLoader, StreamingDataset
        from training import watch_example

        def build(kind):
            dataset = StreamingDataset(sys.argv[1], split="train", shuffle=True)
            return fabric.setup_dataloaders(kind(dataset, 8))

        def read(batches):
            return [batch["id"].tolist() for batch in batches if fabric.all_reduce(torch.ones(1))]

        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        loader, states = build(StreamingDataLoader), f"{sys.argv[1]}/{{}}.ckpt"
        results = {"stock": read(build(DataLoader)), "first": read(loader)}
        fabric.save(states.format("end"), {"loader": loader})
        batches = iter(loader)
        results["begun"] = read(itertools.islice(batches, 3))
        fabric.save(states.format("middle"), {"loader": loader})
        results["whole"] = [read(batches), read(loader)]
        for name in ("end", "middle"):
            fabric.load(states.format(name), {"loader": (loader := build(StreamingDataLoader))})
            results[name] = [read(loader), read(loader)]
        Path(sys.argv[1], f"rank{fabric.global_rank}.json").write_text(json.dumps(results))
        watch_example(f"{sys.argv[1]}/example", *sys.argv[2:])
    """
    example = [EXAMPLES / "train_fabric.py", data / "train", data / "state.ckpt", "--column=x"]
    run(program, data, *example, launcher=TORCHRUN, CUDA_VISIBLE_DEVICES="")
    check_example(data)
    ranks = reports(data)
    check_complete([sum(results["first"], []) for results in ranks], 101)
    for results in ranks:
        rest, third = results["whole"]
        assert results["stock"] == results["first"] != results["begun"] + rest != third
        assert results["middle"] == [rest, third]
        assert results["end"] == [results["begun"] + rest, third]


def test_accelerate(run, data):
    program = """
        import json, sys
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        from accelerate import Accelerator, skip_first_batches
        from accelerate.data_loader import prepare_data_loader
        from torch.utils.data import DataLoader, IterableDataset
        from shmstream import ShmStreamError, StreamingDataLoader, StreamingDataset
        from training import watch_example

        class Wrapper(IterableDataset):
            def __init__(self, inner):
                self.inner = inner

            def __iter__(self):
                yield from self.inner

        class Threaded(Wrapper):
            def __iter__(self):
                yield from ThreadPoolExecutor(1).submit(list, super().__iter__()).result()

        class Early(Wrapper):
            "It begins to read before the loop does."

            def __init__(self, inner):
                self.pool = ThreadPoolExecutor(1)
                self.samples = self.pool.submit(iter, inner).result()

            def __iter__(self):
                yield from self.pool.submit(list, self.samples).result()

        class Opaque:
            def __init__(self, inner):
                self.inner = inner

            def __iter__(self):
                return iter(self.inner)

        def dataset(**options):
            return StreamingDataset(sys.argv[1], split="train", shuffle=True, **options)

        def counted():
            return dataset(transform=lambda sample: reads.append(sample["id"]) or sample)

        def undispatched(dataset, stateful=False, **options):
            settings = {"dispatch_batches": False, "use_stateful_dataloader": stateful}
            return prepare_data_loader(DataLoader(dataset, 8, **options), **settings)

        def read(loader):
            gather = accelerator.gather_for_metrics if is_metric else accelerator.gather
            try:
                batches = [gather(batch["id"]).tolist() for batch in loader]
            except ShmStreamError as error:
                return str(error)
            assert not hasattr(loader.dataset, "_core") or len(batches) == len(loader)
            return sum(batches, [])

        accelerator, reads, is_metric = Accelerator(cpu=True), [], False
        rank = accelerator.process_index
        loaders = {
            "native": StreamingDataLoader(dataset(), 8),
            "stock": DataLoader(dataset(), 8),
            "workers": DataLoader(dataset(), 8, num_workers=2, persistent_workers=True),
            "explicit": DataLoader(dataset(rank=rank, world_size=2), 8),
            "threaded": DataLoader(Threaded(dataset()), 8),
        }
        loaders = {name: accelerator.prepare(loader) for name, loader in loaders.items()} | {
            "undispatched": undispatched(dataset()),
            "undispatched workers": undispatched(dataset(), num_workers=2),
            "undispatched stateful": undispatched(dataset(), True),
            "undispatched stateful worker": undispatched(dataset(), True, num_workers=1),
            "undispatched unsplit": undispatched(dataset(rank=0, world_size=1)),
            "undispatched wrapper": undispatched(Wrapper(dataset())),
            "undispatched threaded": undispatched(Threaded(dataset())),
            "undispatched threaded worker": undispatched(Threaded(dataset()), num_workers=1),
            "hidden": undispatched(Threaded(Opaque(dataset()))),
        }
        results = {}
        while loaders:
            name, loader = loaders.popitem()
            results[name] = [read(loader), read(loader)]
        results["early"] = [read(undispatched(Early(dataset())))]

        loader, is_metric = undispatched(counted()), True
        results["metric"], results["own share"] = read(loader), len(reads)
        loader.set_epoch(0)
        reads.clear()
        results["skipped"] = [batch["id"].tolist() for batch in skip_first_batches(loader, 3)]
        results["read after skipping"] = len(reads)
        Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(results))
        watch_example(f"{sys.argv[1]}/example", *sys.argv[2:])
    """
    example = [EXAMPLES / "train_accelerate.py", data / "train", "--column=x"]
    run(program, data, *example, launcher=TORCHRUN, CUDA_VISIBLE_DEVICES="")
    check_example(data)
    ranks = reports(data)
    for results in ranks:
        whole = [name for name in results if name.startswith("undispatched")]
        for name in ("native", "stock", "workers", "threaded", *whole):
            first, second = results[name]
            assert first != second, name
            assert set(first) == set(second) == set(range(101)), name
        assert results["undispatched"] == results["undispatched workers"] == results["native"]
        assert results["metric"] == results["native"][0]
        assert (results["own share"], results["read after skipping"]) == (51, 51 - 3 * 8)
        assert "remove rank= and world_size=" in results["explicit"][0]
        for name in ("hidden", "early"):
            assert "give it rank=0 and world_size=1" in results[name][0]
    steps = zip(*(results["skipped"] for results in ranks), strict=True)
    assert sum((first + second for first, second in steps), []) == ranks[0]["native"][0][3 * 16 :]

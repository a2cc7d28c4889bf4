"""Pinned batches and copies ahead, with a stand-in for CUDA that watches its blocks."""

import collections
import contextlib
import itertools
import time
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, ids, picture, read, write

from shmstream import RandomResizedCrop, StreamingDataLoader, StreamingDataset, _delivery
from shmstream.errors import ConfigError, CorruptDataError


class StandIn:
    def __init__(self):
        self.blocks = weakref.WeakValueDictionary()
        self.copied_into_pinned = []
        self.sent = 0

    def __call__(self, device):
        return self

    def is_available(self):
        return True

    def empty(self, shape, dtype):
        tensor = torch.full(shape, 77, dtype=getattr(torch, dtype))
        self.blocks[tensor.data_ptr()] = tensor
        return tensor

    def pin(self, value):
        if isinstance(value, torch.Tensor) and value.data_ptr() not in self.blocks:
            self.copied_into_pinned.append(value.shape)
        return value

    def send(self, batch):
        self.sent += 1
        return _delivery.map_values(batch, self.pin), None

    def receive(self, batch, event):
        return _delivery.map_values(
            batch, lambda v: v.clone() if isinstance(v, torch.Tensor) else v
        )


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(_delivery, "Gpu", gpu := StandIn())
    return gpu


@pytest.fixture
def varied(tmp_path):
    columns = {"id": "int", "x": "ndarray:uint16", "text": "str", "blob": "bytes", "image": "jpeg"}
    values = {"text": "a", "blob": b"b" * 5000, "image": picture(0)}
    rows = ({"id": n, "x": np.arange(n % 7, dtype=np.uint16), **values} for n in range(50))
    return write(tmp_path / "d", columns, rows)


@pytest.mark.parametrize(
    ("options", "copied"),
    [
        ({"ragged": "pad", "dtypes": {"x": "int64"}, "images": {"image": RandomResizedCrop(9)}}, 1),
        ({"ragged": "concat", "columns": ["id", "x"]}, 1),
        ({"pack": 5, "columns": ["x"]}, 3),
    ],
)
def test_columns_are_gathered_straight_into_the_allocators_blocks(gpu, varied, options, copied):
    def batches(**more):
        return list(
            StreamingDataLoader(StreamingDataset(varied, shuffle=True, **options), 10, **more)
        )

    pinned = batches(pin_memory=True)
    assert_same(pinned, batches())
    # Only lengths, offsets and positions are copied.
    assert len(gpu.copied_into_pinned) == copied * len(pinned)
    assert len({batch["x"].data_ptr() for batch in pinned} & set(gpu.blocks)) == len(pinned)
    del pinned
    assert not gpu.blocks


def test_blocks_go_back_as_the_loop_goes_on_and_when_it_stops(gpu, packed):
    batches = iter(
        StreamingDataLoader(StreamingDataset(packed), 8, pin_memory=True, prefetch_factor=4)
    )
    for _ in itertools.islice(batches, 100):
        assert len(gpu.blocks) <= 2 * (4 + 2)
    del batches, _
    # Those that a thread has dropped are released by the next call into the core.
    StreamingDataset(packed)
    assert not gpu.blocks


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "batch_transform": dict},
        {"collate_fn": torch.utils.data.default_collate, "batch_transform": dict},
    ],
)
def test_a_batch_that_is_sent_ahead_does_not_count_as_taken(gpu, plain, options):
    def make():
        return StreamingDataLoader(
            StreamingDataset(plain, shuffle=True), 20, device="cuda", **options
        )

    loader, seen, leads = make(), [], []
    for batch in loader:
        seen += ids([batch])
        leads.append(gpu.sent - len(leads) - 1)
        assert loader.state_dict()["sample_in_epoch"] == len(seen)
        time.sleep(0.05)
    assert seen == read(plain, 20)
    assert (gpu.sent, max(leads)) == (6, "collate_fn" not in options)


def test_an_error_ahead_waits_for_its_turn(gpu, tmp_path):
    path = write(tmp_path / "d", {"text": "str"}, [{"text": "a"}] * 3 + [{"text": b"\xff"}])
    batches = iter(StreamingDataLoader(StreamingDataset(path), 1, device="cuda"))
    for _ in range(3):
        time.sleep(0.02)
        assert next(batches) == {"text": ["a"]}
    with pytest.raises(CorruptDataError, match="sample 3"):
        next(batches)


def test_a_batch_that_counts_as_taken_reaches_the_loop(gpu, plain, monkeypatch):
    loader = StreamingDataLoader(StreamingDataset(plain), 8, device="cuda")
    batches, seen, send = iter(loader), 0, gpu.send

    def failing(batch):
        if batch["id"][0] == 24:
            raise MemoryError
        time.sleep(0.05)
        return send(batch)

    monkeypatch.setattr(gpu, "send", failing)
    with contextlib.suppress(MemoryError):
        for batch in batches:
            seen += len(batch["id"])
    assert seen == loader.state_dict()["sample_in_epoch"] == 24


def test_other_devices_and_containers(plain):
    pair = collections.namedtuple("Pair", "x names")

    def collate(samples):
        return collections.UserDict(pair=pair(torch.ones(2), ["a"]), more=[(torch.ones(1), 1)])

    batch = next(
        iter(StreamingDataLoader(StreamingDataset(plain), 2, collate_fn=collate, device="meta"))
    )
    assert isinstance(batch, collections.UserDict)
    assert (batch["pair"].x.is_meta, batch["pair"].names, batch["more"][0][0].is_meta) == (
        True,
        ["a"],
        True,
    )
    with pytest.raises(ConfigError, match="not one of PyTorch's"):
        StreamingDataLoader(StreamingDataset(plain), device="gpu")


@pytest.mark.parametrize(
    ("current", "used", "count", "expected"),
    [(None, 0, 8, 3), (0, 0, 8, 3), (0, 1, 8, 0), (5, 0, 8, 5), (None, 0, 1, 0)],
)
def test_a_rank_takes_its_own_gpu(monkeypatch, current, used, count, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: used)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current + 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert _delivery.own_gpu() == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_without_a_gpu(plain):
    assert ids(StreamingDataLoader(StreamingDataset(plain), 8, pin_memory=True)) == list(range(103))
    with pytest.raises(ConfigError, match="needs a GPU"):
        next(iter(StreamingDataLoader(StreamingDataset(plain), device="cuda")))

"""Pinned batches and copies ahead, with a stand-in for CUDA that watches its blocks."""

import collections
import dataclasses
import itertools
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, ids, picture, read_shuffled, wait_until, write

from shmstream import RandomResizedCrop, StreamingDataLoader, StreamingDataset
from shmstream._loader import _delivery
from shmstream.errors import ConfigError, CorruptDataError

_pin = _delivery.Gpu.pin


class StandIn:
    def __init__(self):
        self.blocks = weakref.WeakValueDictionary()
        self.copied_into_pinned = []
        self.pinning_threads = set()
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
        return _pin(self, value)

    def pin_memory(self, tensor):
        """As PyTorch's: a block with the same strides, and a copy into it."""
        if tensor.data_ptr() in self.blocks:
            return tensor
        self.copied_into_pinned.append(tensor.shape)
        self.pinning_threads.add(threading.current_thread())
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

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
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: gpu.pin_memory(tensor))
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
        time.sleep(0.05)
        leads.append(gpu.sent - len(leads) - 1)
        assert loader.state_dict()["sample_in_epoch"] == len(seen)
    assert seen == read_shuffled(plain, 20)
    assert (gpu.sent, max(leads)) == (6, "collate_fn" not in options)


def test_an_error_ahead_waits_for_its_turn(gpu, tmp_path):
    path = write(tmp_path / "d", {"text": "str"}, [{"text": "a"}] * 3 + [{"text": b"\xff"}])
    batches = iter(StreamingDataLoader(StreamingDataset(path), 1, device="cuda"))
    for _ in range(3):
        time.sleep(0.02)
        assert next(batches) == {"text": ["a"]}
    with pytest.raises(CorruptDataError, match="sample 3"):
        next(batches)


PATHS = {
    "native": {},
    "workers": {"num_workers": 2, "batch_transform": dict},
    "batches in the rank": {"batch_transform": dict},
    "samples in the rank": {
        "collate_fn": lambda samples: torch.utils.data.default_collate(samples)
    },
}


def failing_at(first_id, function, times):
    failures = iter(range(times))

    def failing(batch):
        if batch["id"][0] == first_id and next(failures, None) is not None:
            raise torch.OutOfMemoryError
        return function(batch)

    return failing


@pytest.mark.parametrize("first_id", [0, 40, 100])
@pytest.mark.parametrize("path", PATHS)
def test_a_failed_copy_is_not_counted_and_loses_nothing(gpu, plain, monkeypatch, path, first_id):
    loader = StreamingDataLoader(StreamingDataset(plain), 20, device="cuda", **PATHS[path])
    # One attempt may be ahead of its turn, and is not reported.
    monkeypatch.setattr(gpu, "send", failing_at(first_id, gpu.send, times=3))
    batches, seen, states = iter(loader), [], []
    while len(seen) < 103:
        try:
            seen += ids([next(batches)])
        except torch.OutOfMemoryError:
            states.append(loader.state_dict())
    assert (seen, list(batches)) == (list(range(103)), [])
    assert len(states) in (2, 3)
    for state in states:
        (resumed := StreamingDataLoader(StreamingDataset(plain), 20)).load_state_dict(state)
        assert ids(resumed) == list(range(first_id, 103))


@pytest.mark.parametrize(
    ("path", "hook"),
    [*((path, "device_transform") for path in PATHS), ("native", "batch_transform")],
)
def test_a_failed_transform_leaves_the_checkpoint_before_its_batch(plain, path, hook):
    options = PATHS[path] | {hook: failing_at(40, dict, times=1)}
    batches = iter(loader := StreamingDataLoader(StreamingDataset(plain), 20, **options))
    with pytest.raises(torch.OutOfMemoryError):
        list(batches)
    assert loader.state_dict()["sample_in_epoch"] == 40
    assert ids([next(batches)]) == list(range(60, 80))
    assert loader.state_dict()["sample_in_epoch"] == 80


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_the_workers_batches_are_pinned_by_a_thread_that_ends_with_the_pass(gpu, plain, options):
    threads = torch.get_num_threads()
    loader = StreamingDataLoader(StreamingDataset(plain), 20, **PATHS["workers"], **options)
    assert ids(loader) == list(range(103))
    assert len(gpu.copied_into_pinned) == 2 * 6
    next(iter(loader))
    assert len(gpu.pinning_threads - {threading.current_thread()}) == 2
    wait_until(lambda: not any(thread.is_alive() for thread in gpu.pinning_threads))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_views_with_overlaps_or_gaps_are_pinned(gpu, plain, options):
    def views(batch):
        x = batch["x"]
        return [
            x[:, None].expand(-1, 3, -1),
            x.unfold(1, 2, 1),
            x[:, ::3],
            x.T,
            x[:0].expand(2, -1, -1),
        ]

    plainly, pinned = (
        next(iter(StreamingDataLoader(StreamingDataset(plain), 8, batch_transform=views, **more)))
        for more in ({}, options)
    )
    assert_same(pinned, plainly)
    assert [t.untyped_storage().nbytes() for t in pinned] == [t.nbytes for t in pinned]
    assert pinned[3].stride() == plainly[3].stride()


def test_tensors_in_records_are_moved_and_arrays_stay(plain):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Record:
        x: torch.Tensor
        more: types.SimpleNamespace

    @dataclasses.dataclass
    class Moving:
        x: torch.Tensor

        def to(self, device):
            return str(device)

    made = Record(torch.ones(2), types.SimpleNamespace(y=[torch.ones(1)], array=np.ones(2)))
    options = {"batch_transform": lambda _: (made, Moving(made.x)), "device": "meta"}
    record, moved = next(iter(StreamingDataLoader(StreamingDataset(plain), 2, **options)))
    assert (record.x.is_meta, record.more.y[0].is_meta, moved) == (True, True, "meta")
    assert record.more.array is made.more.array
    assert made.x.is_cpu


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

"""`order_version`. `test_recorded_order.py` pins what each version gives."""

import itertools

import pytest
import torch.distributed as dist
from launches import as_rank
from support import batch_ids, ids, mixture, picture, write

from shmstream import (
    CombinedStreamingDataset,
    RandomResizedCrop,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
)
from shmstream.errors import ConfigError, DisagreementError, UsageError

pytest_plugins = ["launches"]


def test_a_checkpoint_keeps_its_version(sources):
    old = StreamingDataLoader(mixture(sources, order_version=1), 100)
    ids(itertools.islice(batches := iter(old), 2))
    new = StreamingDataLoader(mixture(sources), 100)
    assert new.dataset.order_version == new.state_dict()["order_version"] == 2
    assert ids(new) != ids(StreamingDataLoader(mixture(sources, order_version=1), 100))
    new.load_state_dict(old.state_dict())
    assert [batch_ids(new) for _ in "abc"] == [batch_ids(each) for each in (batches, old, old)]
    assert new.state_dict()["order_version"] == 1


def test_it_can_be_assigned_except_in_a_resumed_epoch(sources):
    dataset = mixture(sources)
    state = dataset.skip(5).state_dict()
    dataset.order_version = 1
    assert dataset.state_dict()["order_version"] == 1
    (resumed := mixture(sources)).load_state_dict(state)
    with pytest.raises(UsageError, match="order_version=2"):
        resumed.order_version = 1
    with pytest.raises(ConfigError, match="order_version must be an integer from 1 to 2"):
        dataset.order_version = 3
    with pytest.raises(ConfigError, match="same order_version"):
        CombinedStreamingDataset([dataset, resumed])


def test_a_streams_name_is_not_in_its_augmentation(tmp_path):
    def crops(name):
        streams, images = [Stream(tmp_path, name=name)], {"jpg": RandomResizedCrop(8)}
        dataset = StreamingDataset(streams=streams, images=images, order_version=1)
        return next(iter(StreamingDataLoader(dataset, 4)))["jpg"].tolist()

    write(tmp_path, {"jpg": "bytes"}, [{"jpg": picture(0)}] * 4)
    assert crops(None) == crops("photos")


def read_with_own_version(plain, root, rank):
    dist.init_process_group("gloo", f"file://{root}/group", rank=rank, world_size=2)
    batches = iter(StreamingDataLoader(StreamingDataset(plain, order_version=rank + 1), 4))
    errors = []
    for _ in range(4):
        try:
            next(batches)
        except DisagreementError as error:
            errors.append(str(error))
        dist.barrier()
    dist.destroy_process_group()
    return errors


def test_ranks_compare_it(plain, tmp_path, launch):
    ranks = [launch(read_with_own_version, plain, tmp_path, n, **as_rank(n, 2)) for n in range(2)]
    errors = [error for rank in ranks for error in rank.result()]
    assert errors
    assert all("order_version is" in error for error in errors)

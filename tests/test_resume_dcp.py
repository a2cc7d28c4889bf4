"""`torch.distributed.checkpoint`, which loads only the keys that a fresh state has."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launches import as_rank
from support import by_source, ids, shuffled_mixture
from test_recorded_order import CASES, loader, read_on, write_sources
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import StreamingDataLoader, StreamingDataset, state_from_dcp
from shmstream.errors import CheckpointError

pytest_plugins = ["launches"]
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:torch.distributed is")


def take(loader, steps):
    return ids(itertools.islice(loader, steps))


def endless(sources, **options):
    weights = [1] * len(sources)
    return shuffled_mixture(sources, "proportion", weights, epoch_size=math.inf, **options)


def carry(saving, loading, path, is_partial=False):
    dcp.save({"data": saving}, checkpoint_id=path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=is_partial)
    dcp.load({"data": loading}, checkpoint_id=path, planner=planner)
    return loading


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("workers", [None, 0, 2])
def test_streams_and_weights_may_change(sources, tmp_path, workers, is_partial):
    def make(numbers):
        dataset = endless([sources[n] for n in numbers])
        if workers is None:
            return StreamingDataLoader(dataset, 6)
        return StatefulDataLoader(dataset, 6, num_workers=workers)

    loader = make([0, 1])
    loader.dataset.set_weights([2, 1])
    stages = [([0, 1], [2, 1, 0]), ([2, 0, 1], [1, 1, 1]), ([1], [0, 1, 0]), ([0, 1], [1, 1, 0])]
    seen = take(loader, 3)
    for stage, (numbers, weights) in enumerate(stages):
        loader = carry(loader, make(numbers), tmp_path / str(stage), is_partial)
        seen += take(loader, 5)
        expected = [30 * weight / sum(weights) for weight in weights]
        assert by_source(seen[-30:])[:3] == pytest.approx(expected, abs=1)
    assert len(set(seen)) == len(seen)


def test_a_place_in_the_middle_of_a_batch(plain, tmp_path):
    def make():
        return StreamingDataset(plain, shuffle=True, batch_size=8, rank=1, world_size=2)

    samples = iter(saving := make())
    list(itertools.islice(samples, 19))
    assert [s["id"] for s in carry(saving, make(), tmp_path)] == [s["id"] for s in samples]


def test_a_refusal_arrives(plain, tmp_path):
    class Buffering(StreamingDataset):
        def __iter__(self):
            yield from super().__iter__()

    saving, loading = (StatefulDataLoader(Buffering(plain), 4) for _ in "ab")
    take(saving, 2)
    with pytest.raises(CheckpointError, match="holds no position"):
        iter(carry(saving, loading, tmp_path))


def one_stage(sources, root, stage, rank, world_size):
    dist.init_process_group("gloo", f"file://{root}/group{stage}", rank=rank, world_size=world_size)
    loader = StreamingDataLoader(endless(sources), 12 // world_size)
    if stage:
        dcp.load({"data": loader}, checkpoint_id=root / str(stage - 1))
    seen = take(loader, 5)
    dcp.save({"data": loader}, checkpoint_id=root / str(stage))
    dist.destroy_process_group()
    return seen


def test_several_ranks(sources, tmp_path, launch):
    state = None
    for stage, (streams, world_size) in enumerate([(sources[:2], 2), (sources[2::-1], 3)]):
        ranks = [
            launch(one_stage, streams, tmp_path, stage, n, world_size, **as_rank(n, world_size))
            for n in range(world_size)
        ]
        expected = StreamingDataLoader(endless(streams), 12)
        if state:
            expected.load_state_dict(state)
        assert sorted(n for rank in ranks for n in rank.result()) == sorted(take(expected, 5))
        state = expected.state_dict()


def test_a_checkpoint_of_the_first_release_needs_its_own_call(tmp_path):
    sources, case = write_sources(tmp_path), CASES["proportions"]
    old = json.loads(Path(__file__).with_name("recorded-order-v1.json").read_text())["proportions"]
    wrapper = {"inner": old["state"], "held": [{"x": torch.arange(3)}, {"x": torch.ones(2)}]}
    saved = {"data": old["state"], "app": {"my.loader": wrapper}, "data2": {"n": 1}}
    dcp.save(saved, checkpoint_id=(path := tmp_path / "checkpoint"))
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"data": loader(sources, **case)}, checkpoint_id=path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(CheckpointError, match=r"allow_partial_load.*state_from_dcp"):
        dcp.load({"data": loader(sources, **case)}, checkpoint_id=path, planner=planner)
    assert read_on(sources, case, state_from_dcp(path, "data")) == old["later"]
    found = state_from_dcp(dcp.FileSystemReader(path), "app.my.loader")
    assert found["inner"] == old["state"]
    assert [each["x"].tolist() for each in found["held"]] == [[0, 1, 2], [1, 1]]
    with pytest.raises(
        CheckpointError, match=r"no state under 'loader'.*\['app', 'data', 'data2'\]"
    ):
        state_from_dcp(path, "loader")


def test_the_migration_reads_torchdatas_state(plain, tmp_path):
    saving, loading = (
        StatefulDataLoader(StreamingDataset(plain, shuffle=True), 4, num_workers=2) for _ in "ab"
    )
    take(batches := iter(saving), 5)
    dcp.save({"data": saving}, checkpoint_id=tmp_path)
    loading.load_state_dict(state_from_dcp(tmp_path, "data"))
    assert ids(loading) == ids(batches)

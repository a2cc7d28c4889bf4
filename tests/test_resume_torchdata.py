"""torchdata's StatefulDataLoader, which keeps a state for each worker."""

import functools
import itertools
import json

import numpy as np
import pytest
from support import batch_ids, shuffled_mixture, write
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import StreamingDataset
from shmstream.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")

WORKERS = [
    {},
    {"num_workers": 1},
    {"num_workers": 2},
    {"num_workers": 3, "persistent_workers": True},
]


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("options", WORKERS)
def test_resuming_from_every_step(plain, options):
    def make():
        return StatefulDataLoader(
            StreamingDataset(plain, shuffle=True, rank=1, world_size=2), 12, **options
        )

    loader = make()
    expected, states = [batch_ids(loader), []], []
    for batch in loader:
        expected[1] += batch_ids([batch])
        states.append(loader.state_dict())
    exhausted = loader.state_dict()
    expected += [batch_ids(loader), batch_ids(loader)]
    for step, state in enumerate(states, 1):
        loader = resumed(make(), state)
        seen = batch_ids(itertools.islice(loader, 1))
        loader = resumed(make(), loader.state_dict()) if seen else loader
        assert seen + (batch_ids(loader) if seen else []) == expected[1][step:]
        assert batch_ids(loader) == expected[2]
    loader = resumed(make(), exhausted)
    assert [batch_ids(loader), batch_ids(loader)] == expected[2:]
    assert batch_ids(resumed(make(), make().state_dict())) == expected[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_one_ranks_state_serves_other_ranks(sources, workers):
    def make(rank, world_size, batch_size):
        dataset = shuffled_mixture(
            sources, "proportion", [1] * 4, epoch_size=240, rank=rank, world_size=world_size
        )
        return StatefulDataLoader(dataset, batch_size, num_workers=workers)

    expected, saving = batch_ids(make(0, 1, 12)), make(0, 2, 6)
    batch_ids(itertools.islice(saving, 7))
    state = saving.state_dict()
    ranks = [batch_ids(resumed(make(rank, 3, 4), state)) for rank in range(3)]
    assert [sorted(sum(step, [])) for step in zip(*ranks, strict=True)] == list(
        map(sorted, expected[7:])
    )
    if workers:
        with pytest.raises(CheckpointError, match="world size 2, batch size 6 and 2 workers"):
            list(resumed(make(0, 2, 5), state))


@pytest.mark.parametrize(("wrap", "interval"), [(lambda d: d, 4), (lambda d: Packing(d), 1)])
def test_weights_stay_if_the_workers_states_are_not_the_whole_place(tmp_path, wrap, interval):
    def make(weights):
        dataset = shuffled_mixture([tmp_path] * 2, "proportion", weights)
        return StatefulDataLoader(wrap(dataset), 2, num_workers=2, snapshot_every_n_steps=interval)

    write(tmp_path, {"tokens": "ndarray:int32"}, [{"tokens": np.ones(128, np.int32)}] * 50)
    saving = make([1, 1])
    list(itertools.islice(saving, 7))
    with pytest.raises(CheckpointError, match="change the weights"):
        list(resumed(make([2, 1]), saving.state_dict()))


class Packing(IterableDataset):
    """Rows of 128 tokens from two rounds through the documents."""

    def __init__(self, documents):
        self.documents, self.tokens, self.rounds = documents, [], 0

    def __iter__(self):
        while self.rounds < 2:
            for document in self.documents:
                self.tokens += document["tokens"].tolist()
                if len(self.tokens) >= 128:
                    row, self.tokens = self.tokens[:128], self.tokens[128:]
                    yield np.array(row)
            self.rounds += 1

    def state_dict(self):
        return {
            "documents": self.documents.state_dict(),
            "tokens": list(self.tokens),
            "rounds": self.rounds,
        }

    def load_state_dict(self, state):
        self.documents.load_state_dict(state["documents"])
        self.tokens, self.rounds = list(state["tokens"]), state["rounds"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapper_that_packs_documents(tmp_path, workers):
    documents = ({"tokens": np.full(1 + n * 37 % 100, n, np.int32)} for n in range(210))
    directory = write(tmp_path / "d", {"tokens": "ndarray:int32"}, documents, size_limit=4096)
    dataset = functools.partial(StreamingDataset, directory, shuffle=True, rank=0, world_size=2)

    def make():
        return StatefulDataLoader(Packing(dataset()), 4, num_workers=workers)

    expected, seen, state = [batch.tolist() for batch in make()], [], {}
    for _ in range(0, len(expected), 3):
        loader = resumed(make(), state)
        seen += [batch.tolist() for batch in itertools.islice(loader, 3)]
        state = loader.state_dict()
    assert seen == expected

"""Subclasses that override `__iter__`, or have a state of their own."""

import itertools

import pytest
from support import batch_ids, ids
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
from shmstream.errors import CheckpointError, NoLengthError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


class Buffering(StreamingDataset):
    """It gives as many items as it reads, but holds seven back until the end."""

    held = ()

    def __iter__(self):
        for sample in super().__iter__():
            self.held += (sample["id"],)
            if len(self.held) > 7:
                yield self.release()
        while self.held:
            yield self.release()

    def release(self):
        first, self.held = self.held[0], self.held[1:]
        return self[first]


class Saving(Buffering):
    def state_dict(self):
        return super().state_dict() | {"held": self.held}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.held = state["held"]


class OneToOne(StreamingDataset):
    iter_is_one_to_one = True

    def __iter__(self):
        return (sample | {"passed": True} for sample in super().__iter__())


class Curriculum(StreamingDataset):
    stage = 0

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.stage = epoch

    def state_dict(self, num_samples, from_beginning):
        return super().state_dict(num_samples, from_beginning) | {"stage": self.stage}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.stage = state["stage"]


@pytest.fixture(params=["whole", "subset"])
def make(request, plain):
    def make(kind):
        dataset = kind(plain, shuffle=True)
        return dataset if request.param == "whole" else dataset.subset(range(103))

    return make


@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
def test_a_length_or_a_place_that_cannot_be_known_raises(make, kind):
    loader = kind(dataset := make(Buffering), 5)
    with pytest.raises(NoLengthError, match="iter_is_one_to_one"):
        len(loader)
    assert dataset.state_dict()["epoch"] == 0
    for _ in loader:
        with pytest.raises(UsageError, match="may hold samples back"):
            dataset.state_dict()
        with pytest.raises(UsageError, match="may hold samples back"):
            dataset.state_dict(5, True)
    (resumed := make(Buffering)).load_state_dict(dataset.state_dict())
    assert ids(kind(resumed, 5)) == ids(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_reads_such_a_dataset_and_refuses_to_resume_it(make, workers):
    saving, resumed = (StatefulDataLoader(make(Buffering), 5, num_workers=workers) for _ in "ab")
    assert len(ids(itertools.islice(saving, 4))) == 20
    resumed.load_state_dict(saving.state_dict())
    with pytest.raises(CheckpointError, match="may hold samples back"):
        list(resumed)


@pytest.mark.parametrize(("kind", "workers"), [(Saving, 0), (OneToOne, 0), (OneToOne, 2)])
def test_an_override_that_accounts_for_itself_resumes_exactly(make, kind, workers):
    whole, saving, resumed = (
        StreamingDataLoader(make(kind), 5, num_workers=workers) for _ in "abc"
    )
    seen = batch_ids(itertools.islice(saving, 4))
    resumed.load_state_dict(saving.state_dict())
    assert seen + batch_ids(resumed) == batch_ids(whole)
    assert kind is Saving or len(whole) == 21


def test_a_subclass_may_state_its_length(make):
    class Halved(StreamingDataset):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 0, None, 2)

        def __len__(self):
            return -(-super().__len__() // 2)

    loader = StreamingDataLoader(make(Halved), 5)
    assert len(loader) == len(batch_ids(loader)) == 11


def test_a_subclasss_state_and_epoch_go_through_the_loader(make):
    saving, resumed = (StreamingDataLoader(make(Curriculum), 5) for _ in "ab")
    saving.set_epoch(7)
    seen = ids(itertools.islice(saving, 3))
    resumed.load_state_dict(saving.state_dict())
    assert resumed.state_dict()["stage"] == 7
    assert sorted(seen + ids(resumed)) == list(range(103))


def test_a_mixture_passes_the_epoch_on_and_never_drops_a_parts_state(plain):
    mixed = CombinedStreamingDataset([part := Curriculum(plain)])
    StreamingDataLoader(mixed, 5).set_epoch(3)
    assert part.stage == 3
    with pytest.raises(UsageError, match="dataset 0 has a state of its own"):
        mixed.state_dict()


def test_a_mixtures_own_iter_is_not_bypassed(plain):
    class Even(CombinedStreamingDataset):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample["id"] % 2 == 0)

    loader = StreamingDataLoader(Even([StreamingDataset(plain)]), 5)
    assert ids(itertools.islice(loader, 2)) == list(range(0, 20, 2))
    with pytest.raises(NoLengthError):
        len(loader)
    with pytest.raises(UsageError, match="may hold samples back"):
        loader.state_dict()

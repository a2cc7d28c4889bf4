"""What other libraries do to a loader in one process, and the checks of their private names."""

import logging

import lightning as L
import pytest
from accelerate import Accelerator, data_loader, skip_first_batches
from lightning.pytorch.loops import fit_loop
from support import batch_ids, ids
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream._integrations import _private
from shmstream.errors import IntegrationError

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def unchecked():
    """The checks are made once in a process."""
    _private.require.cache_clear()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())

    def validation_step(self, batch):
        self.validated.append(batch["id"].tolist())

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return None


def trainer(**options):
    return L.Trainer(accelerator="cpu", barebones=True, **options)


def shifted(batch):
    return {name: values + 1000 for name, values in batch.items()}


class Halved(StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() if sample["id"] % 2)


def test_the_loader_is_a_dataloader_for_every_caller(plain):
    loader = StreamingDataLoader(StreamingDataset(plain), 8)
    assert isinstance(loader, DataLoader)
    assert loader.__class__ is StreamingDataLoader


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_first_batches_keeps_the_epoch_and_the_transforms(plain, workers):
    options = {"shuffle": True, "batch_transform": shifted, "num_workers": workers}
    loader = Accelerator(cpu=True).prepare(
        StreamingDataLoader(StreamingDataset(plain), 8, **options)
    )
    epochs = [batch_ids(loader) for _ in range(3)]
    assert min(epochs[0][0]) >= 1000
    loader.set_epoch(1)
    rest = skip_first_batches(loader, 3)
    next(iter(rest))
    assert (len(rest), batch_ids(rest)) == (10, epochs[1][3:])
    assert (len(loader), batch_ids(loader)) == (13, epochs[2])
    # The Transformers Trainer chooses the epoch afterwards.
    rest = skip_first_batches(rest, 2)
    rest.set_epoch(0)
    assert batch_ids(rest) == epochs[0][5:]
    assert batch_ids(skip_first_batches(loader, 99)) == []
    assert batch_ids(loader) == epochs[2]


def test_skip_first_batches_stays_native_and_reads_nothing(plain):
    rest = skip_first_batches(StreamingDataLoader(StreamingDataset(plain), 8), 12)
    assert ids(rest) == list(range(96, 103))
    assert (rest.stats()["native"], rest.stats()["batches"]) == (True, 1)
    read = []
    dataset = StreamingDataset(plain, transform=lambda sample: read.append(sample["id"]) or sample)
    assert ids(skip_first_batches(StreamingDataLoader(dataset, 8), 12)) == read


def test_skip_first_batches_reads_what_it_cannot_seek(plain):
    assert ids(skip_first_batches(StreamingDataLoader(Halved(plain), 8), 6)) == [97, 99, 101]
    samples = StreamingDataLoader(StreamingDataset(plain, batch_size=8), None)
    assert [sample["id"] for sample in skip_first_batches(samples, 101)] == [101, 102]
    assert next(iter(skip_first_batches(DataLoader(range(4), 2), 1))).tolist() == [2, 3]
    assert ids(skip_first_batches(DataLoader(StreamingDataset(plain), 50), 2)) == [100, 101, 102]


def test_accelerate_never_replaces_the_loader(plain):
    loader = StreamingDataLoader(StreamingDataset(plain), 8, batch_transform=shifted)
    assert Accelerator(cpu=True).prepare(loader) is loader
    with pytest.raises(IntegrationError, match=r"prepare_data_loader.* would replace"):
        data_loader.prepare_data_loader(loader)


@pytest.mark.parametrize(
    ("kind", "options", "epoch_size"),
    [
        (StreamingDataLoader, {}, None),
        (StreamingDataLoader, {}, float("inf")),
        (StreamingDataLoader, {"num_workers": 1, "batch_transform": shifted}, 16),
        (DataLoader, {}, None),
        (DataLoader, {"num_workers": 1, "persistent_workers": True}, None),
    ],
)
def test_overfit_batches_repeats_the_same_batches(plain, kind, options, epoch_size):
    def loader():
        return kind(StreamingDataset(plain, shuffle=True, epoch_size=epoch_size), 8, **options)

    trainer(max_epochs=3, overfit_batches=2).fit(model := Model(), loader(), loader())
    batches = iter(loader())
    first_two = batch_ids([next(batches), next(batches)])
    assert model.trained == model.validated == first_two * 3


@pytest.mark.parametrize("is_from_hook", [False, True])
def test_lightning_keeps_the_options_when_it_rebuilds_the_loader(plain, is_from_hook):
    def loader():
        options = {"shuffle": True, "batch_transform": shifted, "device_transform": shifted}
        return StreamingDataLoader(StreamingDataset(plain), 8, drop_last=True, **options)

    model = Model()
    model.predict_dataloader = loader
    assert trainer().predict(model, None if is_from_hook else loader()) == batch_ids(loader())


@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
def test_an_old_lightning_is_refused_only_when_it_reads(plain, monkeypatch, kind):
    monkeypatch.setattr(L, "__version__", "2.4.0")
    loader = kind(StreamingDataset(plain), 8)
    assert len(ids(loader)) == 103
    with pytest.raises(IntegrationError, match=r"lightning 2\.4\.0.*too old.*from 2\.5 to"):
        trainer(max_epochs=1).fit(Model(), loader)


def test_a_private_name_that_is_gone(plain, monkeypatch):
    monkeypatch.delattr(fit_loop._FitLoop, "on_advance_start")
    with pytest.raises(IntegrationError, match=r"lightning .* has no .*_FitLoop\.on_advance_start"):
        trainer(max_epochs=1).fit(Model(), StreamingDataLoader(StreamingDataset(plain), 8))
    loader = Accelerator(cpu=True).prepare(DataLoader(StreamingDataset(plain), 8))
    monkeypatch.delattr(data_loader, "SkipDataLoader")
    with pytest.raises(IntegrationError, match=r"accelerate .* has no .*SkipDataLoader.*from 1\.0"):
        ids(loader)


def test_private_state_that_is_gone(plain):
    class Forgetting(L.Callback):
        def on_train_epoch_start(self, trainer, _):
            del trainer.fit_loop.epoch_loop._loaded_from_state_dict

    loader = StreamingDataLoader(StreamingDataset(plain), 8)
    with pytest.raises(IntegrationError, match=r"lightning .*_loaded_from_state_dict"):
        trainer(max_epochs=1, callbacks=[Forgetting()]).fit(Model(), loader)


def test_a_users_error_is_not_blamed_on_the_library(plain):
    dataset = StreamingDataset(plain, transform=lambda sample: sample["absent"])
    with pytest.raises(KeyError, match="absent"):
        trainer(max_epochs=1).fit(Model(), StreamingDataLoader(dataset, 8))
    with pytest.raises(KeyError, match="absent"):
        ids(Accelerator(cpu=True).prepare(DataLoader(dataset, 8)))

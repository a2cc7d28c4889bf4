"""Lightning's own checkpoints, with no hooks."""

import itertools
import logging
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import mixture
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

SAVING = {
    "step": {"every_n_train_steps": 1},
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}


class Model(L.LightningModule):
    def __init__(self, make_loader, estimates, fails_at=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.train_dataloader, self.estimates, self.fails_at = make_loader, estimates, fails_at
        self.seen, self.validated = [], []

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise ZeroDivisionError
        self.seen.append(batch["id"].tolist())
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        self.validated.append(batch["id"].tolist())

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0)


@pytest.fixture
def fit(tmp_path, sources):
    """Returns the model, and its checkpoints by their step."""

    def fit(make_loader, saving=None, resume=None, estimates=False, fails_at=None, **options):
        directory = tmp_path / f"checkpoints{len(list(tmp_path.glob('checkpoints*')))}"
        saver = ModelCheckpoint(directory, "{step}", save_top_k=-1, **SAVING.get(saving, {}))
        defaults = {} if "max_steps" in options else {"max_epochs": 3}
        trainer = L.Trainer(
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(saving),
            callbacks=[saver] if saving else [],
            limit_val_batches=2 if saving == "validation" or "val_check_interval" in options else 0,
            **defaults | options,
        )
        model = Model(make_loader, estimates, fails_at)
        model.val_dataloader = lambda: StreamingDataLoader(mixture(sources, epoch_size=99), 5)
        try:
            trainer.fit(model, ckpt_path=resume)
        except ZeroDivisionError:
            trainer.save_checkpoint(directory / f"step={fails_at}.ckpt")
        return model, {int(path.stem[5:].split("-")[0]): path for path in directory.glob("*")}

    return fit


def loader_maker(plain, kind=StreamingDataLoader, batch_size=26, epoch_size=None, **options):
    return lambda: kind(
        StreamingDataset(plain, shuffle=True, epoch_size=epoch_size), batch_size, **options
    )


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize(
    ("saving", "epoch_size", "options"),
    [
        ("step", None, {}),
        ("epoch", None, {}),
        ("validation", None, {"val_check_interval": 2}),
        ("step", None, {"max_steps": 12}),
        ("epoch", None, {"max_steps": 12}),
        ("step", None, {"limit_train_batches": 3}),
        ("epoch", None, {"limit_train_batches": 3}),
        ("step", None, {"reload_dataloaders_every_n_epochs": 1}),
        ("step", math.inf, {"max_steps": 6}),
        ("step", math.inf, {"limit_train_batches": 3}),
        ("epoch", math.inf, {"limit_train_batches": 3}),
    ],
)
def test_every_checkpoint_resumes_exactly(fit, plain, saving, epoch_size, options, estimates):
    make = loader_maker(plain, epoch_size=epoch_size)
    whole, checkpoints = fit(make, saving, estimates=estimates, **options)
    assert len(set(map(str, whole.seen))) == len(whole.seen) >= 6
    assert len(set(map(str, whole.validated))) in (0, 2)
    if epoch_size:
        assert len(set(sum(whole.seen, [])[:103])) == 103
    assert len(checkpoints) >= 3
    for step, path in sorted(checkpoints.items())[:-1]:
        torch.load(path, weights_only=True)
        resumed, _ = fit(make, resume=path, estimates=estimates, **options)
        assert resumed.seen == whole.seen[step:], step


def test_stopping_at_max_steps_again_and_again(fit, plain):
    seen, path = [], None
    for max_steps in (2, 3, 4, 9, 11):
        model, checkpoints = fit(loader_maker(plain), "epoch", path, max_steps=max_steps)
        seen, path = seen + model.seen, checkpoints[max_steps]
    assert seen == fit(loader_maker(plain), max_steps=11)[0].seen


@pytest.mark.parametrize("epoch_size", [None, math.inf])
def test_a_step_that_failed_is_taken_again(fit, plain, epoch_size):
    make = loader_maker(plain, epoch_size=epoch_size)
    failed, checkpoints = fit(make, fails_at=6, max_steps=10)
    resumed, _ = fit(make, resume=checkpoints[6], max_steps=10)
    assert failed.seen + resumed.seen == fit(make, max_steps=10)[0].seen


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("batch_size", [5, 26, 60])
@pytest.mark.parametrize(
    ("saving", "options"), [("step", {}), ("validation", {"val_check_interval": 0.5})]
)
def test_another_batch_size_in_mid_epoch(fit, plain, saving, options, batch_size, estimates):
    whole, checkpoints = fit(loader_maker(plain, batch_size=13), saving, max_epochs=2, **options)
    for step in (4, 8, 12):
        make = loader_maker(plain, batch_size=batch_size)
        resumed, _ = fit(
            make, resume=checkpoints[step], estimates=estimates, max_epochs=2, **options
        )
        assert sum(resumed.seen, []) == sum(whole.seen[step:], []), step


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("options", [{}, {"reload_dataloaders_every_n_epochs": 1}])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_resumes_between_epochs(fit, plain, workers, options, estimates):
    make = loader_maker(plain, DataLoader, num_workers=workers)
    for saving in ("epoch", "step"):
        whole, checkpoints = fit(make, saving, estimates=estimates, **options)
        assert whole.seen == fit(loader_maker(plain))[0].seen
        for step in (4, 8):
            assert (
                fit(make, resume=checkpoints[step], estimates=estimates, **options)[0].seen
                == whole.seen[step:]
            )


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_in_mid_epoch_raises_with_a_fix_that_works(fit, plain, workers, estimates):
    make = loader_maker(plain, DataLoader, num_workers=workers)
    whole, checkpoints = fit(make, "step")
    with pytest.raises(
        CheckpointError, match=r"StreamingDataLoader.*set_epoch\(1\) and dataset.skip\(52\)"
    ):
        fit(make, resume=checkpoints[6], estimates=estimates)
    loader = make()
    loader.dataset.set_epoch(1)
    loader.dataset.skip(52)
    assert fit(lambda: loader, resume=checkpoints[6], estimates=estimates)[0].seen == whole.seen[6:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("saving", ["step", "epoch", "validation"])
def test_a_stateful_loader(fit, plain, saving, workers):
    make = loader_maker(plain, StatefulDataLoader, num_workers=workers)
    whole, checkpoints = fit(make, saving)
    for step in checkpoints.keys() & {1, 4, 6, 8}:
        assert fit(make, resume=checkpoints[step])[0].seen == whole.seen[step:], step


class Filtering(StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() if sample["id"] % 2)


def test_progress_that_cannot_be_known_fails_only_a_resume(fit, plain):
    def make():
        return StreamingDataLoader(Filtering(plain, shuffle=True), 8, num_workers=1)

    _, checkpoints = fit(make, "step", max_steps=2)
    with pytest.raises(CheckpointError, match=r"holds no position.*iter_is_one_to_one"):
        fit(make, resume=checkpoints[1], max_steps=4)


@pytest.mark.parametrize("estimates", [False, True])
def test_a_resume_with_other_streams_finishes_the_epoch(fit, sources, estimates):
    def maker(numbers):
        return lambda: StreamingDataLoader(mixture([sources[n] for n in numbers], shuffle=True), 40)

    whole, checkpoints = fit(maker([1, 2]), "step", max_epochs=2)
    resumed, _ = fit(maker([3, 2, 1]), resume=checkpoints[8], estimates=estimates)
    seen = list(itertools.chain(*whole.seen[6:8], *resumed.seen))
    everything = [sample["id"] for sample in mixture(sources[1:])]
    assert sorted(seen[:301]) == sorted(seen[301:]) == everything


@pytest.mark.parametrize(
    ("epoch_size", "options"), [(60, {}), (math.inf, {"limit_train_batches": 3})]
)
@pytest.mark.parametrize("saving", ["step", "epoch"])
def test_weights_that_a_hook_sets_resume_exactly(
    fit, sources, monkeypatch, saving, epoch_size, options
):
    def make():
        return StreamingDataLoader(mixture(sources[:2], shuffle=True, epoch_size=epoch_size), 20)

    def on_train_batch_start(model, batch, batch_idx):
        if model.global_step == 2:
            model.trainer.train_dataloader.dataset.set_weights([0, 1])

    monkeypatch.setattr(Model, "on_train_batch_start", on_train_batch_start)
    whole, checkpoints = fit(make, saving, **options)
    assert [min(batch) >= 1000 for batch in whole.seen] == [False] * 3 + [True] * 6
    for step, checkpoint in checkpoints.items():
        assert fit(make, resume=checkpoint, **options)[0].seen == whole.seen[step:]

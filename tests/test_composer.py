"""Composer's Trainer, which needs the oldest torch."""

import json

import pytest
from support import check_complete, free_port

pytest.importorskip("composer")

PROGRAM = """
import json, sys
import torch
from composer import Callback, ComposerModel, Trainer
from composer.utils import dist
from torch.utils.data import DataLoader
import shmstream as streaming

data, out, kind = sys.argv[1:]

class Model(ComposerModel):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.linear(batch["x"].float())

    def loss(self, outputs, batch):
        return outputs.mean()

class Record(Callback):
    def __init__(self):
        self.steps = []

    def batch_start(self, state, logger):
        self.steps.append(state.batch["id"].tolist())

def fit(**options):
    dataset = streaming.StreamingDataset(local=data, shuffle=True, batch_size=8)
    loader_class = DataLoader if kind == "stock" else streaming.StreamingDataLoader
    model, record = Model(), Record()
    Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), 1e-4),
        train_dataloader=loader_class(dataset, batch_size=8, num_workers=2),
        max_duration="2ep",
        callbacks=[record],
        progress_bar=False,
        device="cpu",
        **options,
    ).fit()
    return record.steps

dist.initialize_dist("cpu", 60)
saving = {"save_interval": "1ba", "save_filename": "{batch}.pt", "save_latest_filename": None}
runs = {0: fit(save_folder=out, **saving)}
for step in (3, 7, 10):
    runs[step] = fit(load_path=f"{out}/{step}.pt")
with open(f"{out}/rank{dist.get_global_rank()}.json", "w") as file:
    json.dump(runs, file)
"""


@pytest.mark.parametrize("kind", ["stock", "native"])
def test_two_ranks_resume_from_checkpoints(run, plain, tmp_path, kind):
    launcher = ["-m", "composer", "-n", "2", "--master_port", str(free_port())]
    run(PROGRAM, plain, tmp_path / "out", kind, launcher=launcher)
    ranks = [json.loads((tmp_path / f"out/rank{n}.json").read_text()) for n in range(2)]
    epochs = [[sum(runs["0"][start : start + 7], []) for runs in ranks] for start in (0, 7)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        check_complete(epoch, 103)
    for runs in ranks:
        for step, steps in runs.items():
            assert steps == runs["0"][int(step) :], step

"""What `TrainerMixin` makes of a batch. It needs no trainer."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import write

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream._trainer._inputs import ModelInputs
from shmstream.errors import ConfigError

CAUSAL = ModelInputs("input_ids", "tokens", None, None, True, ("completion_mask",), 9, None)
DOCUMENTS = {
    "tokens": [[1, 2, 3], [4, 5]],
    "completion_mask": [[0, 1, 1], [0, 1]],
    "labels": [[6, 7, 8], [7, 6]],
}


@pytest.fixture
def inputs(tmp_path):
    rows = zip(*DOCUMENTS.values(), strict=True)
    samples = [{n: np.uint16(v) for n, v in zip(DOCUMENTS, row, strict=True)} for row in rows]
    write(tmp_path / "d", dict.fromkeys(DOCUMENTS, "ndarray:uint16"), samples)

    def inputs(columns, changes=None, **options):
        dataset = StreamingDataset(tmp_path / "d", columns=columns, **options)
        convert = dataclasses.replace(CAUSAL, **changes or {})
        batch = next(iter(StreamingDataLoader(dataset, 2, device_transform=convert)))
        for name, value in batch.items():
            if name.startswith("max_length"):
                assert type(value) is int
            elif name not in ("completion_mask", "seq_idx"):
                assert value.dtype == (torch.int32 if name.startswith("cu_") else torch.int64)
        return {name: torch.as_tensor(value).tolist() for name, value in batch.items()}

    return inputs


def test_padding(inputs):
    assert inputs(["tokens"], ragged="pad") == {
        "input_ids": [[1, 2, 3], [4, 5, 9]],
        "labels": [[1, 2, 3], [4, 5, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }
    assert inputs(["tokens"], {"max_length": 2}, ragged="pad") == {
        "input_ids": [[1, 2], [4, 5]],
        "labels": [[1, 2], [4, 5]],
        "attention_mask": [[1, 1], [1, 1]],
    }


def test_stored_labels_and_masks(inputs):
    assert inputs(["tokens", "labels"], ragged="pad")["labels"] == [[6, 7, 8], [7, 6, -100]]
    masked = inputs(["tokens", "completion_mask"], ragged="pad")
    assert masked["labels"] == [[-100, 2, 3], [-100, 5, -100]]
    packed = inputs(["tokens", "labels"], pack=4, length_column="tokens")
    assert packed["input_ids"] == [[1, 2, 3, 4, 5, 9, 9, 9]]
    assert packed["labels"] == [[-100, 7, 8, -100, -100, -100, -100, -100]]


def test_only_what_the_model_takes(inputs):
    changes = {"columns": {"input_ids", "labels"}, "keywords": set(), "predicts_tokens": False}
    assert inputs(["tokens", "completion_mask"], changes, ragged="pad").keys() == {"input_ids"}


def test_joined_documents(inputs):
    assert inputs(["tokens"], ragged="concat") == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "labels": [[-100, 2, 3, -100, 5]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1]],
        **{f"cu_seq_lens_{side}": [0, 3, 5] for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
    }
    with pytest.raises(ConfigError, match=r"3 tokens.*max_length=2"):
        inputs(["tokens"], {"max_length": 2}, ragged="concat")


def test_the_mixin_imports_no_trainer():
    program = "import sys; from shmstream import *; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "shmstream._trainer._mixin" in modules
    assert not {"accelerate", "datasets", "transformers", "trl"} & set(modules)

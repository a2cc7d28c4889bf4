"""Ragged values that a transform makes, of any type, as `dataset.collate` pads and joins them."""

import tarfile

import numpy as np
import pytest
import torch
from support import assert_same

from shmstream import Pad, StreamingDataLoader, StreamingDataset, errors

DTYPES = ["bool", "uint16", "int64", "float16", "bfloat16", "float8_e5m2", "complex128"]


def collate(plain, choice, values):
    dataset = StreamingDataset(plain, ragged={"x": choice}, transform=dict)
    return dataset.collate([{"x": value} for value in values])


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in DTYPES], ids=DTYPES)
def test_tensors_keep_their_type(plain, dtype):
    # Transposed, so that they are not contiguous.
    numbers = [torch.arange(2 * length).reshape(2, length).T for length in (2, 0, 3)]
    tensors = [each.to(dtype) for each in numbers]
    padded = torch.nn.utils.rnn.pad_sequence(numbers, batch_first=True, padding_value=1)
    expected = {"x": padded.to(dtype), "x_lengths": torch.tensor([2, 0, 3])}
    assert_same(collate(plain, Pad(1), tensors), expected)
    assert_same(collate(plain, "concat", tensors)["x"], torch.cat(numbers).to(dtype))


def test_types_are_promoted_and_an_empty_list_has_none(plain):
    assert_same(collate(plain, "pad", [[], [1, 2]])["x"], torch.tensor([[0, 0], [1, 2]]))
    assert_same(collate(plain, "pad", [[], [[1, 2]]])["x"], torch.tensor([[[0, 0]], [[1, 2]]]))
    assert_same(collate(plain, "concat", [[1], [0.5]])["x"], torch.tensor([1, 0.5]))
    assert collate(plain, "pad", [[], []])["x"].shape == (2, 0)


@pytest.mark.parametrize("values", [[[1], 2], [[1], "a"], [[1], None], [[1], [[1]]]])
def test_values_that_cannot_be_stacked(plain, values):
    with pytest.raises(errors.CollateError, match="only in their first axis"):
        collate(plain, "pad", values)


def test_a_padding_that_the_type_cannot_hold(plain):
    with pytest.raises(errors.ConfigError, match="bool, which cannot hold its padding"):
        collate(plain, Pad(-100), [[True]])


@pytest.mark.parametrize("dtype", [bool, np.complex64])
def test_stored_arrays_of_bool_and_complex_are_padded(tmp_path, dtype):
    with tarfile.open(tmp_path / "arrays.tar", "w") as archive:
        for length in (1, 2):
            np.save(file := tmp_path / f"{length}.npy", np.zeros(length, dtype))
            archive.add(file, file.name)
    (batch,) = StreamingDataLoader(StreamingDataset(tmp_path / "arrays.tar", ragged=Pad(1)), 2)
    assert_same(batch["npy"], torch.from_numpy(np.array([[0, 1], [0, 0]], dtype)))

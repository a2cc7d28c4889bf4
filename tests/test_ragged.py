"""Padded and concatenated batches, and widening."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from support import assert_same, write
from torch.utils.data import DataLoader

from shmstream import Concat, Pad, Stream, StreamingDataLoader, StreamingDataset, errors


def unchanged(sample):
    return sample


def write_arrays(directory, arrays, encoding):
    samples = ({"id": number, "x": array} for number, array in enumerate(arrays))
    return write(directory, {"id": "int", "x": encoding}, samples, size_limit=2000)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 300]), min_size=1, max_size=20),
    rest=st.sampled_from([(), (3,), (2, 0), (1, 2)]),
    dtypes=st.sampled_from(
        [("float32", None), ("float16", None), ("uint16", "int64"), ("int8", "int32")]
    ),
    choice=st.sampled_from([Concat(), Pad(), Pad(-100, 8), Pad(1, 3)]),
)
def test_every_path_gives_what_torch_would(tmp_path_factory, lengths, rest, dtypes, choice):
    (stored, wide), rng = dtypes, np.random.default_rng(0)
    arrays = [rng.integers(120, size=(length, *rest)).astype(stored) for length in lengths]
    path = write_arrays(tmp_path_factory.mktemp("d"), arrays, f"ndarray:{stored}")
    options = {"shuffle": True, "ragged": {"x": choice}, "dtypes": {"x": wide} if wide else None}
    native = list(StreamingDataLoader(StreamingDataset(path, **options), 6))
    for batch in native:
        own = [torch.from_numpy(arrays[n].astype(wide or stored)) for n in batch["id"]]
        sizes = [len(each) for each in own]
        if choice == Concat():
            offsets = torch.tensor([0, *sizes]).cumsum(0).int()
            expected = {"x": torch.cat(own), "x_offsets": offsets, "x_max_length": max(sizes)}
        else:
            width = -(-max(sizes) // choice.multiple) * choice.multiple
            padded = own[0].new_full((len(own), width, *rest), choice.value)
            for row, each in zip(padded, own, strict=True):
                row[: len(each)] = each
            expected = {"x": padded, "x_lengths": torch.tensor(sizes)}
        assert_same(batch, {"id": batch["id"], **expected})
    transformed = StreamingDataset(path, transform=unchanged, **options)
    assert_same(list(StreamingDataLoader(transformed, 6)), native)
    stock = StreamingDataset(path, **options)
    assert_same(list(DataLoader(stock, 6, collate_fn=stock.collate)), native)


@pytest.mark.parametrize("transform", [None, unchanged])
def test_errors_show_the_option_or_the_cause(tmp_path, transform):
    arrays = [np.zeros(shape, np.uint8) for shape in [(1, 2), (3, 2), (3, 4)]]
    path = write_arrays(tmp_path, arrays, "ndarray:uint8")

    def first(batch_size, **options):
        dataset = StreamingDataset(path, transform=transform, **options)
        return next(iter(StreamingDataLoader(dataset, batch_size)))

    with pytest.raises(errors.CollateError, match=r"ragged=\{'x': 'pad'\}"):
        first(2)
    assert first(2, ragged="pad")["x"].shape == (2, 3, 2)
    with pytest.raises(errors.CollateError, match="only in their first axis"):
        first(3, ragged="concat")
    with pytest.raises(errors.ConfigError, match="cannot hold its padding"):
        first(2, ragged=Pad(-100))


def test_a_kept_batch_keeps_its_padding(tmp_path):
    arrays = [np.full(5000 - 900 * (n % 5), n + 1, np.int32) for n in range(200)]
    dataset = StreamingDataset(write_arrays(tmp_path, arrays, "ndarray"), ragged="pad")
    for batch in StreamingDataLoader(dataset, 3):
        assert batch["x"].sum(1).tolist() == ((batch["id"] + 1) * batch["x_lengths"]).tolist()


def test_streams_of_different_types_widen_into_one_batch(tmp_path):
    encodings = {"ndarray:uint16": 65_535, "ndarray:uint32:3": 2**32 - 1}
    paths = [
        write_arrays(tmp_path / str(n), [[value] * (2 + n)], encoding)
        for n, (encoding, value) in enumerate(encodings.items())
    ]
    streams = [Stream(local=path) for path in paths]
    dataset = StreamingDataset(streams=streams, ragged="pad", dtypes={"x": torch.int64})
    (batch,) = StreamingDataLoader(dataset, 2)
    assert sorted(batch["x"].tolist()) == [[65_535, 65_535, 0], [2**32 - 1] * 3]
    assert dataset[0]["x"].dtype == np.int64


def test_scalars_and_fixed_arrays_widen(tmp_path):
    samples = [{"a": 255, "b": np.arange(2000, dtype=np.uint16)}]
    path = write(tmp_path, {"a": "uint8", "b": "ndarray:uint16:2000"}, samples)
    dataset = StreamingDataset(path, dtypes={"a": np.int32, "b": "int64"})
    assert_same(dataset[0], {"a": np.int32(255), "b": np.arange(2000)})
    (batch,) = StreamingDataLoader(dataset)
    assert_same(batch, {"a": torch.tensor([255]).int(), "b": torch.arange(2000)[None]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ragged": "longest"}, "'pad', 'concat'"),
        ({"ragged": {"y": "pad"}}, "ragged names 'y'"),
        ({"ragged": {"id": "pad"}}, "only arrays can be ragged"),
        ({"dtypes": {"x": "int16"}}, "cannot be widened to int16"),
        ({"dtypes": {"y": "int64"}}, "dtypes names 'y'"),
        ({"dtypes": {"x": "long long"}}, "not a type"),
        ({"pack": 8, "max_tokens": 8}, "not both"),
        ({"pack": 0}, "seq_len"),
        ({"pack": 8, "columns": ["id", "x"]}, "only arrays"),
        ({"pack": 8, "ragged": "concat"}, "packed rows are padded"),
        ({"max_tokens": 8, "length_column": "id"}, "pass length_column=, one of .'x'"),
        ({"max_tokens": 8, "max_bad_samples": 1}, "rule out"),
        ({"length_column": "x"}, "goes with"),
    ],
)
def test_impossible_settings(plain, options, message):
    with pytest.raises(errors.ConfigError, match=message):
        StreamingDataset(plain, **options)


@pytest.mark.parametrize("choice", ["pad", "concat"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_one_choice_applies_to_the_arrays_that_a_transform_makes(plain, choice, batch_size):
    def transform(sample):
        made = np.arange(sample["id"] % 4)
        return sample | {"id": made, "list": [7, *made.tolist()], "in": {"t": torch.tensor(made)}}

    def read(ragged):
        dataset = StreamingDataset(plain, ragged=ragged, transform=transform)
        return list(StreamingDataLoader(dataset, batch_size))

    assert_same(read(choice), read(dict.fromkeys(["id", "list", "in.t"], choice)))
    with pytest.raises(errors.ConfigError, match="ragged names 'typo'"):
        read(dict.fromkeys(["id", "list", "in.t", "typo"], choice))

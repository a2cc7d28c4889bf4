"""TRL's SFTTrainer takes only the datasets of Hugging Face, which it tokenizes and packs itself."""

from collections.abc import Mapping
from typing import Any

from shmstream._columns._ragged import Concat
from shmstream._dataset._dataset import StreamingDataset
from shmstream.errors import ConfigError


def is_trl(trainer: object) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def hidden(given: Any) -> Any:
    """With a stand-in for each streaming dataset. It may be one, or a dict of them."""
    if isinstance(given, Mapping):
        return {name: hidden(dataset) for name, dataset in given.items()}
    if not isinstance(given, StreamingDataset):
        return given
    import datasets  # type: ignore[import-untyped]

    return datasets.Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})


def restored(given: Any, prepared: Any) -> Any:
    """What the trainer has made of `hidden(given)`, with the streaming datasets back in place."""
    if isinstance(given, Mapping):
        return {name: restored(dataset, prepared[name]) for name, dataset in given.items()}
    return given if isinstance(given, StreamingDataset) else prepared


def check_settings(args: Any, dataset: StreamingDataset) -> None:
    """Refuses those that only TRL's own preparation of a dataset would heed."""
    request = dataset._column_request()
    is_packed = request.grouping is not None and request.grouping.is_packed
    is_joined = is_packed or Concat() in (request.for_all, *request.ragged.values())
    for is_unheeded, setting, remedy in [
        (args.packing and not is_packed, "packing", "give the dataset pack="),
        (args.padding_free and not is_joined, "padding_free", "give the dataset ragged='concat'"),
        (args.truncation_mode != "keep_start", "truncation_mode", "cut documents in a transform"),
    ]:
        if is_unheeded:
            raise ConfigError(f"TRL's {setting} does not apply to a StreamingDataset: {remedy}")

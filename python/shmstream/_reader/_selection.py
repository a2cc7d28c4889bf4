"""The samples that a dataset draws on: its streams' shards, narrowed for a subset."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from shmstream._native import Selection
from shmstream._reader._shards import Shards
from shmstream._storage._files import FORMATS
from shmstream._storage._lengths_record import Lengths
from shmstream.errors import CorruptDataError, StorageError

# A folder is sorted by class, and its shards are small.
_FOLDER_WINDOW_SHARDS = 256


class SubsetStep(NamedTuple):
    """A call of one of `Selection`'s methods, which unlike its result can be pickled."""

    method: str
    arguments: tuple[Any, ...]


class Fingerprint(TypedDict):
    """Of one stream. It does not depend on where the data is."""

    samples: int
    index: str
    # None if a shard that it samples is missing: a node may hold only those that it reads.
    content: str | None
    subset: str | None


class StreamIdentity(Fingerprint):
    """What a checkpoint recognises a stream by."""

    # A hash of all of its bytes, if listing its samples has read them.
    survey: str | None
    name: str | None


@dataclass(eq=False)
class SelectedSamples:
    shards: Shards
    # For each stream.
    subset_steps: list[list[SubsetStep]]
    # The documents' lengths in each stream, with `pack` or `max_tokens`.
    lengths: list[Lengths]
    # For each stream, the name that the user gave it.
    given_names: list[str | None]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("selections", "items")
        }

    @functools.cached_property
    def selections(self) -> list[Selection]:
        streams = zip(self.shards.reader.streams, self.subset_steps, strict=True)
        return [functools.reduce(_apply, steps, whole) for whole, steps in streams]

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [selection.samples for selection in self.selections]

    @functools.cached_property
    def items(self) -> list[Selection]:
        """What the order is made of: samples, packed rows, or batches under a token budget."""
        if not self.lengths:
            return self.selections
        streams = enumerate(zip(self.selections, self.lengths, strict=True))
        return [self.shards.reader.group(stream, *documents) for stream, documents in streams]

    @functools.cached_property
    def item_counts(self) -> list[int]:
        return [selection.samples for selection in self.items]

    def block_size(self, stream: int) -> int | None:
        """The default `shuffle_block_size`, if it is not the core's."""
        reader = self.shards.reader
        if not FORMATS[reader.format(stream)].has_file_per_sample:
            return None
        return -(-_FOLDER_WINDOW_SHARDS * self.sizes[stream] // reader.shard_count(stream)) or 1

    @property
    def names(self) -> list[str]:
        """For messages."""
        streams = enumerate(zip(self.given_names, self.shards.locations, strict=True))
        return [f"stream {name or n!r} ({where})" for n, (name, where) in streams]

    def subset(self, subset_steps: Sequence[SubsetStep]) -> "SelectedSamples":
        both = zip(self.subset_steps, subset_steps, strict=True)
        return replace(self, subset_steps=[[*earlier, last] for earlier, last in both])

    def id_at(self, place: int) -> int:
        return self.shards.reader.id_at(self.selections, place)

    @functools.cached_property
    def fingerprints(self) -> list[Fingerprint]:
        return [self._fingerprint(stream, reads_data=True) for stream in range(len(self.sizes))]

    @functools.cached_property
    def identities(self) -> list[StreamIdentity]:
        surveys = map(self.shards.reader.survey_digest, range(len(self.sizes)))
        return [
            StreamIdentity(**each, survey=None if survey is None else f"{survey:016x}", name=name)
            for each, survey, name in zip(self.fingerprints, surveys, self.given_names, strict=True)
        ]

    def salts(self, seed: int) -> list[int]:
        """For each stream, a seed for augmentation that other data does not share."""
        texts = (repr((seed, *each.values())).encode() for each in self._quick_fingerprints)
        return [int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) for text in texts]

    @functools.cached_property
    def _quick_fingerprints(self) -> list[Fingerprint]:
        """The first batch waits for these. An index with hashes tells its data apart by itself."""
        streams, is_hashed = range(len(self.sizes)), self.shards.reader.is_hashed
        return [self._fingerprint(stream, reads_data=not is_hashed(stream)) for stream in streams]

    def _fingerprint(self, stream: int, reads_data: bool) -> Fingerprint:
        reader, grouping, content = self.shards.reader, self.shards.request.grouping, None
        steps = [*self.subset_steps[stream]]
        if grouping:
            steps.append(SubsetStep(grouping.column, grouping[1 : 4 + grouping.drops_rest]))
        if reads_data:
            with contextlib.suppress(StorageError, CorruptDataError):
                content = f"{reader.content_digest(stream):016x}"
        return Fingerprint(
            samples=self.sizes[stream],
            index=f"{reader.index_digest(stream):016x}",
            content=content,
            subset=_digest(steps) if steps else None,
        )

    def with_images(self, images: Any) -> "SelectedSamples":
        column_options = self.shards.column_options.with_images(images)
        return replace(self, shards=replace(self.shards, column_options=column_options))


def _apply(selection: Selection, step: SubsetStep) -> Selection:
    subset: Selection = getattr(selection, step.method)(*step.arguments)
    return subset


def _digest(steps: Sequence[SubsetStep]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for method, arguments in steps:
        digest.update(method.encode())
        for argument in arguments:
            digest.update(np.asarray(argument, "<u8").tobytes())
    return digest.hexdigest()

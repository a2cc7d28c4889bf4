"""What subsets and mixtures share: they number the samples of another dataset anew."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from shmstream._dataset._dataset import KEYWORDS, StreamingDataset, state_of
from shmstream._reader._shards import Shards
from shmstream._util import _subclasses
from shmstream.errors import ConfigError


class View(StreamingDataset):
    """Some samples of `_whole`, numbered from 0.

    `_whole` is the view's own. It has the order, the settings and the user's overrides, which thus
    still see the original ids. The view passes everything but indexing on to it.
    """

    _whole: StreamingDataset

    def __init__(self, whole: StreamingDataset) -> None:
        if bypassed := [name for name in ("__getitem__", "get_item") if self._has_own(name)]:
            raise ConfigError(
                f"{type(self).__name__} overrides {bypassed[0]}, which a pass would bypass: "
                "override it on the datasets that are mixed, or assign a transform"
            )
        if hasattr(self, "transform"):
            whole.transform = self.transform
        vars(self).update(_whole=whole, num_samples=sum(whole._core.selected.sizes))

    def __getattr__(self, name: str) -> Any:
        # Not a subclass's own, such as a list of labels, which would go by the original ids.
        is_shared = name in KEYWORDS or name in ("_core", "_bad_samples")
        if is_shared and "_whole" in vars(self):
            return getattr(self._whole, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name != "transform" and _subclasses.attributes_of(self).has(name)
        if "_whole" in vars(self) and (not is_own or hasattr(StreamingDataset, name)):
            setattr(self._whole, name, value)
        object.__setattr__(self, name, value)

    def __copy__(self) -> Self:
        same = object.__new__(type(self))
        vars(same).update(vars(self), _whole=copy.copy(self._whole))
        return same

    def get_item(self, sample_id: int, retry: int = 0) -> Any:
        return self._whole.get_item(self._core.selected.id_at(sample_id))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._whole)

    def __len__(self) -> int:
        # An override that changes the count has the only length that can be right.
        return len(self._whole) if self._whole._may_change_count() else super().__len__()

    def set_epoch(self, epoch: int) -> None:
        self._whole.set_epoch(epoch)

    def set_weights(self, weights: Sequence[float] | Mapping[str, float] | None) -> None:
        self._whole.set_weights(weights)

    def state_dict(
        self, num_samples: int | None = None, from_beginning: bool = False
    ) -> dict[str, Any]:
        if self._has_own("__iter__") and (
            refusal := self._refused_state(self._find_consumer(), num_samples)
        ):
            return refusal
        return state_of(self._whole, num_samples, from_beginning)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        self._whole.load_state_dict(obj)

    def collate(self, samples: Sequence[Any]) -> Any:
        return self._whole.collate(samples)

    def _unwrapped(self) -> StreamingDataset:
        if self._has_own("__iter__"):
            raise ConfigError(f"{type(self).__name__} overrides __iter__, which would be bypassed")
        return self._whole

    def _has_own(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(View, name)

    def _overrides(self, name: str) -> bool:
        return self._has_own(name) or self._whole._overrides(name)

    def _may_change_count(self) -> bool:
        is_unknown = self._has_own("__iter__") and not self.iter_is_one_to_one
        return is_unknown or self._whole._may_change_count()

    @property
    def _has_images(self) -> bool:
        return self._whole._has_images

    def _find_transform(self) -> Any:
        return self._whole._find_transform()

    def _transformed(self, sample_id: int) -> Any:
        return self._whole[self._core.selected.id_at(sample_id)]

    def _samples(self, *arguments: Any) -> Iterator[Any]:
        return self._whole._samples(*arguments)

    def _batches(self, *arguments: Any) -> Iterator[Any]:
        return self._whole._batches(*arguments)

    def _collated(self, samples: Sequence[Any]) -> Any:
        return self._whole._collated(samples)

    def _shard_readers(self) -> list[Shards]:
        return self._whole._shard_readers()

    def _assigned_values(self) -> list[Any]:
        return self._whole._assigned_values()

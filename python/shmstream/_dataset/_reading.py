"""How a dataset turns the core's passes into samples and batches, through the user's code."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from shmstream import _native
from shmstream._columns import _collate
from shmstream._columns._column_options import Request
from shmstream._columns._images import as_tensors
from shmstream._dataset import _iterators
from shmstream._dataset._bad_samples import BadSamples, Replacing
from shmstream._dataset._stored_counts import StoredCounts
from shmstream._epochs import _beginning
from shmstream._integrations import _peers
from shmstream._integrations._consumer import Consumer
from shmstream._order._plan import Plan
from shmstream._util import _subclasses
from shmstream.errors import ConfigError

OVERRIDABLE = ("__iter__", "__getitem__", "get_item")


class _Delivery(Protocol):
    """How the loader gets batches into pinned memory, or onto a device."""

    @property
    def empty(self) -> Callable[[list[int], str], Any] | None: ...

    def of(self, batches: Iterator[Any]) -> Iterator[Any]: ...


class Reading(StoredCounts):
    """A part of `StreamingDataset`. Its names must not clash with those of users' subclasses."""

    # Set by a subclass whose `__iter__` yields one item for each sample, and holds none back.
    iter_is_one_to_one = False

    # The argument. A subclass may apply the attribute `transform` by itself.
    _given_transform: Any = None
    _bad_samples: BadSamples | None

    @abc.abstractmethod
    def __getitem__(self, at: Any) -> Any: ...

    @abc.abstractmethod
    def _overrides(self, name: str) -> bool:
        """Whether a subclass has its own method of that name."""

    @property
    def _has_images(self) -> bool:
        return bool(self._core.selected.shards.column_options.images)

    def _find_transform(self) -> Any:
        """The argument or the attribute, unless a subclass applies the attribute by itself."""
        given, assigned = self._given_transform, getattr(self, "transform", None)
        if assigned is given:
            return given
        is_overridden = any(map(self._overrides, OVERRIDABLE))
        if _subclasses.applies_transform(self):
            is_own = given is not None or is_overridden or not callable(assigned)
            return given if is_own else assigned
        is_stored = "transform" in _subclasses.attributes_of(self).written
        if is_stored and is_overridden and given is None:
            raise ConfigError(
                f"{type(self).__name__} keeps a transform that none of its methods applies: pass "
                "it to super().__init__(transform=...), or give the attribute another name"
            )
        return _peers.transform(assigned)

    def _may_change_count(self) -> bool:
        return self._overrides("__iter__") and not self.iter_is_one_to_one

    def _reads_by_id(self) -> bool:
        return bool(self._bad_samples) or any(map(self._overrides, ("__getitem__", "get_item")))

    def _runs_users_code(self) -> bool:
        return any(map(self._overrides, OVERRIDABLE)) or self._find_transform() is not None

    def _runs_python_per_sample(self) -> bool:
        return bool(self._bad_samples) or self._runs_users_code()

    def _samples(self, consumer: Consumer) -> Iterator[Any]:
        if not self._reads_by_id():
            opened = self._read(_native.Reader.read_samples, consumer)
            samples: Iterator[Any] = opened
            for step in self._steps():
                samples = _iterators.Mapped(step, samples, opened.last_id)
            return samples
        plans = []

        def read_ids(reader: _native.Reader, plan: Plan) -> _native.Pass:
            plans.append((reader, plan))
            return reader.read_ids(plan)

        fetch, ids = _iterators.fetcher(self.__getitem__), self._read(read_ids, consumer)
        fetch = _iterators.keyed(fetch, ids.last_key) if self._has_images else fetch
        if self._bad_samples is None:
            return _iterators.Mapped(fetch, ids)
        replacements, streams = _native.Replacements(*plans[0]), len(self._core.selected.sizes)
        return Replacing(self._bad_samples, fetch, ids, replacements, streams)

    def _steps(self) -> list[Callable[[Any], Any]]:
        """What Python does to each sample that the core gives."""
        shards = self._core.selected.shards
        steps = [shards.restore_sample, self._find_transform()]
        if (images := shards.column_options.images) and self._runs_users_code():
            steps.insert(0, lambda sample: as_tensors(images, sample))
        return [step for step in steps if step is not None]

    def _batches(
        self,
        consumer: Consumer,
        collate_fn: Callable[[list[Any]], Any] | None,
        depth: int | None,
        delivery: _Delivery | None,
    ) -> Iterator[Any]:
        """This process's batches of the next pass, as the core puts them together.

        A `delivery` is only for batches that no Python code touches.
        """
        drop_last = consumer.drop_last
        if collate_fn is None and self._find_transform() is None:
            empty = delivery.empty if delivery else None
            opened = self._read(lambda r, p: r.read_batches(p, drop_last, depth, empty), consumer)
            batches = delivery.of(opened) if delivery else opened
            restore = self._core.selected.shards.restore_batch
            return batches if restore is None else map(restore, batches)
        lists, steps = self._read(_native.Reader.read_lists, consumer), self._steps()

        def finish(samples: list[Any]) -> Any:
            for step in steps:
                for row, sample in enumerate(samples):
                    try:
                        samples[row] = step(sample)
                    except Exception as error:
                        _iterators.blame(error, lists.last_id(row))
            return (collate_fn or self._collated)(samples)

        return _iterators.Mapped(finish, lists)

    def _collated(self, samples: Sequence[Any]) -> Any:
        """`collate`, whatever a subclass has made of that name."""
        return _collate.collate(samples, self._column_request(), self._runs_users_code)

    def _column_request(self) -> Request:
        return self._core.selected.shards.request

    def _read(
        self, read: Callable[[_native.Reader, Plan], _native.Pass], consumer: Consumer
    ) -> _native.Pass:
        """Starts this process's part of the next pass."""
        core = self._core
        active = _beginning.begin(core, consumer)
        opened = read(core.selected.shards.join(core.job()), active.plan(self._has_images))
        opened.follow(active.tally, active.on_due)
        if consumer.timeout:
            opened.limit_wait(consumer.timeout)
        active.meter = opened.meter
        core.cursor.open[opened] = active
        return opened

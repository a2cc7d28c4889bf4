"""Everything that relies on the private parts of Lightning's training loop, and on Fabric.

Left alone, it reads ahead of what it saves, sometimes ignores a loader's saved state, never tells a
dataset the epoch, and keeps its own count of an epoch's batches even if their size has changed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from shmstream._integrations._private import is_calling, relying_on, require
from shmstream._integrations._stack import caller
from shmstream._order._next_pass import NextPass
from shmstream._order._order import Order
from shmstream._order._position import Position
from shmstream.errors import CheckpointError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_BATCHES = "epoch_loop.batch_progress"
_STAGES = ("ready", "started", "processed", "completed")
_RESTORED = "_shmstream_restored_states"
_NAMES = (
    "loops.evaluation_loop._EvaluationLoop.reset",
    "loops.fetchers._DataLoaderIterDataFetcher",
    "loops.fit_loop._FitLoop.on_advance_start",
    "loops.fit_loop._FitLoop.run",
    "loops.fit_loop._FitLoop.setup_data",
    "loops.prediction_loop._PredictionLoop.reset",
    "utilities.combined_loader.CombinedLoader._load_state_dicts",
    "utilities.combined_loader.CombinedLoader._state_dicts",
)
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _calling(module_name: str, class_name: str, *method_names: str) -> Any:
    # A program that has only imported Lightning may have any version of it.
    for package in filter(is_calling, _PACKAGES):
        require(package.partition(".")[0], "2.5", *(f"{package}.{name}" for name in _NAMES))
        kind = getattr(sys.modules[f"{package}.{module_name}"], class_name)
        if (found := caller(kind, *method_names)) is not None:
            return found
    return None


def _library(loop: Any) -> str:
    return type(loop).__module__.partition(".")[0]


def _checked(method: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    """For a method that uses the private state of its object's `_loop`."""

    @functools.wraps(method)
    def checked(self: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        with relying_on(_library(self._loop)):
            return method(self, *arguments, **options)

    return checked


def _fit_loop(*method_names: str) -> Any:
    return _calling("loops.fit_loop", "_FitLoop", *method_names)


def _combined_loader(*method_names: str) -> Any:
    return _calling("utilities.combined_loader", "CombinedLoader", *method_names)


def training() -> "Fit | None":
    """If the caller is Lightning, at work on its training loaders."""
    loaders = _combined_loader("__iter__", "__next__", "_load_state_dicts")
    loop = None if loaders is None else _fit_loop("run", "setup_data")
    if loop is None:
        return None
    with relying_on(_library(loop)):
        return Fit(loop) if loop._combined_loader is loaders else None


def is_overfitting() -> bool:
    """Whether the caller is Lightning, reading any loader of a fit with `overfit_batches`."""
    loop = _fit_loop("run", "setup_data")
    if loop is None or _combined_loader("__iter__", "__next__") is None:
        return False
    with relying_on(_library(loop)):
        return bool(loop.trainer.overfit_batches > 0)


def is_fabric_starting_pass() -> bool:
    """Whether the caller is Fabric's loader, telling its sampler how many passes it has begun."""
    return any(is_calling(f"{package}.wrappers") for package in _FABRIC_PACKAGES)


def starting_epoch() -> "Fit | None":
    """If the caller is Lightning, telling its training samplers the epoch."""
    loop = _fit_loop("on_advance_start")
    return None if loop is None else Fit(loop)


def is_evaluating() -> bool:
    return (
        _calling("loops.evaluation_loop", "_EvaluationLoop", "reset")
        or _calling("loops.prediction_loop", "_PredictionLoop", "reset")
    ) is not None


def is_saving() -> bool:
    return _combined_loader("_state_dicts") is not None


class Progress:
    """The steps that the trainer has finished in one pass."""

    def __init__(self, loop: Any, steps_before: int) -> None:
        self._loop = loop
        self._batches = loop.epoch_loop.batch_progress
        self._steps_before = steps_before

    @property
    @_checked
    def steps(self) -> int:
        return max(int(self._batches.total.processed) - self._steps_before, 0)

    @property
    @_checked
    def is_epoch_over(self) -> bool:
        current = self._batches.current
        return bool(
            self.steps and self._batches.is_last_batch and current.processed == current.ready
        )


class Fit:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        # `estimated_stepping_batches` starts the loaders before the loop has been restored.
        with relying_on(_library(loop)):
            loaded = loop.trainer._checkpoint_connector._loaded_checkpoint
        self._unrestored = loaded.get("loops", {}).get("fit_loop")
        self._is_in_epoch = _combined_loader("__next__") is not None and not _fit_loop("setup_data")

    def restore_loaders(self) -> None:
        """Loads the states that Lightning has not."""
        loop = self._loop
        with relying_on(_library(loop)):
            states = loop._combined_loader_states_to_load
            if self._unrestored:
                states = self._unrestored["state_dict"].get("combined_loader")
        if states and states is not vars(loop).get(_RESTORED):
            vars(loop)[_RESTORED] = states
            loop._combined_loader._load_state_dicts(states)

    @_checked
    def adopt(self, next_pass: NextPass, order: Order, has_trained: bool) -> NextPass:
        """Where a dataset that has no state of its own must go on."""
        is_restarting = self._unrestored or (
            self._loop.epoch_loop._loaded_from_state_dict and not self._is_in_epoch
        )
        if next_pass.is_resuming or next_pass.skips or (has_trained and not is_restarting):
            return next_pass
        epochs, batches = self._counts("epoch_progress")["current"], self._counts(_BATCHES)
        epoch = max(epochs["processed"], epochs["started"] * batches["is_last_batch"])
        steps = (
            0
            if batches["is_last_batch"] or not self._goes_on()
            else batches["current"]["processed"]
        )
        if order.settings.is_endless and is_restarting:
            epoch, steps = 0, batches["total"]["processed"]
        if steps:
            raise CheckpointError(
                f"Lightning resumes {steps} steps into epoch {epoch}, but restored no state for "
                "this loader. Use StreamingDataLoader, whose state it saves. To resume this "
                f"checkpoint with the same global batch size, call dataset.set_epoch({epoch}) "
                f"and dataset.skip({steps * order.layout.stride})."
            )
        if next_pass.is_chosen or not epoch:
            return next_pass
        return next_pass._replace(epoch=epoch + (0 if has_trained else next_pass.epoch))

    @_checked
    def align(self, next_pass: NextPass, order: Order, at: Position) -> None:
        """Makes the trainer's count of this epoch's steps fit the place that is resumed."""
        loop, batches = self._loop, self._counts(_BATCHES)
        if (
            not (next_pass.is_resuming and batches["total"]["processed"])
            or order.settings.is_endless
        ):
            return
        whole, left = (
            order.layout.steps(order.start_of(at.epoch, at).length),
            order.layout.steps(at.left),
        )
        shift = 0
        if batches["is_last_batch"] and not self._is_in_epoch:
            # It would otherwise spend its next epoch on the empty pass that ends this one.
            for counts in () if left else (batches["total"], batches["current"]):
                counts["completed"] = counts["processed"]
        elif len(loop._combined_loader.flattened) == 1 or whole == loop.max_batches:
            shift = max(whole - left, 0) - batches["current"]["processed"]
        batches["current"].update({stage: batches["current"][stage] + shift for stage in _STAGES})
        if not self._unrestored:
            loop.epoch_loop.batch_progress.load_state_dict(batches)
        if self._is_in_epoch:
            loop._data_fetcher.fetched += shift

    @property
    @_checked
    def is_epoch_spent(self) -> bool:
        """Whether it wants more of an epoch that was saved at its end, and has since grown."""
        epochs, batches = self._counts("epoch_progress")["current"], self._counts(_BATCHES)
        return (
            self._is_in_epoch
            and batches["is_last_batch"]
            and epochs["started"] > epochs["processed"]
        )

    @_checked
    def progress(self) -> Progress | None:
        """None if the module's step takes as many batches as it likes."""
        if type(self._loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            return None
        steps_before = self._counts(_BATCHES)["total"]["processed"]
        return Progress(self._loop, steps_before)

    def _counts(self, name: str) -> dict[str, Any]:
        live = (
            self._loop.epoch_loop.batch_progress if name == _BATCHES else self._loop.epoch_progress
        )
        counts: dict[str, Any] = self._unrestored[name] if self._unrestored else live.state_dict()
        return counts

    def _goes_on(self) -> bool:
        """Whether the trainer keeps its count of the epoch's steps."""
        if not self._unrestored:
            return self._is_in_epoch or bool(self._loop.restarting)
        epochs = self._counts("epoch_progress")["current"]
        return bool(epochs["ready"] > epochs["processed"] or self._loop.trainer.max_steps != -1)

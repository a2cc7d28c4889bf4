"""Everything that relies on the private parts of the Transformers Trainer."""

from collections.abc import Callable
from typing import Any

from shmstream._integrations._private import relying_on, require

_METHODS = ("_get_collator_with_removed_columns", "_set_signature_columns_if_needed")


def check() -> None:
    require("transformers", "5.0", *(f"transformers.Trainer.{name}" for name in _METHODS))


@relying_on("transformers")
def train_batch_size(trainer: Any) -> int:
    """That of its arguments, unless `auto_find_batch_size` has lowered it."""
    return int(trainer._train_batch_size)


@relying_on("transformers")
def used_columns(trainer: Any) -> frozenset[str] | None:
    """Those that it gives the model, or None for all."""
    if not trainer.args.remove_unused_columns:
        return None
    trainer._set_signature_columns_if_needed()
    return frozenset(trainer._signature_columns)


@relying_on("transformers")
def collator(trainer: Any) -> Callable[[Any], Any]:
    """Its `data_collator`, behind the removal of the other columns."""
    found: Callable[[Any], Any] = trainer._get_collator_with_removed_columns(trainer.data_collator)
    return found

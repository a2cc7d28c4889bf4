"""The choices for arrays of varying length."""

from dataclasses import dataclass

from shmstream._util import _arguments
from shmstream.errors import ConfigError


@dataclass(frozen=True)
class Pad:
    """Pads the first axis to the batch's longest, and adds `<column>_lengths`.

    Args:
        value: What to pad with.
        multiple: The padded length is a multiple of this.
    """

    value: float = 0
    multiple: int = 1

    def __post_init__(self) -> None:
        _arguments.integer("multiple", self.multiple, 1)
        if not isinstance(self.value, int | float):
            raise ConfigError(f"the padding must be a number, not {_arguments.shown(self.value)}")


@dataclass(frozen=True)
class Concat:
    """Joins along the first axis, and adds `<column>_offsets` and `<column>_max_length`."""


Ragged = Pad | Concat


@dataclass(frozen=True)
class Pack:
    """Joins documents and cuts them into rows, which become the dataset's samples.

    Args:
        seq_len: The tokens in a row.
        next_token: Whether a row also has the first token of the next, as its last label.
    """

    seq_len: int
    next_token: bool = False

    def __post_init__(self) -> None:
        _arguments.integer("seq_len", self.seq_len, 1, 2**30)

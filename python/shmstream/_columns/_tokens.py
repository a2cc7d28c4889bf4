"""The choice for data that is one long run of tokens."""

from dataclasses import dataclass
from typing import Any

from shmstream._util import _arguments


@dataclass(frozen=True)
class TokensLoader:
    """Makes the samples blocks of tokens, as the dataset's `item_loader`.

    Args:
        block_size: The tokens in a sample. What is left at the end of a file is dropped.
        dtype: The tokens' type, for a file that does not say. nanoGPT writes "uint16".
    """

    block_size: int | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        _arguments.optional_integer("block_size", self.block_size, 1, 2**27)

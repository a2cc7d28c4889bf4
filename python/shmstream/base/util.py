"""Where MosaicML Streaming has these two."""

from shmstream._writing._merge import merge_index
from shmstream.cleanup import clean_stale_shared_memory

__all__ = ["clean_stale_shared_memory", "merge_index"]

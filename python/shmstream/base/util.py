"""Where MosaicML Streaming has these two."""

from shmstream.cleanup import clean_stale_shared_memory
from shmstream.merge import merge_index

__all__ = ["clean_stale_shared_memory", "merge_index"]

"""MosaicML Streaming's second home for its names."""

from shmstream import LocalDataset, MDSWriter, Stream, StreamingDataLoader, StreamingDataset
from shmstream.base import util

__all__ = ["LocalDataset", "MDSWriter", "Stream", "StreamingDataLoader", "StreamingDataset", "util"]

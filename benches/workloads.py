"""The benchmark's datasets. Each peer's own writer writes them; shmstream reads MosaicML's."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

DATA = Path(os.environ.get("SHMSTREAM_BENCH_DIR", "/var/tmp/shmstream-bench"))
SHARD_BYTES = 1 << 26
SEQUENCE_LEN = 2048
VOCABULARY = 50_257


def _tokens(rng, number):
    return {"id": number, "tokens": rng.integers(VOCABULARY, size=SEQUENCE_LEN, dtype=np.int32)}


def _row(rng, number):
    return {"id": number, "label": number % 1000, "text": rng.bytes(50).hex()}


def _blob(rng, number):
    return {"id": number, "data": rng.bytes(rng.integers(60_000, 160_000))}


def _ragged(rng, number):
    return {"id": number, "x": rng.random((rng.integers(1, 129), 64), dtype=np.float32)}


def _document(rng, number):
    length = int(rng.lognormal(6, 1)) + 1
    return {"id": number, "tokens": rng.integers(VOCABULARY, size=length, dtype=np.int32)}


@dataclass(frozen=True)
class Workload:
    name: str
    samples: int
    batch_size: int
    columns: dict[str, str]
    make_sample: Callable[[np.random.Generator, int], dict]
    compression: str | None = None
    # Whether each round starts with nothing decoded, and includes building the dataset.
    is_cold: bool = False
    # Whether a trivial Python function runs on every sample, in two worker processes.
    has_transform: bool = False

    @property
    def title(self) -> str:
        if self.compression is None:
            return self.name + "-transform" * self.has_transform
        return f"{self.name}-{self.compression}-{'first' if self.is_cold else 'later'}"

    def generate(self) -> Iterator[dict]:
        rng = np.random.default_rng(0)
        return (self.make_sample(rng, number) for number in range(self.samples))

    def directory(self, layout: str) -> Path:
        """Writes the data on first use."""
        path = DATA / f"{self.name}-{self.samples}-{self.compression or 'raw'}-{layout}"
        if not path.exists():
            draft = path.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            _WRITERS[layout](self, str(draft))
            draft.rename(path)
            os.sync()
        return path


def _write_mds(workload, out):
    from streaming import MDSWriter

    with MDSWriter(
        out=out, columns=workload.columns, compression=workload.compression, size_limit=SHARD_BYTES
    ) as writer:
        for sample in workload.generate():
            writer.write(sample)


def _write_with_shmstream(workload, out, size_limit=SHARD_BYTES):
    from shmstream import MDSWriter

    with MDSWriter(out=out, columns=workload.columns, size_limit=size_limit) as writer:
        for sample in workload.generate():
            writer.write(sample)


def _write_chunks(samples, out, **options):
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(out, **options)
    for number, sample in enumerate(samples):
        writer[number] = sample
    writer.done()
    writer.merge()


def _write_litdata_arrow(workload, out):
    options = {"chunk_bytes": SHARD_BYTES, "compression": workload.compression}
    _write_chunks(workload.generate(), out, **options)


def _write_litdata(workload, out):
    """The layout that LitData writes where pyarrow is not installed."""
    with mock.patch("litdata.streaming.writer.is_arrow_footer_type", return_value=False):
        _write_litdata_arrow(workload, out)


def _write_litdata_tokens(workload, out):
    import torch
    from litdata import TokensLoader

    options = {"chunk_size": SHARD_BYTES // 4, "item_loader": TokensLoader()}
    if workload.compression:
        options |= {"compression": workload.compression, "compression_level": "chunk"}
    _write_chunks((torch.from_numpy(s["tokens"]) for s in workload.generate()), out, **options)


_WRITERS = {
    "mds": _write_mds,
    "mds-own": _write_with_shmstream,
    "mds-1mb": partial(_write_with_shmstream, size_limit="1mb"),
    "litdata": _write_litdata,
    "litdata-arrow": _write_litdata_arrow,
    "litdata-tokens": _write_litdata_tokens,
}

TOKENS = Workload("tokens", 160_000, 32, {"id": "int", "tokens": "ndarray:int32:2048"}, _tokens)
ROWS = Workload("rows", 2_000_000, 256, {"id": "int", "label": "int", "text": "str"}, _row)
BLOBS = Workload("blobs", 12_000, 64, {"id": "int", "data": "bytes"}, _blob)
RAGGED = Workload("ragged", 60_000, 32, {"id": "int", "x": "ndarray:float32"}, _ragged)
DOCUMENTS = Workload("documents", 480_000, 32, {"id": "int", "tokens": "ndarray:int32"}, _document)
WORKLOADS = [TOKENS, DOCUMENTS, ROWS, BLOBS, RAGGED, replace(TOKENS, has_transform=True)] + [
    replace(workload, compression="zstd", is_cold=is_cold)
    for workload in (TOKENS, ROWS)
    for is_cold in (True, False)
]

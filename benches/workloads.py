"""The benchmark's datasets. Each peer's own writer writes them; shmstream reads MosaicML's."""

import functools
import io
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

DATA = Path(os.environ.get("SHMSTREAM_BENCH_DIR", "/var/tmp/shmstream-bench"))
# JPEG files. The default is where Debian's mate-backgrounds puts its twelve.
PHOTOS = Path(os.environ.get("SHMSTREAM_BENCH_PHOTOS", "/usr/share/backgrounds/mate/nature"))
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


def _jpeg(image, number):
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return {"id": number, "image": file.getvalue()}


def _image(rng, number):
    import PIL.Image

    coarse = PIL.Image.fromarray(rng.integers(32, 224, size=(24, 32, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((500, 375))) + rng.integers(-12, 13, size=(375, 500, 1))
    return _jpeg(PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), number)


@functools.cache
def _photographs():
    import PIL.Image

    return [PIL.Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.jpg"))]


def _photo(rng, number, size=(500, 375)):
    photo = _photographs()[number % len(_photographs())]
    scale = rng.uniform(0.5, 1) * min(photo.width / size[0], photo.height / size[1])
    left, top = rng.random(2) * (np.array(photo.size) - scale * np.array(size))
    box = (left, top, left + scale * size[0], top + scale * size[1])
    return _jpeg(photo.resize(size, box=box), number)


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
    # Another format than MDS, which is held against its own library.
    format: str | None = None

    @property
    def has_images(self) -> bool:
        return "image" in self.columns

    @property
    def title(self) -> str:
        if self.format is not None:
            return f"{self.name}-in-{self.format}" + f"-{self.compression}" * bool(self.compression)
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


def linked_copies(workload, layout, shards):
    """A dataset whose shards are all links to one."""
    single = workload.directory(layout)
    path = single.with_name(f"{single.name}-x{shards}")
    if not (path / "index.json").exists():
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(single, path / "single")
        index = json.loads((single / "index.json").read_text())
        key = "shards" if layout.startswith("mds") else "chunks"
        (entry,), index[key] = index[key], []
        for number in range(shards):
            if layout.startswith("mds"):
                stored, name = entry["raw_data"]["basename"], f"shard.{number:05}.mds"
                index[key].append(entry | {"raw_data": entry["raw_data"] | {"basename": name}})
            else:
                stored, name = entry["filename"], f"chunk-0-{number}.bin"
                index[key].append(entry | {"filename": name})
            # Servers do not follow symbolic links, and a file can have only 65,000 hard ones.
            if shards < 65_000:
                (path / name).hardlink_to(path / "single" / stored)
            else:
                (path / name).symlink_to(f"single/{stored}")
        (path / "index.json").write_text(json.dumps(index))
    return path


def _write_mds(workload, out):
    from streaming import MDSWriter

    with MDSWriter(
        out=out, columns=workload.columns, compression=workload.compression, size_limit=SHARD_BYTES
    ) as writer:
        for sample in workload.generate():
            writer.write(sample)


def _write_with_shmstream(workload, out, size_limit=SHARD_BYTES, **options):
    from shmstream import MDSWriter

    with MDSWriter(out=out, columns=workload.columns, size_limit=size_limit, **options) as writer:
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
    samples = workload.generate()
    if workload.has_images:
        from litdata import Jpeg

        samples = (sample | {"image": Jpeg(bytes=sample["image"])} for sample in samples)
    _write_chunks(samples, out, **options)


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


def _files(workload, count=8):
    samples = workload.generate()
    for number in range(count):
        yield f"{number:02}", itertools.islice(samples, workload.samples // count)


def _write_parquet(workload, out):
    from datasets import Dataset

    for name, samples in _files(workload):
        Dataset.from_list(list(samples)).to_parquet(f"{out}/{name}.parquet")


def _write_large_parquet(workload, out):
    """In row groups of 1,000, without holding a file in memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name, samples in _files(workload):
        groups = (list(itertools.islice(samples, 1000)) for _ in itertools.count())
        tables = map(pa.Table.from_pylist, itertools.takewhile(bool, groups))
        first = next(tables)
        with pq.ParquetWriter(f"{out}/{name}.parquet", first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def _write_json_lines(workload, out):
    import gzip

    ending, opened = (
        (".gz", partial(gzip.open, compresslevel=6)) if workload.compression else ("", open)
    )
    for name, samples in _files(workload):
        with opened(f"{out}/{name}.jsonl{ending}", "wt") as file:
            file.writelines(json.dumps(s, default=np.ndarray.tolist) + "\n" for s in samples)


def _write_webdataset(workload, out):
    from webdataset import TarWriter

    fields = {"label": "cls", "text": "txt", "tokens": "npy"}
    for name, samples in _files(workload):
        with TarWriter(f"{out}/{name}.tar" + ".gz" * bool(workload.compression)) as writer:
            for sample in samples:
                members = {fields.get(key, key): value for key, value in sample.items()}
                writer.write(members | {"__key__": str(sample["id"])})


def _write_folder(workload, out):
    for name, samples in _files(workload):
        Path(out, name).mkdir()
        for sample in samples:
            Path(out, name, f"{sample['id']}.jpg").write_bytes(sample["image"])


_WRITERS = {
    "parquet": _write_parquet,
    "parquet-large": _write_large_parquet,
    "jsonl": _write_json_lines,
    "webdataset": _write_webdataset,
    "folder": _write_folder,
    "mds": _write_mds,
    "mds-own": _write_with_shmstream,
    "mds-hashed": partial(_write_with_shmstream, hashes=["xxh3_64"]),
    "mds-whole": partial(_write_with_shmstream, size_limit=None),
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
IMAGES = Workload("images", 8000, 64, {"id": "int", "image": "jpeg"}, _image)
WORKLOADS = [TOKENS, DOCUMENTS, ROWS, BLOBS, RAGGED, IMAGES, replace(TOKENS, has_transform=True)]
WORKLOADS += [
    replace(workload, compression="zstd", is_cold=is_cold)
    for workload in (TOKENS, ROWS)
    for is_cold in (True, False)
]
if PHOTOS.is_dir():
    large = partial(_photo, size=(1600, 1200))
    WORKLOADS.append(replace(IMAGES, name="photos", samples=4000, make_sample=_photo))
    WORKLOADS.append(replace(IMAGES, name="large-photos", samples=1024, make_sample=large))
WORKLOADS += [
    replace(workload, format=format, samples=samples, compression=compression, is_cold=True)
    for workload, format, samples, compression in [
        (ROWS, "parquet", 400_000, None),
        (TOKENS, "parquet", 40_000, None),
        (BLOBS, "parquet", 8000, None),
        (ROWS, "jsonl", 400_000, None),
        (ROWS, "jsonl", 400_000, "gz"),
        (TOKENS, "jsonl", 16_000, None),
        (ROWS, "webdataset", 40_000, None),
        (TOKENS, "webdataset", 24_000, "gz"),
        (BLOBS, "webdataset", 8000, None),
        (IMAGES, "folder", 4000, None),
    ]
]

"""`shmstream bench`: whether this node can feed its GPUs."""

import argparse
import functools
import itertools
import json
import math
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shmstream import _native
from shmstream._cluster import _launchers
from shmstream._util._progress import Progress
from shmstream.cli import data, text
from shmstream.errors import UsageError

if TYPE_CHECKING:
    from shmstream._loader._loader import StreamingDataLoader

# Far more than the CPU's caches hold.
_GENERATED_SAMPLES, _GENERATED_TOKENS = 32_768, 2048
_PATIENCE_SECONDS = 300
# Each rank's notes to the others: that it is ready, and its figures.
_READY, _DONE = 0xBE9C << 32, 0xBE9D << 32
_LIMITS = {
    "step": "the step: the data keeps up",
    "shards": "getting shards: reading, downloading or decompressing them",
    "gathering": "copying samples into batches, or reading them from disk",
    "images": "decoding images: more CPUs per rank would help",
    "copy": "the copy to the GPU",
    "python": "Python, which hands over the batches: larger ones would help",
    None: "nothing that is known: there was only one batch",
}
# Each figure's title, how it is shown, and how the ranks' make the node's.
_COLUMNS: dict[str, tuple[str, Any, Any]] = {
    "samples_per_second": ("samples/s", "{:,.0f}".format, sum),
    "gb_per_second": ("GB/s", "{:.2f}".format, sum),
    "first_batch_seconds": ("first batch", "{:.2f} s".format, max),
    "median_wait_ms": ("median wait", "{:.2f} ms".format, max),
    "p99_wait_ms": ("99% wait", "{:.2f} ms".format, max),
    "wait_share": ("waiting", "{:.1%}".format, max),
    "cpu_cores": ("CPUs", "{:.1f}".format, sum),
    "memory_bytes": ("memory", text.size, sum),
}


def bench(arguments: argparse.Namespace) -> int:
    rank, world_size, _ = _launchers.find_rank(is_reading=False)
    local_rank, local_ranks = _launchers.find_local_rank(), _launchers.count_local_ranks(world_size)
    loader = _loader(arguments, {"rank": rank, "world_size": world_size})
    reader = loader.dataset._core.joined_reader()
    _warm_up_device(loader)
    _exchange(reader, _READY, local_rank, local_ranks, "")
    figures = {"rank": rank, **_measure(loader, arguments, shows_progress=local_rank == 0)}
    ranks = _exchange(reader, _DONE, local_rank, local_ranks, figures)
    if local_rank == 0:
        total = {name: join(r[name] for r in ranks) for name, (_, _, join) in _COLUMNS.items()}
        total["limit"] = max(ranks, key=lambda each: each["wait_share"])["limit"]
        report = {"node": socket.gethostname(), "ranks": ranks, "total": total}
        print(json.dumps(report) if arguments.json else _table(report), flush=True)
    return 0


def _generated() -> Iterator[dict[str, Any]]:
    import numpy as np

    rng = np.random.default_rng(0)
    for number in range(_GENERATED_SAMPLES):
        yield {"id": number, "tokens": rng.integers(50_000, size=_GENERATED_TOKENS, dtype=np.int32)}


def _loader(arguments: argparse.Namespace, options: dict[str, Any]) -> "StreamingDataLoader":
    from shmstream import RandomResizedCrop, StreamingDataLoader, StreamingDataset
    from shmstream._convert._converting import EncodedDataset

    options |= {"shuffle": True, "epoch_size": math.inf}
    if arguments.source is None:
        dataset = StreamingDataset.from_generator(_generated, name="bench", **options)
    else:
        build = functools.partial(EncodedDataset, **data.dataset_options(arguments), **options)
        shards = build()._core.selected.shards
        columns = itertools.chain.from_iterable(shards.reader.schemas())
        names = [n for n, encoding in columns if _native.is_image_encoding(encoding)]
        names = [name for name in names if arguments.crop and name in (arguments.columns or names)]
        images = dict.fromkeys(names, RandomResizedCrop(arguments.crop, flip=0.5))
        dataset = build(images=images, ragged="pad")
    return StreamingDataLoader(dataset, arguments.batch_size, device=arguments.device)


def _warm_up_device(loader: "StreamingDataLoader") -> None:
    """Starting CUDA takes seconds, which are not the loader's."""
    from shmstream._loader._delivery import Delivery

    Delivery.choose(False, loader.device)


def _measure(
    loader: "StreamingDataLoader", arguments: argparse.Namespace, shows_progress: bool
) -> dict[str, Any]:
    import torch

    from shmstream._loader._delivery import own_gpu

    device, copying = loader.device, 0.0
    if device is not None and device.type == "cuda":
        gpu = own_gpu() if device.index is None else device.index

        # A copy that has only been queued has not fed anything.
        def await_copy(batch: Any) -> Any:
            nonlocal copying
            asked = time.perf_counter()
            torch.cuda.current_stream(gpu).synchronize()
            copying += time.perf_counter() - asked
            return batch

        loader.device_transform = await_copy
    batches = iter(loader)
    next(batches)
    started = time.monotonic()
    with Progress("shmstream: bench", "{} s".format) as progress:
        while (seconds := time.monotonic() - started) < arguments.seconds:
            if arguments.step_ms:
                time.sleep(arguments.step_ms / 1000)
            next(batches)
            if shows_progress:
                progress(round(seconds), math.ceil(arguments.seconds))
    stats = loader.stats()
    is_copying = stats["limit"] != "step" and copying > stats["wait_share"] * stats["seconds"] / 2
    return {**stats, "limit": "copy" if is_copying else stats["limit"]}


def _exchange(reader: _native.Reader, topic: int, own: int, count: int, value: Any) -> list[Any]:
    """What each of the node's ranks has to say. They need no process group for it."""
    if count == 1:
        return [value]
    reader.post_note(topic + own, json.dumps(value))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while None in (notes := [reader.read_note(topic + other) for other in range(count)]):
        if time.monotonic() > deadline:
            raise UsageError(
                f"local rank {notes.index(None)} of {count} has said nothing in "
                f"{_PATIENCE_SECONDS} s: `shmstream doctor` shows whether they are one job"
            )
        time.sleep(0.005)
    return [json.loads(note or "") for note in notes]


def _table(report: dict[str, Any]) -> str:
    rows = [["rank", *(title for title, _, _ in _COLUMNS.values())]]
    for figures in [*report["ranks"], report["total"] | {"rank": "node"}]:
        rows.append(
            [str(figures["rank"]), *(show(figures[n]) for n, (_, show, _) in _COLUMNS.items())]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    ranks = report["ranks"]
    threads = text.count(ranks[0]["threads"], "thread")
    title = f"{report['node']}: {text.count(len(ranks), 'rank')}, and {threads} for the first"
    return "\n".join([title, *lines, f"The limit is {_LIMITS[report['total']['limit']]}."])

"""LitData's `optimize`, writing MDS."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmstream import _arguments, _location, _peers
from shmstream._arguments import PathLike
from shmstream._part_workers import Part
from shmstream._parts import Work, write_in_parts
from shmstream._progress import Progress
from shmstream._structure import Structure
from shmstream.dataset import StreamingDataset
from shmstream.errors import ConfigError, SampleError
from shmstream.writer import MDSWriter

# More even out the load and lose less to an interruption, but each ends in a short shard.
_PARTS_PER_WORKER = {False: 4, True: 16}
_FAST_DEV_RUN_INPUTS = 10


def optimize(
    fn: Callable[[Any], Any],
    inputs: Any,
    output_dir: PathLike = "optimized_data",
    *,
    chunk_size: int | None = None,
    chunk_bytes: int | str | None = None,
    compression: str | None = None,
    num_workers: int | None = None,
    mode: str | None = None,
    use_checkpoint: bool = False,
    item_loader: Any = None,
    start_method: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    fast_dev_run: bool = False,
    verbose: bool = True,
    # LitData's
    input_dir: Any = None,
    weights: Any = None,
    align_chunking: bool = False,
    compression_level: Any = None,
    compression_batch_size: Any = None,
    num_downloaders: Any = None,
    num_uploaders: Any = None,
    reorder_files: bool = True,
    optimize_dns: Any = None,
    keep_data_ordered: Any = None,
    broadcast_paths: bool = False,
    queue: None = None,
    encryption: None = None,
    num_nodes: int | None = None,
    machine: None = None,
    reader: None = None,
    batch_size: None = None,
    key_fn: None = None,
) -> None:
    """Writes what `fn` returns or yields for each input as one dataset, in the inputs' order.

    A sample is a dict, a tuple, a list or a bare value, of arrays, tensors, numbers, strings,
    bytes, images and JSON lists. Every sample must be like the first. `None` is left out.

    Args:
        fn: Runs in worker processes.
        inputs: A list, or any map-style dataset.
        output_dir: An empty or missing directory, or a URL.
        chunk_size: The most samples in a shard. With an `item_loader` it has no effect.
        chunk_bytes: The most bytes in a shard before compression. By default, 64 MiB.
        compression: As for `MDSWriter`.
        num_workers: By default, one for each CPU.
        mode: "append" or "overwrite", for a directory that holds a dataset.
        use_checkpoint: Whether to go on from where a call with as many inputs was interrupted.
        item_loader: A `TokensLoader`, if the samples are runs of tokens.
        start_method: By default "fork", with which `fn` need not be picklable.
        storage_options: Credentials and settings for the URL.
        fast_dev_run: Whether to take only ten inputs.
        verbose: Whether to show progress.

    Of the other keywords, those that only tune LitData's internals have no effect, and the rest
    raise if they are set.
    """
    _peers.refuse(
        queue=queue,
        encryption=encryption,
        num_nodes=num_nodes not in (None, 1),
        machine=machine,
        reader=reader,
        batch_size=batch_size,
        key_fn=key_fn,
    )
    if not callable(fn):
        raise ConfigError(f"fn must be callable, not {_arguments.shown(fn)}")
    if not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__")):
        inputs = list(inputs)
    # Its `len` is one rank's.
    count = inputs.num_samples if isinstance(inputs, StreamingDataset) else len(inputs)
    if not count:
        raise ConfigError("there are no inputs")
    mode = mode and _arguments.choice("mode", mode, ("append", "overwrite"))
    workers = _arguments.optional_integer("num_workers", num_workers, 0, 4096)
    workers = len(os.sched_getaffinity(0)) if workers is None else workers
    limit = (
        None
        if _peers.tokens(item_loader)
        else _arguments.optional_integer("chunk_size", chunk_size, 1)
    )
    options: dict[str, Any] = {"compression": compression, "size_limit": chunk_bytes or "64mb"}
    MDSWriter._check_options(**options)
    work = Work(
        functools.partial(_write_part, fn, inputs, limit, options),
        min(count, _FAST_DEV_RUN_INPUTS) if fast_dev_run else count,
        max(workers, 1) * _PARTS_PER_WORKER[bool(use_checkpoint)],
        [getattr(fn, "__qualname__", type(fn).__name__), options, mode]
        if use_checkpoint and mode != "overwrite"
        else None,
    )
    out = _location.parse("output_dir", output_dir, storage_options)
    remedy = "pass mode='append' or mode='overwrite'"
    with Progress("shmstream: inputs") as progress:
        shown = progress if verbose else None
        write_in_parts(work, out, mode, remedy, workers, start_method or "fork", shown)


def _write_part(
    fn: Callable[[Any], Any],
    inputs: Any,
    limit: int | None,
    options: dict[str, Any],
    part: Part,
) -> None:
    def samples() -> Iterator[tuple[int, Any]]:
        for done, at in enumerate(part.items, 1):
            try:
                made = fn(inputs[at])
                for sample in made if inspect.isgenerator(made) else [made]:
                    if sample is not None:
                        yield at, sample
            except Exception as error:
                error.add_note(f"This happened for input {at}.")
                raise
            part.advance(done)

    rest = samples()
    first = list(itertools.islice(rest, 1))
    own = {"structure": Structure.of(first[0][1], keeps_objects=True).root} if first else None
    extra = part.agree(own)
    if extra is not None and extra.keys() != {"structure"}:
        raise ConfigError("optimize can append only to a dataset that it has written")
    structure = Structure(extra["structure"]) if extra else Structure.of(b"")
    with MDSWriter(columns=structure.encodings, out=part.place, exist_ok=True, **options) as writer:
        writer._extra = {"structure": structure.root}
        for number, (at, sample) in enumerate(itertools.chain(first, rest)):
            if limit and number and not number % limit:
                writer._end_shard()
            try:
                writer.write(structure.flatten(sample))
            except ValueError as error:
                raise SampleError(
                    f"a sample of input {at} is not like the dataset's first: {error}"
                ) from None

"""LitData's `optimize`, writing MDS."""

import functools
import inspect
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from shmstream._cluster import _cpus
from shmstream._columns._structure import Structure
from shmstream._columns._tokens import TokensLoader
from shmstream._convert._part_workers import Part
from shmstream._convert._parts import PartWriter, Work, write_in_parts
from shmstream._dataset import _sameness
from shmstream._dataset._dataset import StreamingDataset
from shmstream._integrations import _peers
from shmstream._storage._directory import parse_output
from shmstream._util import _arguments
from shmstream._util._arguments import PathLike
from shmstream._util._progress import Progress
from shmstream._writing._writer import MDSWriter
from shmstream.errors import ConfigError, SampleError

# More even out the load and lose less to an interruption, but each ends in a short shard.
_PARTS_PER_WORKER = {False: 4, True: 16}
_FAST_DEV_RUN_INPUTS = 10


class _ShardLimit(NamedTuple):
    most: int | None
    is_of_tokens: bool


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
    version: str | int | None = None,
    item_loader: Any = None,
    start_method: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    fast_dev_run: bool | int = False,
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
        inputs: A list, or any map-style dataset. Any other iterable is first read into a list.
        output_dir: An empty or missing directory, or a URL.
        chunk_size: The most samples in a shard. With a `TokensLoader`, the most tokens.
        chunk_bytes: The most bytes in a shard before compression. By default, 64 MiB.
        compression: As for `MDSWriter`.
        num_workers: By default, one for each CPU.
        mode: "append" or "overwrite", for a directory that holds a dataset.
        use_checkpoint: Whether to go on from where the same call was interrupted.
        version: With `use_checkpoint`, stands for `fn` and all that it and `inputs` read. It is
            required where shmstream cannot tell by itself whether those are the same.
        item_loader: A `TokensLoader`, if the samples are runs of tokens.
        start_method: By default "fork", with which `fn` need not be picklable.
        storage_options: Credentials and settings for the URL.
        fast_dev_run: Whether to take only ten inputs, or else how many.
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
    mode = None if mode is None else _arguments.choice("mode", mode, ("append", "overwrite"))
    methods = multiprocessing.get_all_start_methods()
    start_method = _arguments.choice("start_method", start_method or "fork", methods)
    workers = _arguments.optional_integer("num_workers", num_workers, 0, 4096)
    workers = _cpus.for_one_process() if workers is None else workers
    if (tokens := _peers.tokens(item_loader)) not in (None, TokensLoader()):
        raise ConfigError("block_size and dtype are for reading: give optimize a TokensLoader()")
    limit = _ShardLimit(_arguments.optional_integer("chunk_size", chunk_size, 1), bool(tokens))
    size_limit = _arguments.byte_count("chunk_bytes", chunk_bytes, 1, 2**32 - 1) or 1 << 26
    options: dict[str, Any] = {"compression": compression, "size_limit": size_limit}
    MDSWriter._check_options(**options)
    most = _arguments.integer("fast_dev_run", fast_dev_run or 0, 0)
    version = _sameness.version(version)
    if version is not None and not use_checkpoint:
        raise ConfigError("version goes with use_checkpoint=True")
    out = parse_output("output_dir", output_dir, storage_options)
    indexed, count = _indexed(inputs)
    if not count:
        raise ConfigError("there are no inputs")
    work = Work(
        functools.partial(_write_part, fn, indexed, limit, options),
        min(count, _FAST_DEV_RUN_INPUTS if fast_dev_run is True else most or count),
        max(workers, 1) * _PARTS_PER_WORKER[bool(use_checkpoint)],
        [_call_digest(fn, indexed, version), options, limit] if use_checkpoint else None,
        [fn, inputs, indexed],
    )
    remedy = "pass mode='append' or mode='overwrite'"
    with Progress("shmstream: inputs") as progress:
        shown = progress if verbose else None
        write_in_parts(work, out, mode, remedy, workers, start_method, shown)


def _indexed(inputs: Any) -> tuple[Any, int]:
    """Something that gives each input by its number, and how many there are."""
    if isinstance(inputs, StreamingDataset):
        if setting := _setting_of_passes(inputs):
            raise ConfigError(
                f"optimize takes each of a dataset's stored samples once, by its id, so {setting} "
                "would have no effect: omit that, or pass list(dataset) to write one pass"
            )
        # Its `len` is one rank's.
        return inputs, inputs.num_samples
    is_indexed = hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__")
    if isinstance(inputs, str | bytes) or not (is_indexed or hasattr(inputs, "__iter__")):
        raise ConfigError(f"inputs must be a list or a dataset, not {type(inputs).__name__}")
    if not is_indexed or isinstance(inputs, IterableDataset):
        inputs = list(iter(inputs))
    return inputs, len(inputs)


def _setting_of_passes(dataset: StreamingDataset) -> str | None:
    """One that changes what a pass gives, but not what an id does."""
    source, settings = dataset._core.selected, dataset._core.settings
    if source.shards.request.grouping is not None:
        return "its pack, max_tokens or TokensLoader"
    if list(settings.counts) != list(source.sizes):
        return "its weights, epoch_size or subsample"
    if settings.shuffle:
        return "its shuffle"
    return "its __iter__" if dataset._overrides("__iter__") else None


def _call_digest(fn: Callable[[Any], Any], inputs: Any, version: str | None) -> list[Any]:
    if version is not None:
        return [version, _sameness.likeness(inputs)]
    return [_sameness.certain_digest([fn, inputs], "use_checkpoint"), sys.implementation.cache_tag]


def _write_part(
    fn: Callable[[Any], Any],
    inputs: Any,
    limit: _ShardLimit,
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
    columns, in_shard = structure.encodings, 0
    with PartWriter(columns=columns, out=part.place, exist_ok=True, **options) as writer:
        writer._extra = {"structure": structure.root}
        for at, sample in itertools.chain(first, rest):
            try:
                flat = structure.flatten(sample)
                if limit.most:
                    size = _tokens_in(flat) if limit.is_of_tokens else 1
                    if (in_shard := in_shard + size) > limit.most:
                        writer._end_shard()
                        in_shard = size
                writer.write(flat)
            except ValueError as error:
                raise SampleError(
                    f"a sample of input {at} is not like the dataset's first: {error}"
                ) from None


def _tokens_in(flat: Mapping[str, Any]) -> int:
    arrays = (v for v in flat.values() if isinstance(v, list) or getattr(v, "ndim", 0) > 0)
    return max(map(len, arrays), default=1)

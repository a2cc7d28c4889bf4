"""Each loader in each of its modes, shuffling unless its name says otherwise."""

import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from workloads import SEQUENCE_LEN, Workload


@dataclass(frozen=True)
class Contender:
    library: str
    mode: str
    layout: str
    # Takes the workload and a directory of its data.
    make_loader: Callable

    @property
    def title(self) -> str:
        return f"{self.library}-{self.mode}"


def _unchanged(sample):
    return sample


@cache
def _augmentation():
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def _augment(sample):
    """Its image is a tensor, Pillow's, or a file's bytes."""
    import PIL.Image

    image = sample["image"]
    image = PIL.Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
    return sample | {"image": _augmentation()(image)}


def _augment_all(samples):
    return torch.utils.data.default_collate(list(map(_augment, samples)))


def _pad(samples):
    arrays = [torch.as_tensor(sample["x"]) for sample in samples]
    ids, lengths = torch.tensor([s["id"] for s in samples]), torch.tensor(list(map(len, arrays)))
    return {"id": ids, "x": pad_sequence(arrays, batch_first=True), "x_lengths": lengths}


def _collate_fn(workload):
    if workload.has_images:
        return _augment_all
    return _pad if workload.name == "ragged" else None


def native(workload, path, **options):
    from shmstream import RandomResizedCrop, StreamingDataLoader, StreamingDataset

    if workload.has_images:
        options["images"] = {"image": RandomResizedCrop(224, flip=0.5)}
    if workload.name == "ragged":
        options["ragged"] = "pad"
    if workload.has_transform:
        options["transform"] = _unchanged
    dataset = StreamingDataset(path, shuffle=True, **options)
    if "max_tokens" in options:
        return StreamingDataLoader(dataset)
    return StreamingDataLoader(dataset, workload.batch_size, num_workers=2)


def _persistent(workload, path, is_per_batch):
    from shmstream import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(path, shuffle=True, transform=None if is_per_batch else _unchanged)
    options = {"persistent_workers": True, "batch_transform": _unchanged if is_per_batch else None}
    return StreamingDataLoader(dataset, workload.batch_size, num_workers=2, **options)


def _mixture(workload, path):
    """Four weighted streams, which all read the one directory."""
    from shmstream import Stream, StreamingDataLoader, StreamingDataset

    streams = [Stream(local=path, proportion=weight) for weight in (0.8, 0.07, 0.07, 0.07)]
    dataset = StreamingDataset(streams=streams, shuffle=True, epoch_size=workload.samples)
    return StreamingDataLoader(dataset, batch_size=workload.batch_size)


def _stock(workload, path):
    from shmstream import StreamingDataset

    dataset = StreamingDataset(path, shuffle=True)
    return DataLoader(dataset, workload.batch_size, collate_fn=_collate_fn(workload))


def _mosaic(workload, path, workers):
    from streaming import StreamingDataset

    where = {"remote" if "://" in path else "local": path}
    dataset = StreamingDataset(**where, shuffle=True, batch_size=workload.batch_size)
    return DataLoader(
        dataset, workload.batch_size, num_workers=workers, collate_fn=_collate_fn(workload)
    )


def _litdata(workload, path, is_tokens, batch_decode="auto", **options):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    item_loader = TokensLoader(block_size=SEQUENCE_LEN) if is_tokens else None
    dataset = StreamingDataset(
        path,
        shuffle=True,
        item_loader=item_loader,
        batch_decode=batch_decode,
        transform=_unchanged if workload.has_transform else None,
    )
    return StreamingDataLoader(
        dataset, batch_size=workload.batch_size, collate_fn=_collate_fn(workload), **options
    )


def _native_on_token_chunks(workload, path):
    from shmstream import TokensLoader

    return native(workload, path, item_loader=TokensLoader(SEQUENCE_LEN))


@dataclass
class _Again:
    start: Callable

    def __iter__(self):
        return self.start()


def _hugging_face(workload, path, workers, form, shuffles=True):
    """With no `workers`, it makes the batches itself."""
    import datasets

    files = sorted(map(str, Path(path).iterdir()))
    builder = workload.format.replace("jsonl", "json")
    dataset = datasets.load_dataset(builder, data_files=files, split="train", streaming=True)
    dataset = (dataset.shuffle(seed=0) if shuffles else dataset).with_format(form)
    if workers is None:
        return _Again(partial(dataset.iter, workload.batch_size))
    return DataLoader(dataset, workload.batch_size, num_workers=workers)


def _webdataset(workload, path, workers):
    import webdataset

    files = sorted(map(str, Path(path).iterdir()))
    dataset = webdataset.WebDataset(files, shardshuffle=len(files)).shuffle(1000).decode()
    return DataLoader(dataset, workload.batch_size, num_workers=workers)


def _image_folder(workload, path, workers):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(path, _augmentation())
    return DataLoader(dataset, workload.batch_size, shuffle=True, num_workers=workers)


def _own_library(workload):
    layout = workload.format
    if layout in ("webdataset", "folder"):
        library, make = (
            ("webdataset", _webdataset)
            if layout == "webdataset"
            else ("torchvision", _image_folder)
        )
        return [
            Contender(library, f"{n}-workers", layout, partial(make, workers=n)) for n in (0, 2)
        ]
    modes = {"iter": (None, None), "iter-numpy": (None, "numpy"), "2-workers-numpy": (2, "numpy")}
    unshuffled = partial(_hugging_face, workers=None, form="numpy", shuffles=False)
    return [Contender("unshuffled", "datasets", layout, unshuffled)] + [
        Contender("datasets", mode, layout, partial(_hugging_face, workers=workers, form=form))
        for mode, (workers, form) in modes.items()
    ]


class _FreeSamples(IterableDataset):
    """Samples that cost nothing, which leaves only what a stock DataLoader costs."""

    def __init__(self, workload):
        self._samples = list(itertools.islice(workload.generate(), workload.batch_size))
        self._count = workload.samples

    def __iter__(self):
        return itertools.islice(itertools.cycle(self._samples), self._count)


def _free(workload, _path):
    return DataLoader(_FreeSamples(workload), workload.batch_size, collate_fn=_collate_fn(workload))


_PROCESSES = {"num_workers": 2}
_LITDATA_MODES = {
    "0-workers": {},
    "2-workers": _PROCESSES | {"ipc_backend": "shm"},
    "2-workers-iceoryx2": _PROCESSES | {"ipc_backend": "iceoryx2", "iceoryx2_zero_copy": True},
    "2-threads": {"num_workers": 2, "backend": "thread"},
}


def contenders(workload: Workload) -> list[Contender]:
    if workload.format is not None:
        return [Contender("shmstream", "native", workload.format, native), *_own_library(workload)]
    if workload.has_images:
        return [
            Contender("shmstream", "native", "mds", native),
            *(
                Contender("mosaic", f"{n}-workers", "mds", partial(_mosaic, workers=n))
                for n in (0, 2)
            ),
            *(
                Contender("litdata", mode, "litdata", partial(_litdata, is_tokens=False, **options))
                for mode, options in _LITDATA_MODES.items()
            ),
        ]
    if workload.name == "documents":
        modes = {"packed": {"pack": SEQUENCE_LEN}, "budget": {"max_tokens": 32 * SEQUENCE_LEN}}
        return [
            Contender("shmstream", n, "mds-own", partial(native, **o)) for n, o in modes.items()
        ]
    found = [
        Contender("shmstream", "native", "mds", native),
        Contender("shmstream", "stock", "mds", _stock),
    ]
    if workload.is_cold:
        found.append(Contender("shmstream", "spilling", "mds", partial(native, shm_limit="64mb")))
    for suffix in ("", "-tokens" if workload.name == "tokens" else "-arrow"):
        make = _native_on_token_chunks if suffix == "-tokens" else native
        found.append(Contender("shmstream", "on-litdata" + suffix, "litdata" + suffix, make))
        for mode, options in _LITDATA_MODES.items():
            make = partial(_litdata, is_tokens=suffix == "-tokens", **options)
            found.append(Contender("litdata", mode + suffix, "litdata" + suffix, make))
    for batch_decode in (0, "all"):
        make = partial(_litdata, is_tokens=False, batch_decode=batch_decode)
        found.append(Contender("litdata", f"0-workers-decode-{batch_decode}", "litdata", make))
    for workers in (0, 2):
        make = partial(_mosaic, workers=workers)
        found.append(Contender("mosaic", f"{workers}-workers", "mds", make))
    if workload.has_transform:
        modes = {"persistent": False, "per-batch": True}
        own = [
            Contender("shmstream", n, "mds", partial(_persistent, is_per_batch=b))
            for n, b in modes.items()
        ]
        return own + [each for each in found if each.mode.startswith(("native", "2-workers"))]
    if workload.compression is None:
        if workload.name != "ragged":
            found.insert(1, Contender("shmstream", "mixture", "mds", _mixture))
        found.append(Contender("free", "stock", "mds", _free))
    return found

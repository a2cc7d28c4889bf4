"""A dataset never gives samples of two versions of its files."""

import contextlib
import io
import json
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from support import ids, write, write_numbered
from torch.utils.data import DataLoader

from shmstream import ShmStreamError, StreamingDataLoader, StreamingDataset, TokensLoader
from shmstream.errors import UsageError

FILES, PER_FILE = 8, 250
COUNT = FILES * PER_FILE
# The first number of the second version, whose files have the same names and sizes.
OLD, NEW = 10_000, 20_000


def mds(**options):
    def fill(directory, numbers):
        samples = ({"n": n} for n in numbers.ravel().tolist())
        write(directory, {"n": "int"}, samples, size_limit=12 * PER_FILE + 300, **options)

    return fill, {}, lambda sample: int(sample["n"])


def tokens(directory, numbers):
    for at, part in enumerate(numbers):
        part.astype(np.uint16).tofile(directory / f"{at}.bin")


def tars(directory, numbers):
    for at, part in enumerate(numbers):
        with tarfile.open(directory / f"{at}.tar", "w") as archive:
            for key, number in enumerate(part):
                info = tarfile.TarInfo(f"{key}.cls")
                info.size = 5
                archive.addfile(info, io.BytesIO(b"%d" % number))


def lines(directory, numbers):
    for at, part in enumerate(numbers.tolist()):
        (directory / f"{at}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in part))


def folder(directory, numbers):
    for at, number in enumerate(numbers.ravel()):
        (directory / f"{at:04}.txt").write_text(str(number))


FORMATS = {
    "mds": mds(),
    "mds without hashes": mds(hashes=[]),
    "snappy without hashes": mds(hashes=[], compression="snappy"),
    "tokens": (
        tokens,
        {"item_loader": TokensLoader(1, "uint16")},
        lambda row: int(row["tokens"][0]),
    ),
    "tars": (tars, {}, lambda sample: int(sample["cls"])),
    "lines": (lines, {}, lambda sample: int(sample["n"])),
    "folder": (folder, {"format": "files"}, lambda sample: int(sample["data"])),
}


def rename_over(old, new):
    for path in new.iterdir():
        path.replace(old / path.name)


def write_again(old, new):
    for path in new.iterdir():
        (old / path.name).unlink()
        shutil.copy(path, old)


def overwrite(old, new):
    """Leaves the index, and the end of each file, where a reader would notice a cut."""
    for path in new.iterdir():
        if path.name != "index.json":
            content = path.read_bytes()
            with (old / path.name).open("r+b") as file:
                file.write(content if len(content) < 100 else content[:-16])


def swap_directories(old, new):
    old.rename(old.with_name("retired"))
    new.rename(old)


CHANGES = [rename_over, write_again, overwrite, swap_directories]


@pytest.fixture(scope="module", params=FORMATS)
def originals(request, tmp_path_factory):
    fill, options, number_of = FORMATS[request.param]
    root = tmp_path_factory.mktemp("versions")
    for first in (OLD, NEW):
        (root / str(first)).mkdir()
        fill(root / str(first), np.arange(first, first + COUNT).reshape(FILES, PER_FILE))
    # So that only the inode tells a file that was renamed over from the old one.
    for path in root.glob("*/*"):
        os.utime(path, (1e9, 1e9))
    return root, options, number_of


@pytest.fixture
def versions(originals, tmp_path):
    """A dataset of the old version, what gives a sample's number, and both directories."""
    root, options, number_of = originals
    old, new = (shutil.copytree(root / str(n), tmp_path / str(n)) for n in (OLD, NEW))
    if "format" in options:
        # A folder's files are known by their sizes and times alone.
        for path in new.iterdir():
            path.touch()
    return StreamingDataset(old, **options), number_of, old, new


def check_all_old(samples, number_of, first=0):
    """Until an error, if there is one."""
    numbers = []
    with contextlib.suppress(ShmStreamError):
        numbers.extend(map(number_of, samples))
        assert len(numbers) == COUNT - first
    assert numbers == list(range(OLD + first, OLD + first + len(numbers)))


@pytest.mark.parametrize("change", CHANGES)
def test_in_the_middle_of_a_pass(versions, change):
    dataset, number_of, old, new = versions
    batches = iter(StreamingDataLoader(dataset, 10, collate_fn=list))
    assert number_of(next(batches)[0]) == OLD
    change(old, new)
    check_all_old((sample for batch in batches for sample in batch), number_of, first=10)


@pytest.mark.parametrize("change", CHANGES)
def test_between_two_lookups(versions, change):
    dataset, number_of, old, new = versions
    assert number_of(dataset[0]) == OLD
    copy = pickle.dumps(dataset)
    change(old, new)
    # In the shard that is open, and in one that is not.
    for at in (1, COUNT - 100):
        with contextlib.suppress(ShmStreamError):
            assert number_of(dataset[at]) == OLD + at
    if change is overwrite:
        with pytest.raises(ShmStreamError):
            pickle.loads(copy)[COUNT - 100]


@pytest.mark.parametrize("hashes", [None, []])
def test_workers_that_start_after_the_change_raise(tmp_path, hashes):
    options = {} if hashes is None else {"hashes": hashes}
    old = write_numbered(tmp_path / "old", 4000, 400, **options)
    new = write_numbered(tmp_path / "new", 4000, 400, first=5000, **options)
    dataset = StreamingDataset(old)
    swap_directories(old / "7", new / "7")
    seen = []
    with pytest.raises(ShmStreamError, match=r"7/shard\.00000\.mds"):
        seen.extend(n for batch in DataLoader(dataset, 50, num_workers=2) for n in ids([batch]))
    assert seen == list(range(len(seen))) != []


def test_a_shard_that_is_opened_again_is_held_to_its_first_version(tmp_path):
    # More shards than a process keeps mapped.
    samples = ({"n": n} for n in range(2100))
    directory = write(tmp_path / "d", {"n": "int"}, samples, size_limit=1, hashes=[])
    dataset = StreamingDataset(directory)
    assert [dataset[n]["n"] for n in range(2100)] == list(range(2100))
    shutil.copyfile(directory / "shard.00001.mds", directory / "shard.00000.mds")
    with pytest.raises(UsageError, match=r"shard\.00000\.mds has changed"):
        dataset[0]


def test_new_modes_and_links_are_no_change(versions):
    dataset, number_of, old, _ = versions
    samples = iter(dataset)
    numbers = [number_of(next(samples))]
    for path in list(old.iterdir()):
        path.chmod(0o400)
        os.link(path, old.parent / path.name)
    assert [*numbers, *map(number_of, samples)] == list(range(OLD, OLD + COUNT))
    assert number_of(dataset[5]) == OLD + 5


@pytest.mark.parametrize("change", [rename_over, write_again])
def test_a_hash_vouches_for_a_shard_that_is_written_again_as_it_was(tmp_path, change):
    old, same = (write_numbered(tmp_path / name, 3000, 1000) for name in "ab")
    batches = iter(StreamingDataLoader(StreamingDataset(old), 5))
    first = next(batches)
    for part in "12":
        change(old / part, same / part)
    assert ids([first, *batches]) == list(range(3000))

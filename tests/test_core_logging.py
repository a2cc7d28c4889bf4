"""What the core logs of the files that it opens, and of a pass that is slow."""

import json
import logging
import pickle

import pytest
from support import ids, picture

from shmstream import StreamingDataLoader, StreamingDataset

# In a process of its own, because the core does not repeat a warning at once.
READER = """
    import json, logging, sys
    from shmstream import StreamingDataLoader, StreamingDataset

    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
    dataset = StreamingDataset(sys.argv[1], **json.loads(sys.argv[2]))
    print(sum(len(batch["id"]) for batch in StreamingDataLoader(dataset, 10)))
"""


@pytest.fixture
def opened(caplog):
    """Gives the lines so far that tell of an opened stream."""
    caplog.set_level(logging.INFO, "shmstream")
    return lambda: [line for line in caplog.messages if line.startswith("opened ")]


def test_a_stream_is_told_once_and_not_by_copies(plain, opened):
    copy = pickle.loads(pickle.dumps(StreamingDataset(plain)))
    assert len(ids(StreamingDataLoader(copy, 8))) == 103
    assert opened() == [f"opened {plain}: format mds, no split, 21 files, 103 samples"]


def test_only_the_files_of_the_split_are_counted(tmp_path, opened):
    for name in ["train-0", "train-1", "test-0"]:
        (tmp_path / f"{name}.jsonl").write_text('{"id": 1}\n' * 3)
    StreamingDataset(tmp_path, split="train")
    assert opened() == [f'opened {tmp_path}: format jsonl, split "train", 2 files, 6 samples']


def test_each_file_of_an_image_folder_is_counted(tmp_path, opened):
    for number in range(5):
        (directory := tmp_path / "d" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.jpg").write_bytes(picture(number))
    StreamingDataset(tmp_path / "d")
    assert opened()[0].endswith("no split, 5 files, 5 samples")


def test_a_fall_to_private_memory_is_told_once_with_its_remedy(run, packed):
    assert run(READER, packed, "{}").splitlines() == ["4000"]
    warning, count = run(
        READER, packed, json.dumps({"shm_limit": 0, "cache_limit": 0})
    ).splitlines()
    assert warning.startswith(f"WARNING there is no room for {packed}/")
    assert warning.endswith("raise shm_limit or cache_limit")
    assert count == "4000"


def test_a_long_wait_names_the_file_and_who_works_on_it(start, store, upload):
    """It takes the 30 s after which the core warns."""

    def trickle(request, answer):
        if request.is_shard_read:
            answer.pause = 0.5

    url = upload(200, 200, width=256)
    store.meddle = trickle
    readers = [start(READER, url, "{}", PYTHONUNBUFFERED="1") for _ in range(2)]
    warnings = sorted(reader.stdout.readline() for reader in readers)
    assert all(line.startswith("WARNING the next batch has not come for ") for line in warnings)
    assert all(f" s: {url}/" in line for line in warnings)
    assert [line.partition(".mds ")[2] for line in warnings] == [
        "is being downloaded\n",
        "is being downloaded or decoded by another process\n",
    ]

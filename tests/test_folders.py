"""Folders of files, against torchvision's `ImageFolder`."""

import numpy as np
import pytest
from support import check_reads_as, picture
from torchvision.datasets import ImageFolder

from shmstream import Stream, StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, CorruptDataError, StorageError


def filled(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def test_classes_order_and_pixels_are_torchvisions(tmp_path):
    names = ["cat/z.jpg", "cat/a/b.JPEG", "cat/a-b/_c.jpg", "cat-2/test.jpg", "Dog/train.jpg"]
    files = {
        name: picture(n) for n, name in enumerate([*names, *(f"_x/{n}.jpg" for n in range(70))])
    }
    files |= {
        "cat/grey.png": picture(0, mode="L", format="PNG"),
        "cat/notes.txt": b"",
        "logo.png": b"",
    }
    theirs = ImageFolder(root := filled(tmp_path / "d", files))
    filled(root, {"cat/._z.jpg": b"\0", ".ipynb_checkpoints/a.jpg": b"", "__MACOSX/cat/z.jpg": b""})
    expected = [{"image": image, "label": label} for image, label in theirs]
    dataset = check_reads_as(expected, root, columns=["image", "label"])
    assert (dataset.classes, dataset.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert [str(root / s["path"]) for s in StreamingDataset(root)] == [p for p, _ in theirs.samples]


def test_any_files(tmp_path):
    root = filled(tmp_path / "d", {"b.wav": b"2" * 9000, "a": b""})
    check_reads_as(
        [{"data": b"", "path": "a"}, {"data": b"2" * 9000, "path": "b.wav"}], root, format="files"
    )


def test_the_shuffle_mixes_sorted_classes(tmp_path):
    root = filled(tmp_path / "d", {f"{c:03}/{n}": b"x" for c in range(200) for n in range(64)})
    dataset = StreamingDataset(root, format="files", shuffle=True, columns=["label"])
    classes = [len(set(batch["label"].tolist())) for batch in StreamingDataLoader(dataset, 64)]
    # A uniform shuffle gives 55.
    assert np.mean(classes) > 52
    assert min(classes) > 40


def test_labels_mean_one_thing(tmp_path):
    names = ["train/cat/0.jpg", "train/train/0.jpg", "test/dog/0.jpg", "test/train/0.jpg"]
    root = filled(tmp_path / "d/data", dict.fromkeys(names, picture(0)))
    dataset = StreamingDataset(tmp_path / "d", split="train")
    assert (dataset.classes, [sample["label"] for sample in dataset]) == (["cat", "train"], [0, 1])
    streams = [Stream(local=root, split=split) for split in ("train", "test")]
    with pytest.raises(ConfigError, match="different classes"):
        StreamingDataset(streams=streams)
    assert len(StreamingDataset(streams=streams, columns=["image", "path"])) == 4
    (root / "train/dog").mkdir()
    with pytest.raises(ConfigError, match="train/dog: this class has no files"):
        StreamingDataset(root / "train")
    assert len(StreamingDataset(root / "train/**")) == 2


def test_mistakes_are_named(tmp_path):
    root = filled(
        tmp_path / "d", {"train/a/0.jpg": picture(0), "train/a/1.jpg": b"no", "val/a/0.jpg": b""}
    )
    with pytest.raises(ConfigError, match="split="):
        StreamingDataset(root)
    with pytest.raises(CorruptDataError, match=r"train/a/1.jpg: column .image. does not decode"):
        list(StreamingDataset(root, split="train"))
    (root / "train/b").symlink_to("/nowhere/mounted")
    with pytest.raises(StorageError, match="train/b"):
        StreamingDataset(root, split="train")

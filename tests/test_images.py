"""The native image path, against Pillow and torchvision."""

import io
import itertools
import random
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import assert_same, picture, rank_loaders, write
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from shmstream import (
    CenterCrop,
    CombinedStreamingDataset,
    Normalize,
    RandomResizedCrop,
    Resize,
    StreamingDataLoader,
    StreamingDataset,
)
from shmstream.errors import ConfigError, CorruptDataError

SIZE = (203, 151)
FILES = {
    "4:2:0": picture(0, SIZE),
    "4:2:2": picture(1, SIZE, subsampling=1),
    "4:4:4 with restarts": picture(2, SIZE, subsampling=0, restart_marker_blocks=3),
    "progressive": picture(3, SIZE, progressive=True),
    "grey": picture(4, SIZE, "L"),
    "grey progressive": picture(4, SIZE, "L", progressive=True),
    "cmyk": picture(5, SIZE, "CMYK"),
    "rgb": picture(5, SIZE, keep_rgb=True),
    "trailing bytes": picture(6, SIZE) + b"\xff\xda junk",
    "stray bytes": picture(6, SIZE).replace(b"\xff\xda", b"\0\0\xff\xda", 1),
    "tall": picture(7, SIZE[::-1]),
    "tiny": picture(8, (1, 1)),
    "large": picture(9, (1501, 1103)),
    "large grey": picture(9, (700, 701), "L"),
    "large progressive": picture(9, (700, 501), progressive=True),
    "large cmyk": picture(9, (700, 501), "CMYK"),
    **{
        f"png {mode}": picture(10, SIZE, mode, "PNG")
        for mode in ("RGB", "RGBA", "L", "LA", "P", "1")
    },
    **{format: picture(11, SIZE, format=format) for format in ("WEBP", "BMP", "PPM")},
}


def stored(directory, files):
    rows = ({"id": n, "image": file} for n, file in enumerate(files))
    return write(directory / "d", {"id": "int", "image": "jpeg"}, rows)


def check_close(found, image, name):
    """The tolerance that the docs state."""
    difference = abs(np.asarray(found).astype(int) - np.asarray(image).transpose(2, 0, 1))
    assert difference.mean() < 1, name
    assert difference.max() <= 12, name


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (CenterCrop(56, resize=64), [transforms.Resize(64), transforms.CenterCrop(56)]),
        (CenterCrop((40, 61)), [transforms.Resize(61), transforms.CenterCrop((40, 61))]),
        (
            Resize((50, 300), flip=1),
            [transforms.Resize((50, 300)), transforms.RandomHorizontalFlip(1)],
        ),
        (
            RandomResizedCrop(60, scale=(9, 9), ratio=(1, 1)),
            [transforms.RandomResizedCrop(60, (9, 9), (1, 1))],
        ),
    ],
)
def test_every_kind_of_file_agrees_with_torchvision(tmp_path, ours, theirs):
    dataset = StreamingDataset(stored(tmp_path, FILES.values()), images={"image": ours})
    (batch,) = StreamingDataLoader(dataset, len(FILES))
    assert_same(batch, next(iter(DataLoader(dataset, len(FILES)))))
    assert batch["image"].dtype == torch.uint8
    for (name, file), found in zip(FILES.items(), batch["image"], strict=True):
        check_close(
            found, transforms.Compose(theirs)(PIL.Image.open(io.BytesIO(file)).convert("RGB")), name
        )


def test_random_crops_are_distributed_as_torchvisions(tmp_path):
    rows, columns = np.mgrid[:180, :250]
    image = PIL.Image.fromarray(np.stack([rows, columns, rows], 2).astype(np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    options = {"images": {"image": RandomResizedCrop(32, flip=0.3)}, "epoch_size": 2000}
    ours = torch.cat(
        [
            b["image"]
            for b in StreamingDataLoader(
                StreamingDataset(stored(tmp_path, [file.getvalue()]), **options), 100
            )
        ]
    )
    torch.manual_seed(0)
    steps = [
        transforms.RandomResizedCrop(32),
        transforms.RandomHorizontalFlip(0.3),
        transforms.PILToTensor(),
    ]
    theirs = torch.stack([transforms.Compose(steps)(image) for _ in range(2000)])
    # The corners say where each crop was.
    corners = [crops[:, :2, ::31, ::31].flatten(1).float() for crops in (ours, theirs)]
    assert (corners[0].mean(0) - corners[1].mean(0)).abs().max() < 6
    assert (corners[0].std(0) - corners[1].std(0)).abs().max() < 4
    assert 0.26 < (ours[:, 1, 0, 0] > ours[:, 1, 0, -1]).float().mean() < 0.34


def test_a_random_crop_of_a_jpeg_is_that_of_its_pixels(tmp_path):
    def as_png(file):
        PIL.Image.open(io.BytesIO(file)).save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    files = [FILES[name] for name in ("4:2:0", "progressive", "grey", "large progressive")] * 5
    columns = dict.fromkeys(["jpeg", "png"], "bytes")
    path = write(tmp_path / "d", columns, ({"jpeg": file, "png": as_png(file)} for file in files))
    dataset = StreamingDataset(path, images=dict.fromkeys(columns, RandomResizedCrop(48)))
    for number, sample in enumerate(dataset):
        check_close(sample["jpeg"], sample["png"].transpose(1, 2, 0), number)


class Overriding(StreamingDataset):
    def get_item(self, sample_id):
        return super().get_item(sample_id)


def test_randomness_depends_only_on_seed_epoch_and_position(tmp_path):
    path = stored(tmp_path, [picture(0)] * 24)

    def make(kind=StreamingDataset, **options):
        return kind(path, shuffle=True, images={"image": RandomResizedCrop(8, flip=0.5)}, **options)

    def crops(*loaders):
        batches = list(itertools.chain(*loaders))
        return {
            int(n): bytes(x.numpy())
            for b in batches
            for n, x in zip(b["id"], b["image"], strict=True)
        }

    loader = StreamingDataLoader(make(), 4)
    first, second = crops(loader), crops(loader)
    assert (
        len(
            {
                *first.values(),
                *second.values(),
                *crops(DataLoader(make(shuffle_seed=1), 4)).values(),
            }
        )
        > 68
    )
    assert (
        crops(DataLoader(make(), 4, num_workers=2))
        == crops(DataLoader(make(Overriding), 4))
        == first
    )
    assert crops(DataLoader(CombinedStreamingDataset([make(Overriding)], seed=9176), 4)) == first
    loader.set_epoch(1)
    assert (
        crops(itertools.islice(loader, 2)) | crops(*rank_loaders(make, 2, 2, loader.state_dict()))
        == second
    )
    random.seed(0)
    assert len({make()[0]["image"].tobytes() for _ in range(9)}) > 6


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_counts_where_the_format_heeds_it(tmp_path, format):
    (exif := PIL.Image.Exif())[274] = 6
    file = picture(0, SIZE, format=format, exif=exif)
    metadata = {"huggingface": '{"info": {"features": {"image": {"_type": "Image"}}}}'}
    pq.write_table(
        pa.table({"image": [{"bytes": file}]}, metadata=metadata), tmp_path / "a.parquet"
    )
    for source in (tmp_path / "a.parquet", stored(tmp_path, [file])):
        found = StreamingDataset(source, images={"image": Resize(32)})[0]["image"]
        check_close(
            found, transforms.Resize((32, 32))(StreamingDataset(source)[0]["image"]), source
        )


def claiming(file, marker, offset, size):
    at = file.index(marker) + offset
    return file[:at] + size + file[at + len(size) :]


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "not a JPEG"),
        (picture(0, format="GIF"), "not a JPEG"),
        (FILES["4:2:0"][:-300], "cut short"),
        (FILES["progressive"][:-300], "cut short"),
        (FILES["large"][:-300], "cut short"),
        (FILES["png RGB"][:-300], ""),
        (claiming(FILES["grey"], b"\xff\xc0", 5, b"\xff" * 4), "65535 x 65535 pixels"),
        (
            claiming(FILES["BMP"], b"BM", 18, struct.pack("<ii", 30000, 30000)),
            "30000 x 30000 pixels",
        ),
    ],
    ids=range(8),
)
def test_a_broken_image_names_its_sample(tmp_path, file, problem):
    path, images = (
        stored(tmp_path, [FILES["grey"], file]),
        {"image": RandomResizedCrop(8, scale=(0.01, 0.02))},
    )
    with pytest.raises(
        CorruptDataError, match=f'sample 1 .*image "image" does not decode: .*{problem}'
    ):
        list(StreamingDataLoader(StreamingDataset(path, images=images), 2))
    assert [s["id"] for s in StreamingDataset(path, images=images, max_bad_samples=1)] == [0, 0]


def test_damage_anywhere_gives_pixels_or_an_error(tmp_path):
    rng, files = random.Random(0), []
    for name in ("4:2:0", "progressive", "cmyk", "png P", "WEBP") * 100:
        files.append(damaged := bytearray(FILES[name]))
        damaged[rng.randrange(700)] = rng.randrange(256)
    dataset = StreamingDataset(
        stored(tmp_path, files), images={"image": Resize(8)}, max_bad_samples=500
    )
    assert len(list(dataset)) == 500
    assert 50 < len(dataset.bad_samples) < 450


def test_normalize(tmp_path):
    dataset = StreamingDataset(stored(tmp_path, [FILES["tall"]] * 2), images={"image": Resize(8)})
    ((raw,), (normal,)) = (
        StreamingDataLoader(dataset, 2, device_transform=t) for t in (None, Normalize())
    )
    expected = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(
        raw["image"] / 255
    )
    torch.testing.assert_close(normal["image"], expected)
    assert Normalize(None, dtype=torch.bfloat16)(raw["image"]).dtype == torch.bfloat16
    for wrong, problem in [
        (raw["image"] / 255, "float32"),
        (raw["image"].transpose(1, 3), "shape"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            Normalize(None)(wrong)


class Flipping(StreamingDataset):
    def __getitem__(self, at):
        return v2.RandomHorizontalFlip(1)(super().__getitem__(at))


def test_torchvision_takes_the_images_as_they_are(tmp_path):
    rows = [{"id": 0, "a": picture(0), "b": picture(1)}]
    path = write(tmp_path / "d", {"id": "int", "a": "jpeg", "b": "jpeg"}, rows)
    options, flip = {"images": {"a": Resize(8), "b": Resize(8)}}, v2.RandomHorizontalFlip(1)
    (plain,) = StreamingDataLoader(StreamingDataset(path, **options))
    expected = plain | {name: plain[name].flip(3) for name in "ab"}
    mixed = CombinedStreamingDataset([StreamingDataset(path, **options)])
    mixed.transform = flip
    for dataset in (
        StreamingDataset(path, transform=flip, **options),
        Flipping(path, **options),
        mixed,
    ):
        assert_same(list(StreamingDataLoader(dataset)), [expected])
        assert_same(list(DataLoader(dataset)), [expected])
        assert dataset[0]["b"].equal(expected["b"][0])


def draw(sample):
    return sample | {"image": torch.rand(())}


@pytest.mark.parametrize(
    "options", [{"images": {"image": RandomResizedCrop(8)}}, {"transform": draw}]
)
def test_other_data_or_another_generator_gets_other_augmentation(tmp_path, options):
    def drawn(name, count, generator=None, ids=slice(None)):
        dataset = StreamingDataset(stored(tmp_path / name, [picture(0)] * count), **options)
        loader = StreamingDataLoader(dataset.subset(ids), 4, num_workers=1, generator=generator)
        return next(iter(loader))["image"].numpy().tobytes()

    others = [drawn("b", 9), drawn("c", 8, torch.Generator()), drawn("d", 8, ids=slice(4, 8))]
    assert drawn("a", 8) == drawn("elsewhere", 8)
    assert len({drawn("again", 8), *others}) == 4


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        ({"image": transforms.Resize(8)}, "shmstream's RandomResizedCrop"),
        ({"picture": Resize(8)}, "not among"),
        ({"id": Resize(8)}, "does not hold image files"),
        ({"image": Resize(0)}, "size"),
        ({"image": Resize(8, flip=True)}, "chance"),
        ({"image": CenterCrop(9, resize=8)}, "resize"),
        ({"image": RandomResizedCrop(9, scale=(1, 0.5))}, "scale"),
    ],
)
def test_impossible_choices(tmp_path, images, problem):
    with pytest.raises(ConfigError, match=problem):
        StreamingDataset(stored(tmp_path, [b""]), images=images)

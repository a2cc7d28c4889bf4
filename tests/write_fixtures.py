"""`make fixtures`: needs mosaicml-streaming, which the tests themselves do not."""

import json
import shutil
import tempfile
from pathlib import Path

import samples
import streaming

import shmstream

FIXTURES = Path(__file__).parent / "fixtures"


def write_all(writer_class, root):
    with writer_class(out=str(root / "encodings"), columns=samples.COLUMNS, hashes=[]) as writer:
        for sample in samples.every_encoding():
            writer.write(sample)
    options = {name.replace(":", "-"): {"compression": name} for name in samples.COMPRESSIONS}
    options["hashes"] = {"hashes": samples.HASHES}
    # MosaicML leaves an empty shard before a first sample that is too large.
    options["tiny-limit"] = {"size_limit": 1, "count": 3}
    for name, chosen in options.items():
        chosen = {"size_limit": 1500, "hashes": ["xxh64"]} | chosen
        count = chosen.pop("count", None)
        with writer_class(out=str(root / name), columns=samples.SMALL_COLUMNS, **chosen) as writer:
            for sample in samples.small_samples()[:count]:
                writer.write(sample)


def write_text_shards(root):
    columns = {"n": "int", "x": "float", "text": "str"}
    writers = {
        "json": (streaming.JSONWriter, {}),
        "csv": (streaming.CSVWriter, {"compression": "gz", "hashes": ["sha1"]}),
        "tsv": (streaming.TSVWriter, {"newline": "\r\n"}),
        "xsv": (streaming.XSVWriter, {"separator": "||"}),
    }
    decoded = {}
    for name, (writer_class, options) in writers.items():
        with writer_class(
            out=str(root / name), columns=columns, size_limit=120, **options
        ) as writer:
            for n, x in zip(
                [0, -7, 2**70, 3, 4], [0.5, -1e300, 3.0, float("inf"), 0.1], strict=True
            ):
                writer.write({"n": n, "x": x, "text": ' "é" ' * (n % 3)})
        with tempfile.TemporaryDirectory() as copy:
            decoded[name] = read_with_mosaic(shutil.copytree(root / name, Path(copy, name)))
    (root / "decoded.json").write_text(json.dumps(decoded, sort_keys=True) + "\n")


def read_with_mosaic(directory, **options):
    dataset = streaming.StreamingDataset(local=str(directory), allow_unsafe_types=True, **options)
    return [samples.describe(dataset[number]) for number in range(dataset.size)]


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    write_all(streaming.MDSWriter, FIXTURES)
    decoded = read_with_mosaic(FIXTURES / "encodings")
    (FIXTURES / "decoded.json").write_text(json.dumps(decoded, indent=1, sort_keys=True) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        write_all(shmstream.MDSWriter, ours)
        # Its reader decompresses in place, so it gets a copy.
        shutil.copytree(FIXTURES, theirs)
        expected = []
        for part in sorted(ours.iterdir()):
            options = {} if part.name == "encodings" else {"validate_hash": "xxh64"}
            read = read_with_mosaic(part, **options)
            assert read == read_with_mosaic(theirs / part.name), part.name
            expected += read
        shmstream.merge_index(ours)
        assert sorted(map(str, read_with_mosaic(ours))) == sorted(map(str, expected))
    write_text_shards(FIXTURES / "text")
    print("Wrote the fixtures. MosaicML reads shmstream's output as it reads its own.")


if __name__ == "__main__":
    main()

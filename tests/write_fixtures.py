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
    print("Wrote the fixtures. MosaicML reads shmstream's output as it reads its own.")


if __name__ == "__main__":
    main()

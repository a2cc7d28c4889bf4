"""The hash of what a survey has read."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import backdate

from shmstream import StreamingDataset


def write(path, texts):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"t": text}) + "\n" for text in texts))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"t": texts}), path)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as tar:
            for number, text in enumerate(texts):
                (info := tarfile.TarInfo(f"{number}.txt")).size = len(text)
                tar.addfile(info, io.BytesIO(text.encode()))
    return path


def digest(source):
    return StreamingDataset(source)._core.selected.shards.reader.survey_digest(0)


@pytest.mark.parametrize("ending", ["jsonl", "tgz", "tar", "parquet"])
def test_it_follows_the_content_and_not_the_place(tmp_path, serve, ending):
    (root := tmp_path / "www").mkdir()
    first, renamed = (write(root / f"{name}.{ending}", ["a", "b", "c"]) for name in "ab")
    # Of a plain tar file, only the names and sizes are seen.
    other = write(root / f"c.{ending}", ["a", "bb" if ending == "tar" else "x", "c"])
    url = f"{serve(backdate(root)).url}/a.{ending}"
    # The second time, the survey comes from the cache.
    assert digest(first) == digest(renamed) == digest(url) == digest(url)
    assert digest(first) not in (None, digest(other))


def test_data_with_an_index_has_none(plain):
    assert digest(plain) is None

"""Writes one MDS dataset from Ray tasks: `python examples/write_with_ray.py OUT`.

On a cluster, OUT is a URL or a directory that all nodes share.
"""

import sys

import numpy as np
import ray

from shmstream import MDSWriter, StreamingDataset, merge_index

PARTS, SAMPLES_PER_PART = 4, 1000


@ray.remote
def write_part(out: str, part: int) -> None:
    columns = {"id": "int", "tokens": "ndarray:int32"}
    rng = np.random.default_rng(part)
    # With `exist_ok`, a task that Ray retries replaces what it had written.
    with MDSWriter(out=f"{out}/part-{part}", columns=columns, exist_ok=True) as writer:
        for number in range(part * SAMPLES_PER_PART, (part + 1) * SAMPLES_PER_PART):
            tokens = rng.integers(50_000, size=rng.integers(1, 512), dtype=np.int32)
            writer.write({"id": number, "tokens": tokens})


def main(out: str) -> None:
    ray.get([write_part.remote(out, part) for part in range(PARTS)])
    merge_index(out)
    print(f"{StreamingDataset(out).size} samples in {out}")


if __name__ == "__main__":
    main(sys.argv[1])

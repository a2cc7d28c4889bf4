"""A program that reads damaged copies of the files that it is given, in little memory."""

import random
import resource
import sys
from pathlib import Path

from shmstream import Resize, StreamingDataset
from shmstream.errors import ShmStreamError

MUTATIONS = 150
# Large numbers as Thrift, a little-endian word, a tar header and a NumPy header write them.
LARGE = [b"\xfe\xff\xff\xff\x07", b"\xf0\xff\xff\x7f", b"\0\0\0\x40", b"77777777777", b"9" * 10]


def limit_memory(spare_bytes=1 << 30):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def mutated(content, seed):
    rng = random.Random(seed)
    at, large = rng.randrange(len(content)), rng.choice(LARGE)
    new, replaced = rng.choice([(rng.randbytes(1), 1), (large, len(large)), (large, 1)])
    return content[:at] + new + content[at + replaced :]


def refusals(path):
    """Of the dataset in the file's directory."""
    options = {"images": {"image": Resize(8)}} if path.suffix == ".png" else {}
    content, refused = path.read_bytes(), 0
    assert list(StreamingDataset(path.parent, **options))
    for seed in range(MUTATIONS):
        # The last line then names the copy that ended the process.
        print(path, seed, file=sys.stderr, flush=True)
        path.unlink()
        path.write_bytes(mutated(content, seed))
        try:
            dataset = StreamingDataset(path.parent, **options)
            dataset[0], dataset[-1]
        except ShmStreamError:
            refused += 1
    return refused


if __name__ == "__main__":
    limit_memory()
    print(*(refusals(Path(name)) for name in sys.argv[1:]))

"""Packs the standard library's source into shards, and trains on it in two 2-rank jobs at once."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from shmstream import MDSWriter

SAMPLE_BYTES = 256
SEEDS = (1, 2)


def pack(out: Path, most_files: int | None) -> int:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    files = files[:most_files]
    text = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
    rows = text[: len(text) - len(text) % SAMPLE_BYTES].reshape(-1, SAMPLE_BYTES)
    columns = {"id": "int", "text": f"ndarray:uint8:{SAMPLE_BYTES}"}
    with MDSWriter(out=out, columns=columns, compression="zstd", size_limit="1mb") as writer:
        for number, row in enumerate(rows):
            writer.write({"id": number, "text": row})
    shards = list(out.glob("shard.*"))
    print(
        f"Packed {len(files):,} files ({len(text) / 1e6:.1f} MB) into {len(rows):,} samples in "
        f"{len(shards)} zstd shards ({sum(path.stat().st_size for path in shards) / 1e6:.1f} MB)."
    )
    return len(rows)


def launch(data: Path, seed: int, report: Path) -> subprocess.Popen:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = [Path(__file__).with_name("train.py"), data, f"--seed={seed}", f"--report={report}"]
    return subprocess.Popen(torchrun + script, env=os.environ | {"OMP_NUM_THREADS": "1"})


def show(seed: int, ranks: list[dict], samples: int) -> bool:
    steps = [rank["steps"] for rank in ranks]
    has_equal_steps = len({*steps, *(rank["expected_steps"] for rank in ranks)}) == 1
    seen = [number for rank in ranks for number in rank["ids"]]
    has_seen_all = set(seen) == set(range(samples))

    def rate(seconds: str) -> str:
        return f"{len(seen) / max(rank[seconds] for rank in ranks):,.0f} samples/s"

    print(f"Job with seed {seed}: loss {ranks[0]['first_loss']:.2f} -> {ranks[0]['last_loss']:.2f}")
    print(f"  training: {rate('train_seconds')}; the loader alone: {rate('read_seconds')}")
    print(f"  equal steps: {'yes' if has_equal_steps else 'NO'} {steps}")
    print(
        f"  every sample seen: {'yes' if has_seen_all else 'NO'} "
        f"({len(set(seen)):,} of {samples:,}, {len(seen) - len(set(seen))} repeated as padding)"
    )
    return has_equal_steps and has_seen_all


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, help="pack only this many files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        samples = pack(data, arguments.files)
        print("Training two jobs of two ranks each, at the same time...", flush=True)
        reports = {seed: Path(scratch, f"report{seed}.json") for seed in SEEDS}
        jobs = [launch(data, seed, report) for seed, report in reports.items()]
        exit_statuses = [job.wait() for job in jobs]
        if any(exit_statuses):
            return 1
        results = {seed: json.loads(report.read_text()) for seed, report in reports.items()}
    is_right = [show(seed, result["ranks"], samples) for seed, result in results.items()]
    used = {path for result in results.values() for path in result["regions"]}
    status = subprocess.check_output([sys.executable, "-m", "shmstream", "status", "--json"])
    # A job that is still live is someone else's torchrun.
    dead = [job for job in json.loads(status)["jobs"] if not job["live"]]
    left = sorted(used & {region["path"] for job in dead for region in job["regions"]})
    print(f"Left of the jobs' {len(used)} regions in /dev/shm and on disk: {left or 'nothing'}")
    return 0 if all(is_right) and used and not left else 1


if __name__ == "__main__":
    sys.exit(main())

"""`MDSWriter` against MosaicML's, `optimize` against LitData's, and the commands."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from workloads import BLOBS, DATA, RAGGED, ROWS, TOKENS

SAMPLES = {"rows": 200_000, "tokens": 40_000, "ragged": 20_000, "blobs": 4000}


def _seconds(write, rounds=5):
    """Both writers' files are on disk when the clock stops."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=DATA) as out:
            os.sync()
            started = time.perf_counter()
            write(out)
            os.sync()
            times.append(time.perf_counter() - started)
    return statistics.median(times)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("workload", [ROWS, TOKENS, RAGGED, BLOBS], ids=lambda each: each.name)
def test_writer(report, workload, compression):
    import streaming

    import shmstream

    samples = list(itertools.islice(workload.generate(), SAMPLES[workload.name]))

    def rate(library):
        def write(out):
            with library.MDSWriter(
                out=out, columns=workload.columns, compression=compression
            ) as writer:
                for sample in samples:
                    writer.write(sample)
            assert Path(out, "index.json").exists()

        return len(samples) / _seconds(write)

    ours, theirs = rate(shmstream), rate(streaming)
    report(
        f"writing {workload.name}, {compression}: {ours:,.0f} samples/s, "
        f"MosaicML {theirs:,.0f}: {ours / theirs:.1f}x, target 3x"
    )


OPTIMIZE = """
import sys, numpy as np
from {library} import optimize

def sample(n):
    return {{"id": n, "tokens": np.full(2048, n, np.int32)}}

if __name__ == "__main__":
    optimize(sample, list(range(40_000)), sys.argv[1], chunk_bytes="64MB", num_workers=2)
"""


def test_optimize(report, tmp_path):
    def seconds(library):
        (script := tmp_path / "program.py").write_text(OPTIMIZE.format(library=library))
        command = [sys.executable, script]
        return _seconds(
            lambda out: subprocess.run([*command, out], check=True, capture_output=True), 1
        )

    ours, theirs = seconds("shmstream"), seconds("litdata")
    report(f"optimize of 40,000 samples, as a program: {ours:.1f} s, LitData {theirs:.1f} s")


@pytest.mark.parametrize("name", ["inspect", "verify", "convert"])
@pytest.mark.parametrize("workload", [ROWS, TOKENS], ids=lambda each: each.name)
def test_commands(report, workload, name):
    command = [sys.executable, "-m", "shmstream", name, workload.directory("mds")]

    def run(out):
        subprocess.run([*command, *[out] * (name == "convert")], check=True, capture_output=True)

    report(f"shmstream {name} on {workload.name}: {_seconds(run, 2):.2f} s")

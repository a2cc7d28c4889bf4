"""Datasets that one process builds for its job."""

import copy
import functools
import gc
import json
import multiprocessing
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, free_port, ids, leftovers, regions, wait_until
from torch.utils.data import DataLoader, default_collate

from shmstream import Pad, StreamingDataLoader, StreamingDataset, errors, train_test_split

from_generator = functools.partial(StreamingDataset.from_generator, name="data")

# It notes each run in a file. Told to wait, it does so until a file appears.
RANK = """
    import json, os, pathlib, sys, time
    import numpy as np
    from support import ids
    from shmstream import StreamingDataLoader, StreamingDataset

    directory = pathlib.Path(os.environ["DIRECTORY"])

    def generate():
        first = int(os.environ.get("FIRST", 0))
        for number in range(first, first + 100):
            if number == first + 50:
                with open(directory / "runs", "a") as runs:
                    print(os.getpid(), file=runs)
                while os.environ.get("WAITS") and not (directory / "go").exists():
                    time.sleep(0.01)
                assert not os.environ.get("FAILS"), "no more"
            yield {"id": number, "x": np.arange(number, number + 4)}

    try:
        print("calling", flush=True)
        options = {"persist": path, "version": "1"} if (path := os.environ.get("PERSIST")) else {}
        dataset = StreamingDataset.from_generator(generate, name="data", **options)
        print(json.dumps(ids(StreamingDataLoader(dataset, 5))), flush=True)
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)
    sys.stdin.read()
"""


def numbered(count=100, width=4):
    return ({"id": n, "x": np.arange(n, n + width, dtype=np.int32)} for n in range(count))


@pytest.fixture
def job(start, tmp_path):
    def job(world_size=2, **variables):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | variables
        variables |= {"WORLD_SIZE": str(world_size), "DIRECTORY": str(tmp_path)}
        ranks = [start(RANK, RANK=str(rank), **variables) for rank in range(world_size)]
        assert all(rank.stdout.readline() == "calling\n" for rank in ranks)
        return ranks

    return job


def results(ranks):
    return [json.loads(rank.stdout.readline()) for rank in ranks]


def runs(directory):
    path = directory / "runs"
    return list(map(int, path.read_text().split())) if path.exists() else []


def test_one_rank_builds_even_when_it_is_stopped_for_long(job, tmp_path, shm_dir):
    ranks = job(3, WAITS="1")
    (pid,) = wait_until(lambda: runs(tmp_path))
    (builder,) = (rank for rank in ranks if rank.pid == pid)
    builder.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        builder.wait(4)
    (tmp_path / "go").touch()
    builder.send_signal(signal.SIGCONT)
    assert set(sum(results(ranks), [])) == set(range(100))
    assert len(runs(tmp_path)) == 1
    assert [rank.communicate()[0] for rank in ranks] == [""] * 3
    assert not leftovers(shm_dir)


@pytest.mark.parametrize("persists", [False, True])
def test_another_takes_over_from_a_builder_that_dies(job, tmp_path, persists):
    ranks = job(WAITS="1", **({"PERSIST": str(tmp_path / "kept")} if persists else {}))
    (pid,) = wait_until(lambda: runs(tmp_path))
    ranks.sort(key=lambda rank: rank.pid != pid)
    ranks[0].kill()
    ranks[0].wait()
    (tmp_path / "go").touch()
    assert len(results(ranks[1:])[0]) == 50
    assert runs(tmp_path) == [rank.pid for rank in ranks]


def test_every_rank_gets_the_functions_error(job, tmp_path):
    ranks = job(3, FAILS="1", WAITS="1")
    wait_until(lambda: all("members" in Path(f"/proc/{r.pid}/maps").read_text() for r in ranks))
    (tmp_path / "go").touch()
    own, *others = sorted(results(ranks))
    assert own == "AssertionError: no more"
    assert all(e.startswith("BuildError") and "in generate" in e and "no more" in e for e in others)
    assert len(runs(tmp_path)) == 1


def test_two_jobs_with_one_name_keep_apart(job):
    first, second = job(), job(FIRST="1000")
    assert set(sum(results(first), [])) == set(range(100))
    assert set(sum(results(second), [])) == set(range(1000, 1100))


def test_forked_trials_of_a_sweep_keep_apart():
    settings, context = {}, multiprocessing.get_context("fork")
    barrier = context.Barrier(2, timeout=60)

    def trial(first):
        settings["first"] = first
        dataset = from_generator(lambda: [settings["first"]])
        barrier.wait()
        assert list(dataset) == [first]

    trials = [context.Process(target=trial, args=(first,)) for first in range(2)]
    for each in trials:
        each.start()
    assert [each.join() or each.exitcode for each in trials] == [0, 0]


@pytest.mark.parametrize("variables", [{"MASTER_PORT": ""}, {"SHMSTREAM_JOB_ID": "same"}], ids=str)
def test_jobs_that_only_seem_to_be_one_keep_apart(job, tmp_path, variables):
    first, second = job(**variables), job(FIRST="1000", **variables)
    assert (min(results(first)[0]), min(results(second)[0])) == (0, 1000)
    assert len(runs(tmp_path)) == 2


def test_persisted_data_is_built_once_for_all_jobs(job, tmp_path):
    kept = tmp_path / "kept"
    jobs = [job(1, PERSIST=str(kept), WAITS="1") for _ in range(2)]
    (tmp_path / "go").touch()
    assert [results(ranks) for ranks in jobs] == [[list(range(100))]] * 2
    assert len(runs(tmp_path)) == 1
    assert ids(StreamingDataLoader(StreamingDataset(kept), 7)) == list(range(100))
    with pytest.raises(errors.OutputExistsError, match="holds version"):
        from_generator(numbered, persist=kept)


def test_persist_never_replaces_another_dataset(plain):
    with pytest.raises(errors.OutputExistsError, match="no generator built"):
        from_generator(numbered, persist=plain)


def test_a_rerun_cell_gets_new_data_and_the_old_goes_with_its_last_user(shm_dir):
    source = {"count": 10}

    def generate():
        return numbered(source["count"])

    old = copy.deepcopy(train_test_split(from_generator(generate), [0.5, 0.5])[0])
    gc.collect()
    source["count"] = 20
    new = from_generator(generate)
    assert (len(list(old)), len(list(new))) == (5, 20)
    assert len(list(shm_dir.glob("*/*/built.*"))) == 2
    del old
    gc.collect()
    assert len(list(shm_dir.glob("*/*/built.*"))) == 1


def test_ranks_that_lightning_starts_share_the_first_ones_data(run, tmp_path):
    program = """
        import sys, lightning, torch
        from shmstream import StreamingDataLoader, StreamingDataset

        def generate():
            with open(sys.argv[1], "a") as runs:
                print(0, file=runs)
            yield from range(10)

        dataset = StreamingDataset.from_generator(generate, name="numbers")
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        total = sum(StreamingDataLoader(dataset, 1))
        assert fabric.all_reduce(total, reduce_op="sum") == 45
    """
    run(program, tmp_path / "runs")
    assert len(runs(tmp_path)) == 1


def test_nodes_that_build_different_data_are_found_out(run, tmp_path):
    program = """
        import os, sys, torch.distributed as dist
        from shmstream import StreamingDataLoader, StreamingDataset, errors

        dist.init_process_group("gloo")
        os.environ["SHMSTREAM_SHM_DIR"] = f"{sys.argv[1]}/{dist.get_rank()}"
        dataset = StreamingDataset.from_generator(lambda: [dist.get_rank()] * 40, name="data")
        batches, has_raised = iter(StreamingDataLoader(dataset, 1)), False
        for _ in range(20):
            try:
                has_raised or next(batches)
            except errors.DisagreementError as error:
                has_raised = print(error) is None
            dist.barrier()
    """
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
    assert "fingerprint" in run(program, tmp_path, launcher=launcher)


def everything(n):
    tensors = {
        "half": torch.full((2, 3), n / 4, dtype=torch.bfloat16),
        "mask": torch.tensor([True, n > 1]),
        "scalar": torch.tensor(n, dtype=torch.bfloat16),
        7: torch.arange(4).reshape(2, 2).T + n,
    }
    arrays = (np.array([n > 1]), np.float16(n), np.bool_(n), np.full((1, 2), n, np.uint16))
    return {
        "z": n,
        "real": n / 3,
        "flag": n > 1,
        "text": f"é{n}",
        "raw": b"\0" * n,
        "t": tensors,
        "a": arrays,
    }


@pytest.mark.parametrize(
    "make",
    [
        everything,
        lambda n: (torch.ones(2) * n, n),
        lambda n: {"b": n > 1, "a": 0.5},
        lambda n: ({"x": torch.ones(2), "x_lengths": n}, n),
        float,
        str,
        lambda n: torch.tensor([n]),
    ],
)
def test_samples_come_back_as_they_were(make):
    samples = [make(n) for n in range(4)]
    dataset = from_generator(lambda: samples)
    assert_same(list(dataset), samples)
    assert_same(dataset[3], samples[3])
    assert_same(list(StreamingDataLoader(dataset, 4)), [default_collate(samples)])


def test_tensors_with_different_row_counts():
    tensors = [torch.full((n % 7, 3), n, dtype=torch.bfloat16) for n in range(60)]
    options = {"ragged": Pad(-0.5), "max_tokens": 24, "shuffle": True}
    native = list(StreamingDataLoader(from_generator(lambda: tensors, **options)))
    for padded, lengths in native:
        assert padded.dtype == torch.bfloat16
        assert (padded == -0.5).sum() == 3 * (padded.shape[1] - lengths).sum()
    assert sum(int(lengths.sum()) for _, lengths in native) == sum(map(len, tensors))
    dataset = from_generator(lambda: tensors, transform=torch.clone, **options)
    assert_same(list(StreamingDataLoader(dataset, num_workers=2)), native)


def test_lists_of_tokens_are_packed():
    dataset = from_generator(lambda: [[1, 2, 3], [4], [5, 6]], pack=3)
    assert [row["value"].tolist() for row in dataset] == [[1, 2, 3], [4, 5, 6]]


def test_lists_of_bools_are_arrays_that_cannot_be_widened():
    assert_same(from_generator(lambda: [[True, False]])[0], np.array([True, False]))
    with pytest.raises(errors.ConfigError, match="cannot be widened"):
        from_generator(lambda: [[True, False]], dtypes={"value": "int64"})


def test_spawned_workers_read_it():
    loader = DataLoader(from_generator(numbered), 8, num_workers=1, multiprocessing_context="spawn")
    assert ids(loader) == list(range(100))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "gave no samples"),
        ([{"a": None}], "NoneType as 'a'"),
        ([np.zeros(2, complex)], "complex128 array"),
        ([{"a.b": 1, "a": {"b": 2}}], "one column name"),
        ([{"a": 1}, {"a": 1, "b": 2}], "sample 1: its keys"),
        ([(1, 2), (1,)], "sample 1: its keys or length"),
        ([1, 1.5], "sample 1"),
        ([True, 2], "sample 1: .* is int, but sample 0's is bool"),
        ([1, b"12345678"], "sample 1: .* is bytes"),
        ([torch.ones(1).bfloat16(), torch.ones(1).short()], "is int16"),
        ([np.zeros(1, np.uint8), np.array([256])], "would change"),
    ],
)
def test_samples_that_cannot_be_stored(shm_dir, samples, message):
    with pytest.raises((errors.SampleError, errors.ConfigError), match=message):
        from_generator(lambda: samples)
    assert not list(shm_dir.glob("*/*/built.*"))


def test_beyond_the_budget_it_spills_to_disk(shm_dir, cache_dir):
    large = functools.partial(numbered, 100, 1 << 18)
    dataset = from_generator(large, shm_limit="40mb")
    memory, disk = (region["bytes"] >> 20 for region in regions())
    assert 30 < memory <= 40
    assert memory + disk in (99, 100)
    assert ids(StreamingDataLoader(dataset, 8)) == list(range(100))
    del dataset
    gc.collect()
    assert not leftovers(shm_dir, cache_dir)
    with pytest.raises(errors.StorageError, match="neither shm_limit nor cache_limit"):
        from_generator(large, shm_limit=0, cache_limit="40mb")

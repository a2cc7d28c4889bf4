"""Every launcher's documented variables, with no process group."""

import json
import os
import subprocess
import sys
import warnings

import pytest
from support import command, ids
from torch.utils.data import DataLoader

from shmstream import StreamingDataset
from shmstream._cluster import _launchers, _slurm
from shmstream.cli import doctor
from shmstream.errors import ConfigError

ENDPOINT = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
STANDARD = f"RANK={{r}} WORLD_SIZE=2 LOCAL_RANK={{r}} LOCAL_WORLD_SIZE=2 {ENDPOINT}"
SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=2"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=n"
LIGHTNING = f"LOCAL_RANK={{r}} NODE_RANK=0 WORLD_SIZE=2 {ENDPOINT}"
# For rank `r` of 2.
LAUNCHERS = {
    "torchrun": STANDARD + " TORCHELASTIC_ERROR_FILE=/t/none_x/attempt_0/{r}/error.json",
    "torchrun-virtual-local-rank": STANDARD + " LOCAL_RANK=0 TORCHELASTIC_ERROR_FILE=",
    "torchrun-in-srun": f"{SRUN} {STANDARD}",
    "deepspeed": f"RANK={{r}} WORLD_SIZE=2 LOCAL_RANK={{r}} LOCAL_SIZE=2 CROSS_RANK=0 {ENDPOINT}",
    "ray-or-composer": STANDARD + " NODE_RANK=0",
    "spark": f"RANK={{r}} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 {ENDPOINT}",
    "kubeflow": f"RANK={{r}} WORLD_SIZE=2 PET_NPROC_PER_NODE=auto PET_NNODES=2 {ENDPOINT}",
    "sagemaker": STANDARD + ' SM_HOSTS=["a","b"]',
    "lightning": LIGHTNING,
    "open-mpi": OPEN_MPI,
    "open-mpi-in-slurm": f"{SRUN} {OPEN_MPI}",
    "mpich": "PMI_RANK={r} PMI_SIZE=2 MPI_LOCALRANKID={r} MPI_LOCALNRANKS=2",
}


@pytest.fixture
def export(monkeypatch):
    def export(assignments, rank=0):
        for assignment in assignments.format(r=rank).split():
            monkeypatch.setenv(*assignment.split("=", 1))

    return export


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_agree_on_a_job_and_share_out_the_data(plain, export, launcher):
    dataset = StreamingDataset(plain, tail="exact")
    seen, jobs = [], set()
    for rank in range(2):
        export(LAUNCHERS[launcher], rank)
        seen += ids(DataLoader(dataset, 8))
        jobs.add(_launchers.find_job())
    assert sorted(seen) == list(range(103))
    assert [job.label != "process" for job in jobs] == [True]


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=2",
        f"{SBATCH} SLURM_STEP_ID=-5 SLURM_STEP_NUM_TASKS=2",
        f"{SRUN} SLURM_STEP_NUM_TASKS=1",
        f"{SRUN} SLURM_PROCID=1 RANK=0 WORLD_SIZE=1",
        "MASTER_PORT=29500",
        "LOCAL_RANK=0 WORLD_SIZE=1",
        'SM_HOSTS=["a"]',
    ],
)
def test_one_process(plain, export, variables):
    export(variables)
    assert ids(DataLoader(StreamingDataset(plain), 8)) == list(range(103))


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("LOCAL_RANK=1", "LOCAL_RANK=1"),
        ("RANK=0", "WORLD_SIZE is missing"),
        ("WORLD_SIZE=2", "RANK is missing"),
        ("RANK=2 WORLD_SIZE=2", "RANK must"),
        ("RANK=first WORLD_SIZE=2", "RANK must"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", "LOCAL_RANK=1.*contradict"),
        ("RANK=0 WORLD_SIZE=4 PET_NPROC_PER_NODE=2", "PET_NPROC_PER_NODE"),
        (f"{SRUN} SLURM_PROCID=1 RANK=0 WORLD_SIZE=2", "RANK=0.*SLURM_PROCID=1.*contradict"),
        ("LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=4", "NODE_RANK=1"),
        ("OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_SIZE=2", "PMI_RANK"),
        ('SM_HOSTS=["a","b"]', "SM_HOSTS"),
        ("PET_NNODES=2", "PET_NNODES"),
        (SRUN, "one job or separate runs.*rank=0, world_size=1"),
        (f"{SRUN} PMI_RANK=0 PMI_SIZE=2", "one job or separate runs"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_unclear_evidence_is_never_rank_0_of_1(plain, export, variables, named, workers):
    export(variables)
    dataset = StreamingDataset(plain)
    assert dataset[3]["id"] == 3
    with pytest.raises(ConfigError, match=named):
        next(iter(DataLoader(dataset, num_workers=workers)))
    assert len(list(StreamingDataset(plain, rank=0, world_size=1))) == 103


def test_lengths_are_alike_before_a_group_exists(plain, export):
    dataset = StreamingDataset(plain)
    export(LIGHTNING, 1)
    assert len(dataset) == 103
    export(SRUN)
    assert len(dataset) == 52


def test_slurms_list_of_tasks(export):
    counts = []
    for node in range(6):
        export(f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x3),1,12 SLURM_NODEID={node}")
        counts.append(_slurm.tasks_on_node())
    assert counts == [2, 2, 2, 1, 12, None]


def test_one_task_for_two_gpus_warns_when_the_dataset_is_built(plain, export):
    export(f"{SRUN} SLURM_GPUS_ON_NODE=2")
    with warnings.catch_warnings(action="error"):
        StreamingDataset(plain)
        export("SLURM_STEP_TASKS_PER_NODE=1")
        with pytest.raises(UserWarning, match="--ntasks-per-node=2"):
            StreamingDataset(plain)
        export(STANDARD)
        StreamingDataset(plain)


def diagnose():
    call = [sys.executable, "-m", "shmstream", "doctor", "--json"]
    finished = subprocess.run(call, stdout=subprocess.PIPE)
    report = json.loads(finished.stdout)
    assert finished.returncode == bool(report["problems"])
    return report


def test_the_doctor_shows_the_rank_and_job_that_a_dataset_uses(plain, export, shm_dir):
    export(LAUNCHERS["torchrun"], 1)
    report, dataset = diagnose(), StreamingDataset(plain)
    dataset[0]
    assert (report["rank"], report["world_size"]) == (1, 2)
    assert report["evidence"] == "RANK=1, WORLD_SIZE=2"
    assert report["job"] == json.loads(command("status", "--json"))["jobs"][0]["job"]
    assert report["shared_memory"]["path"] == str(shm_dir)
    assert doctor._describe(report).splitlines()[0].endswith("rank 1 of 2 (RANK=1, WORLD_SIZE=2)")


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        (SBATCH, "put srun before"),
        (f"{SRUN} SLURM_GPUS_ON_NODE=4", "--ntasks-per-node=4"),
        # Not a valid name, so nothing is looked up.
        ("MASTER_ADDR=gpu..01", "MASTER_ADDR=gpu..01 does not resolve"),
        ("LOCAL_RANK=1", "RANK is missing"),
        ("SHMSTREAM_SHM_DIR=/proc/none", "--shm-size"),
    ],
)
def test_the_doctor_flags_traps(export, variables, fix):
    export(variables)
    assert any(fix in problem for problem in diagnose()["problems"])


def test_the_doctor_reads_systemds_settings(tmp_path):
    assert doctor.remove_ipc_trap(tmp_path, 1000) is None
    os.makedirs(tmp_path / "run/systemd/system")
    os.makedirs(tmp_path / "etc/systemd/logind.conf.d")
    (tmp_path / "etc/systemd/logind.conf").write_text("[Login]\n#RemoveIPC=no\n")
    assert "enable-linger" in doctor.remove_ipc_trap(tmp_path, 1000)
    assert doctor.remove_ipc_trap(tmp_path, 0) is None
    (tmp_path / "etc/systemd/logind.conf.d/keep.conf").write_text("[Login]\nRemoveIPC=no\n")
    assert doctor.remove_ipc_trap(tmp_path, 1000) is None

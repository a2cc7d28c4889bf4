"""A real Slurm with two nodes on loopback, each with two stand-in GPUs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from support import check_fit, check_training, free_port, leftovers, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)), reason="needs Slurm, munge and root"
)

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=localhost(127.0.0.1)
    SlurmctldPort={ports[0]}
    SlurmUser=root
    AuthInfo=socket={root}/munge.socket
    CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
    StateSaveLocation={root}/state
    SlurmctldPidFile={root}/slurmctld.pid
    SlurmdPidFile={root}/%n.pid
    SlurmdSpoolDir={root}/%n
    SlurmdParameters=config_overrides
    ProctrackType=proctrack/linuxproc
    MpiDefault=none
    MailProg=/bin/true
    SelectType=select/cons_tres
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
"""
TWO_NODES = """
    TaskPlugin=task/none
    GresTypes=gpu
    NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:2
    NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:2
    PartitionName=all Nodes=n1,n2 Default=YES
"""
# Binding needs the machine's true CPUs.
BINDING_NODE = """
    TaskPlugin=task/affinity
    SelectTypeParameters=CR_CPU
    NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUS
    PartitionName=all Nodes=n1 Default=YES
"""
# What each task runs: the doctor, and then the program, on its own node's memory and disk.
TASK = """
    export SHMSTREAM_SHM_DIR=$SHMSTREAM_SHM_DIR/$SLURMD_NODENAME
    export SHMSTREAM_CACHE_DIR=$SHMSTREAM_CACHE_DIR/$SLURMD_NODENAME
    python -m shmstream doctor --json > doctor-$$.json
    exec python program.py "$@"
"""
TRAIN = """
    import os, sys
    from training import build, join_and_train

    dataset, world_size = build(sys.argv[1]), int(sys.argv[2])
    # With no group yet, only the variables can say this.
    assert len(dataset) == -(-557 // world_size)
    join_and_train(int(os.environ.get("RANK", os.environ["SLURM_PROCID"])), dataset, world_size)
"""


@contextlib.contextmanager
def running_cluster(configuration, nodes):
    """Starts a cluster, and gives a function that runs one of its commands."""

    def call(*command, variables=None, **options):
        environment = os.environ | cluster | (variables or {})
        return subprocess.check_output(command, env=environment, text=True, **options).strip()

    def start(*command):
        daemons.append(stack.enter_context(subprocess.Popen(command, env=os.environ | cluster)))
        stack.callback(daemons[-1].kill)

    def wait_for(condition):
        wait_until(lambda: any(d.poll() is not None for d in daemons) or condition(), pause=0.05)
        assert {daemon.poll() for daemon in daemons} == {None}

    with contextlib.ExitStack() as stack:
        # Not pytest's directory, because a socket's path must be short.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster, daemons = {"SLURM_CONF": str(root / "slurm.conf")}, []
        ports = [free_port() for _ in range(3)]
        settings = textwrap.dedent(CONFIGURATION + configuration).format(root=root, ports=ports)
        (root / "slurm.conf").write_text(settings)
        # Slurm asks only that a GPU's file exists.
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
        for name in ("gpu0", "gpu1", "munge.key"):
            (root / name).touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-Ff", *(f"--{key}={root}/munge.{end}" for key, end in files.items()))
        wait_for((root / "munge.pid").exists)
        start("slurmctld", "-D")
        wait_for(lambda: "UP" in call("sh", "-c", "scontrol ping || true"))
        for node in nodes:
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: call("sinfo", "--noheader", "--format=%T %D") == f"idle {len(nodes)}")
        yield call


@pytest.fixture(scope="module")
def slurm():
    with running_cluster(TWO_NODES, ["n1", "n2"]) as call:
        yield call


@pytest.fixture
def sbatch(slurm, tmp_path, shm_dir, cache_dir):
    """Runs a batch script on both nodes and all GPUs. Gives its output and the doctors' reports."""

    def sbatch(options, script, program):
        files = {"job.sh": f"#!/bin/sh\n{script}", "task.sh": TASK, "program.py": program}
        for name, text in files.items():
            (tmp_path / name).write_text(textwrap.dedent(text))
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            # Ends the job when a task fails, so that the others do not wait for it.
            "SLURM_KILL_BAD_EXIT": "1",
        }
        command = f"sbatch --parsable --nodes=2 --gpus-per-node=2 -o out -e err {options} job.sh"
        job = slurm(*command.split(), variables=variables, cwd=tmp_path)
        wait_until(lambda: not slurm("squeue", "--noheader"), pause=0.2)
        state = slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")
        assert state == "COMPLETED", (tmp_path / "err").read_text()
        nodes = [root / node for root in (shm_dir, cache_dir) for node in ("n1", "n2")]
        assert leftovers(*nodes) == []
        doctors = [json.loads(path.read_text()) for path in tmp_path.glob("doctor-*.json")]
        return (tmp_path / "out").read_text(), sorted(doctors, key=lambda report: report["rank"])

    yield sbatch
    # A job's processes would outlive the daemons.
    slurm("scancel", "--partition=all")
    wait_until(lambda: not slurm("squeue", "--noheader"), pause=0.2)


def evidence(doctors):
    return [report["evidence"] for report in doctors]


def traps(doctors):
    """Apart from this machine's own, such as a small /dev/shm."""
    found = [problem for report in doctors for problem in report["problems"]]
    return [problem for problem in found if "--shm-size" not in problem]


def test_srun(sbatch, uneven):
    output, doctors = sbatch("--ntasks-per-node=2", f"srun sh task.sh {uneven} 4", TRAIN)
    check_training(output, 4)
    assert evidence(doctors) == [f"SLURM_PROCID={n}, SLURM_STEP_NUM_TASKS=4" for n in range(4)]
    assert [(report["rank"], report["world_size"]) for report in doctors] == [
        (n, 4) for n in range(4)
    ]
    assert len({report["job"] for report in doctors}) == 1
    assert traps(doctors) == []


def test_sbatch_without_srun(sbatch, uneven):
    output, doctors = sbatch("--ntasks-per-node=2", f"sh task.sh {uneven} 1", TRAIN)
    check_training(output, 1)
    assert evidence(doctors) == ["no launcher"]
    (trap,) = traps(doctors)
    assert "allocated 4 tasks" in trap
    assert "put srun before" in trap


def test_torchrun_inside_srun(sbatch, uneven):
    script = f"""
        srun sh -c 'python -m torch.distributed.run --nnodes=2 --nproc-per-node=2 \\
            --node-rank=$SLURM_NODEID --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT \\
            --no-python sh task.sh {uneven} 4'
    """
    output, doctors = sbatch("--ntasks-per-node=1", script, TRAIN)
    check_training(output, 4)
    assert evidence(doctors) == [f"RANK={n}, WORLD_SIZE=4" for n in range(4)]
    first, second, third, fourth = (report["job"] for report in doctors)
    assert first == second != third == fourth
    assert first.startswith("torchrun")
    assert traps(doctors) == []


def test_the_example_of_bench(sbatch, plain):
    example = Path(__file__).parents[1] / "examples/bench.sbatch"
    # Through task.sh, which gives each node its own shared memory.
    script = f"""
        mkdir bin && printf '#!/bin/sh\\nexec sh task.sh "$@"' > bin/shmstream && chmod +x bin/*
        PATH=$PWD/bin:$PATH sh {example} {plain} --device cpu --seconds 0.3 --json
    """
    program = "from shmstream.cli import main; raise SystemExit(main())"
    output, _ = sbatch("--ntasks-per-node=2", script, program)
    nodes = [[rank["rank"] for rank in json.loads(line)["ranks"]] for line in output.splitlines()]
    assert sorted(nodes) == [[0, 1], [2, 3]]


def test_lightning_under_srun(sbatch, data):
    program = """
        import sys
        from fitting import Model, loaders, trainer

        train, val = loaders(sys.argv[1], "train")
        trainer("ddp", num_nodes=2).fit(Model(sys.argv[1], len(train)), train, val)
    """
    sbatch("--ntasks-per-node=2", f"srun sh task.sh {data}", program)
    check_fit(data, 4)


def test_one_task_for_two_gpus_warns_when_the_dataset_is_built(sbatch, plain):
    program = """
        import sys, warnings
        from shmstream import StreamingDataset

        with warnings.catch_warnings(record=True) as caught:
            StreamingDataset(sys.argv[1])
        print(*(warning.message for warning in caught))
    """
    # With no number of tasks, Slurm starts one on each node.
    output, doctors = sbatch("", f"srun sh task.sh {plain}", program)
    assert output.splitlines() == traps(doctors)
    assert output.count("1 task(s) on this node for its 2 GPUs") == 2
    assert output.count("--ntasks-per-node=2") == 2


@pytest.mark.skipif(
    not 2 <= len(os.sched_getaffinity(0)) == os.cpu_count(), reason="needs all of two or more CPUs"
)
def test_only_the_cpus_that_tasks_share_are_divided():
    hardware = subprocess.check_output(["slurmd", "-C"], text=True).split()
    layout = " ".join(word for word in hardware if word.startswith(("Sockets", "Cores", "Threads")))
    doctor = f"{sys.executable} -m shmstream doctor --json || true"
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node=2 --no-python"
    torchrun += f" --master-addr=127.0.0.1 --master-port={free_port()}"
    with running_cluster(BINDING_NODE.replace("CPUS", layout), ["n1"]) as slurm:
        for options, expected in [
            ("-n2 -c1", "bound to this task by Slurm"),
            ("-n2 -c1 --cpu-bind=none", "shared by 2 ranks"),
            (f"-n1 -c2 {torchrun}", "2 CPUs, shared by 2 ranks"),
        ]:
            lines = slurm("srun", *options.split(), "sh", "-c", doctor).splitlines()
            found = [json.loads(line)["threads_evidence"] for line in lines]
            assert [expected in each for each in found] == [True, True], (options, found)

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

from servers import Server, backdate  # noqa: E402
from support import write_numbered  # noqa: E402

from shmstream.cli import main  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# The peers that tests compare with would otherwise call home.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}

_LAUNCHER_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "NODE_RANK", "TORCHELASTIC_")
_LAUNCHER_PREFIXES += ("SHMSTREAM_", "SLURM_", "OMPI_", "PMI", "MPI_", "PET_", "SM_")
# They start their own launchers or servers.
_SLOW_FILES = {"test_notebook", "test_ranks", "test_readme", "test_replacing_in_stores"}
_SLOW_FILES |= {"test_slurm", "test_stores", "test_survival", "test_survival_memory"}
_CLOUD_PREFIXES = ("AWS_", "S3_", "GOOGLE_", "GCS_", "AZURE_", "HF_TOKEN", "MOSAICML_")
_CLOUD_PREFIXES += ("STORAGE_EMULATOR_", "GCE_METADATA_", "NO_GCE_CHECK", "IDENTITY_ENDPOINT")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out launchers and servers")


def pytest_collection_modifyitems(config, items):
    """A test is quick unless it starts another Python, which has to import torch, or a server."""

    def is_quick(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_spawning = any(
            word in str(value) for value in values for word in ("spawn", "forkserver")
        )
        starts_one = {"start", "serve"} & set(item.fixturenames)
        return not (is_spawning or starts_one or item.path.stem in _SLOW_FILES)

    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(autouse=True)
def shm_dir(tmp_path, monkeypatch):
    """Gives each test its own shared-memory root, and no launcher or credentials."""
    for name in list(os.environ):
        if name.startswith(_LAUNCHER_PREFIXES + _CLOUD_PREFIXES):
            monkeypatch.delenv(name)
    root = Path(tempfile.mkdtemp(prefix="test-shmstream-", dir="/dev/shm"))
    monkeypatch.setenv("SHMSTREAM_SHM_DIR", str(root))
    monkeypatch.setenv("SHMSTREAM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    # So that a test without a server reaches nothing.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "none://nowhere")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "hub-token"))
    yield root
    # A collected DataLoader iterator has lost its queues, and waits this long for each worker.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    gc.collect(0)
    shutil.rmtree(root)


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """103 numbered samples in 21 shards. Tests must not change it."""
    return write_numbered(tmp_path_factory.mktemp("plain"), 103, per_shard=5)


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """4,000 numbered samples in 40 zstd shards of about 100 kB. Tests must not change it."""
    directory = tmp_path_factory.mktemp("packed")
    return write_numbered(directory, 4000, per_shard=100, width=256, compression="zstd")


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Four directories of 400, 150, 90 and 61 samples, whose ids begin at 0, 1000 and so on."""
    root = tmp_path_factory.mktemp("sources")
    shapes = enumerate([(400, 10), (150, 25), (90, 7), (61, 61)])
    return [write_numbered(root / str(n), *shape, first=1000 * n) for n, shape in shapes]


@pytest.fixture
def uneven(tmp_path):
    """For `training.py`."""
    return write_numbered(tmp_path / "d", 557, [5, 52, 500], compression="zstd")


@pytest.fixture
def data(tmp_path):
    """Wildly unequal shards for training, and fewer shards than ranks for validation."""
    write_numbered(tmp_path / "data/train", 101, [1, 10, 90], compression="zstd")
    write_numbered(tmp_path / "data/val", 37, 37, compression="zstd")
    return tmp_path / "data"


@pytest.fixture
def serve():
    """Starts a `Server` for a directory, or in front of a URL."""
    servers = []

    def serve(source, **options):
        servers.append(Server(source, **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.close()


@pytest.fixture
def report(capsys):
    """Runs a command here, and gives its exit status and its JSON."""

    def report(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def bucket(tmp_path):
    """The directory that `store` serves as s3://bucket."""
    return tmp_path / "store/bucket"


@pytest.fixture
def store(serve, bucket, monkeypatch):
    """A server that the environment's dummy keys and endpoint lead to."""
    server = serve(bucket.parent)
    for name, value in server.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    return server


@pytest.fixture
def upload(store, bucket):
    """Writes numbered samples into the bucket, and returns their URL."""

    def upload(count=400, per_shard=20, name="d", **options):
        backdate(write_numbered(bucket / name, count, per_shard, **options))
        return f"s3://bucket/{name}"

    return upload


@pytest.fixture
def start(tmp_path):
    """Starts a Python program with pipes, and kills it after the test if need be."""
    processes = []

    def start(code, *arguments, prefix=(), launcher=(), **environment):
        script = tmp_path / f"program{len(processes)}.py"
        script.write_text(textwrap.dedent(code))
        process = subprocess.Popen(
            [*prefix, sys.executable, *launcher, script, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run(start):
    """Runs a Python program to a successful end, and returns what it printed."""

    def run(*arguments, **options):
        process = start(*arguments, **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    return run

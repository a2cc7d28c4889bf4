"""Ray Train on a local cluster, which is cut off from every network."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import check_training, leftovers

from shmstream import StreamingDataset

EXAMPLE = Path(__file__).parents[1] / "examples/write_with_ray.py"
# Only loopback exists in there, and Ray's daemons end with the one process that the test starts.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def test_ray_train_and_the_example_that_writes(run, uneven, tmp_path, shm_dir, cache_dir):
    program = """
        import runpy, sys
        from pathlib import Path
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from training import build, train

        data, out, scratch, example = sys.argv[1:]

        def loop(config):
            report = train(config["dataset"])
            if ray.train.get_context().get_world_rank() == 0:
                Path(out, "report").write_text(report)

        ray.init(
            "local", num_cpus=2, num_gpus=0, include_dashboard=False,
            object_store_memory=80 << 20, _temp_dir=scratch,
        )
        TorchTrainer(
            loop,
            train_loop_config={"dataset": build(data)},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=out),
        ).fit()
        runpy.run_path(example)["main"](f"{out}/written")
        ray.shutdown()
    """
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot create a network namespace")
    # Without this file Ray asks cloud metadata servers where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Saves starting one more process.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        # On every system, this makes loopback the node's address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Not pytest's directory, because a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ray-") as scratch:
        run(program, uneven, tmp_path, scratch, EXAMPLE, prefix=ISOLATED, **variables)
    check_training((tmp_path / "report").read_text(), 2)
    assert leftovers(shm_dir, cache_dir) == []
    assert [sample["id"] for sample in StreamingDataset(tmp_path / "written")] == list(range(4000))

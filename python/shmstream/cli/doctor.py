"""`shmstream doctor`: what shmstream would conclude in this process, and the known traps."""

import argparse
import configparser
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from shmstream import _native
from shmstream._cluster import _cpus, _launchers, _slurm
from shmstream.cli import text
from shmstream.errors import ConfigError

_SMALL_SHM_BYTES = 1 << 30
_FIRST_REGULAR_USER = 1000


def doctor(arguments: argparse.Namespace) -> int:
    memory_root, disk_roots = _native.roots()
    report: dict[str, Any] = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "rank": None,
        "world_size": None,
        "evidence": None,
        "threads": None,
        "threads_evidence": None,
        "job": _native.job_name(*_launchers.find_job()[:2]),
        "shared_memory": _room(memory_root),
        "cache": _room(disk_roots[0]) if disk_roots else None,
    }
    problems = [
        _slurm.gpu_mismatch(),
        _slurm.missing_srun(),
        _unresolvable_master(),
        _small_shared_memory(report["shared_memory"]),
        remove_ipc_trap(Path("/"), os.geteuid()),
    ]
    try:
        report |= _launchers.find_rank(is_reading=False)._asdict()
        report["threads"], report["threads_evidence"] = _threads(report["world_size"])
    except ConfigError as error:
        problems.append(str(error))
    report["problems"] = [problem for problem in problems if problem]
    # One write, so that the reports of a launcher's processes do not interleave.
    sys.stdout.write((json.dumps(report) if arguments.json else _describe(report)) + "\n")
    return 1 if report["problems"] else 0


def _threads(world_size: int) -> tuple[int, str]:
    """Those of a pass without workers or images."""
    if chosen := _cpus.chosen_threads():
        return chosen, f"SHMSTREAM_THREADS={chosen}"
    cpus, evidence = _cpus.find_share(_launchers.count_local_ranks(world_size), world_size)
    threads = _cpus.threads_of(0, 1, cpus, None, has_images=False)
    return threads, evidence + ("; more with images or workers" if threads < cpus else "")


def _describe(report: dict[str, Any]) -> str:
    rank = "rank {rank} of {world_size} ({evidence})" if report["evidence"] else "rank unknown"
    lines = [f"{report['host']}, process {report['pid']}: {rank.format(**report)}"]
    lines.append(f"job: {report['job']}")
    if report["threads"]:
        lines.append("threads: {threads} ({threads_evidence})".format(**report))
    for name in ("shared_memory", "cache"):
        room = report[name]
        where = f"{text.size(room['free_bytes'])} free in {room['path']}" if room else "none"
        lines.append(f"{name.replace('_', ' ')}: {where}")
    lines += [f"problem: {problem}" for problem in report["problems"]] or ["no problems found"]
    return "\n  ".join(lines)


def _room(root: str) -> dict[str, Any]:
    # A root is created on first use.
    existing = next(path for path in (Path(root), *Path(root).parents) if os.path.exists(path))
    return {"path": root, "free_bytes": shutil.disk_usage(existing).free}


def _unresolvable_master() -> str | None:
    if address := os.environ.get("MASTER_ADDR"):
        try:
            socket.getaddrinfo(address, None)
        except (OSError, UnicodeError):
            return (
                f"MASTER_ADDR={address} does not resolve here, so the process group will hang: "
                "set it to one host name or address of the first node."
            )
    return None


def _small_shared_memory(room: dict[str, Any]) -> str | None:
    if room["free_bytes"] >= _SMALL_SHM_BYTES:
        return None
    return (
        f"{room['path']} has only {text.size(room['free_bytes'])} free. shmstream will spill to "
        "disk, but NCCL and DataLoader workers may crash: use docker run --shm-size=8g, or a "
        "Kubernetes emptyDir with medium: Memory."
    )


def remove_ipc_trap(root: Path, user: int) -> str | None:
    if user < _FIRST_REGULAR_USER or not (root / "run/systemd/system").is_dir():
        return None
    # A later directory's drop-in replaces an earlier one's of the same name.
    places = [root / place / "systemd" for place in ("usr/lib", "run", "etc")]
    drop_ins = {path.name: path for place in places for path in place.glob("logind.conf.d/*.conf")}
    files = [place / "logind.conf" for place in places] + [drop_ins[n] for n in sorted(drop_ins)]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        settings.read(files)
        if not settings.getboolean("Login", "RemoveIPC", fallback=True):
            return None
    except (configparser.Error, ValueError):
        return None
    return (
        "systemd's RemoveIPC deletes your shared memory at your last logout. shmstream survives "
        "that, but NCCL and DataLoader workers may not: run loginctl enable-linger, or set "
        "RemoveIPC=no in logind.conf."
    )

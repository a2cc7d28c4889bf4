"""Prints the rates, each ratio beside its target, and the waits."""

import json
import os
from pathlib import Path

import pytest
from waits import Waits
from workloads import WORKLOADS

# The peers would otherwise call home.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
# What `chart.py` draws.
RATES_FILE = Path(__file__).parents[1] / ".benchmarks/rates.json"

_RATES: dict[str, dict[str, float]] = {}
_WAITS: dict[str, Waits] = {}
_FINDINGS: list[str] = []

PEERS = ("litdata", "mosaic", "datasets", "webdataset", "torchvision")
# The workload, our mode, what it is held against, and the ratio to reach.
TARGETS = [
    ("tokens", "native", PEERS, 8),
    ("rows", "native", PEERS, 10),
    ("blobs", "native", PEERS, 2),
    ("ragged", "native", PEERS, 8),
    *[(each.title, "native", PEERS, 2) for each in WORKLOADS if each.format or each.has_images],
    *[
        (each.title, f"on-litdata{layout}", ("litdata",), 2)
        for each in WORKLOADS
        for layout in ("", "-arrow", "-tokens")
    ],
    *[(f"{name}-beyond-memory", "native", PEERS, 1.25) for name in ("tokens", "blobs")],
    ("tokens-transform", "persistent", PEERS, 5),
    ("ragged", "stock", ("free",), 0.7),
    *[(name, "stock", ("mosaic-0-workers",), 10) for name in ("tokens", "rows", "blobs", "ragged")],
    ("tokens", "stock", ("free",), 0.7),
    *[(name, "mixture", ("shmstream-native",), 0.8) for name in ("tokens", "rows", "blobs")],
    *[
        (f"{name}-zstd-{epoch}", "native", PEERS, 2)
        for name in ("tokens", "rows")
        for epoch in ("first", "later")
    ],
]


@pytest.fixture
def rates():
    return _RATES


@pytest.fixture
def waits():
    return _WAITS


@pytest.fixture
def report():
    """Takes a line for the summary."""
    return _FINDINGS.append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if _RATES:
        _report_rates(terminalreporter)
        RATES_FILE.parent.mkdir(exist_ok=True)
        earlier = json.loads(RATES_FILE.read_text()) if RATES_FILE.exists() else {}
        RATES_FILE.write_text(json.dumps(earlier | _RATES, indent=1))
    if _WAITS:
        _report_waits(terminalreporter)
    if _FINDINGS:
        terminalreporter.section("other figures")
        terminalreporter.write_line("\n".join(_FINDINGS))


def _report_waits(terminalreporter):
    terminalreporter.section("wait per step, in milliseconds")
    terminalreporter.write_line(f"{'':32}{'median':>10}{'mean':>10}{'99%':>10}{'first':>10}")
    for case, waits in _WAITS.items():
        figures = "".join(f"{1000 * seconds:10.3f}" for seconds in waits)
        terminalreporter.write_line(f"{case:32}{figures}")


def _report_rates(terminalreporter):
    write = terminalreporter.write_line
    terminalreporter.section("samples per second")
    for workload, rates in _RATES.items():
        for contender, rate in sorted(rates.items(), key=lambda item: -item[1]):
            write(f"{workload:26} {contender:36} {rate:12,.0f}")
    terminalreporter.section("targets")
    packed = _RATES.get("documents", {}).get("shmstream-packed")
    if packed and (fixed := _RATES.get("tokens", {}).get("shmstream-native")):
        write(f"packed rows come at {packed / fixed:.2f}x the rate of stored ones, target 0.5x")
    for workload, mode, against, target in TARGETS:
        rates = _RATES.get(workload, {})
        others = {name: rate for name, rate in rates.items() if name.startswith(against)}
        if others and (ours := rates.get(f"shmstream-{mode}")):
            best = max(others, key=others.get)
            ratio = ours / others[best]
            verdict = "met" if ratio >= target else "MISSED"
            write(f"{workload:26} {mode:18} {ratio:6.2f}x {best:36} target {target}x: {verdict}")

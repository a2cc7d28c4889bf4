import pytest
from contenders import contenders
from runner import running
from workloads import WORKLOADS

CASES = [
    pytest.param(workload, contender, id=f"{workload.title}:{contender.title}")
    for workload in WORKLOADS
    for contender in contenders(workload)
]


@pytest.mark.parametrize(("workload", "contender"), CASES)
def test_throughput(benchmark, rates, workload, contender):
    benchmark.group = workload.title
    # MosaicML takes minutes over an epoch.
    rounds = {"mosaic": 1 if workload.is_cold else 3, "shmstream": 7}.get(contender.library, 5)
    with running(workload, contender) as ask:
        samples = ask("warm_up")
        read = benchmark.pedantic(ask, ("run",), setup=lambda: ask("prepare"), rounds=rounds)
    assert read == samples > 0
    rate = samples / benchmark.stats.stats.median
    benchmark.extra_info["samples_per_second"] = rate
    rates.setdefault(workload.title, {})[contender.title] = rate

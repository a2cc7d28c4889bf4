import pytest
from contenders import contenders
from runner import ContenderError, running
from workloads import WORKLOADS

CASES = [
    pytest.param(workload, contender, id=f"{workload.title}:{contender.title}")
    for workload in WORKLOADS
    for contender in contenders(workload)
]


@pytest.mark.parametrize(("workload", "contender"), CASES)
def test_throughput(benchmark, rates, workload, contender):
    benchmark.group = workload.title
    rounds = 7 if contender.library == "shmstream" else 3
    try:
        with running(workload, contender) as ask:
            samples = ask("warm_up")
            read = benchmark.pedantic(ask, ("run",), setup=lambda: ask("prepare"), rounds=rounds)
    except ContenderError as error:
        if contender.library == "shmstream":
            raise
        pytest.skip(f"{contender.title} failed: {str(error).strip().splitlines()[-1]}")
    assert read == samples > 0
    rate = samples / benchmark.stats.stats.median
    benchmark.extra_info["samples_per_second"] = rate
    rates.setdefault(workload.title, {})[contender.title] = rate
    print(f"{rate:,.0f} samples/s", end=" ")

"""Real process groups: model parallelism, mixtures across nodes, and ranks that disagree."""

import functools
import itertools
import json

import pytest
from support import (
    check_complete,
    free_port,
    global_batches,
    ids,
    rank_loaders,
    reports,
    write_numbered,
)

from shmstream import StreamingDataset

# Forked from one process, because importing torch takes far longer than the cases.
FORKING = """
    import itertools, json, os, sys
    from pathlib import Path
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader
    from shmstream import *
    from shmstream.errors import DisagreementError
    from support import free_port, ids

    def launch(main, world_size):
        def join(rank, port):
            address = f"tcp://127.0.0.1:{port}"
            dist.init_process_group("gloo", address, rank=rank, world_size=world_size)
            Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(main(rank)))
            dist.barrier()

        torch.multiprocessing.start_processes(join, (free_port(),), world_size, start_method="fork")
"""


def test_data_tensor_and_pipeline_ranks(run, plain, tmp_path):
    program = """
    from torch.distributed.device_mesh import init_device_mesh

    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("tp", "dp", "pp"))
        seen = {"dp": mesh["dp"].get_local_rank()}
        # One replica of a pipeline stage builds no loader.
        groups = {"mesh": mesh["dp"], "group": mesh["dp"].get_group()} if rank not in (1, 3) else {}
        for name, group in groups.items():
            dataset = StreamingDataset(sys.argv[2], shuffle=True, process_group=group)
            loader = (DataLoader if rank == 4 else StreamingDataLoader)(dataset, 8, num_workers=1)
            seen[name] = []
            for batch in loader:
                dist.all_reduce(torch.ones(1), group=mesh["dp"].get_group())
                seen[name] += ids([batch])
        try:
            StreamingDataset(sys.argv[2], process_group=mesh)
        except ValueError as error:
            seen["error"] = str(error)
        dataset = StreamingDataset(sys.argv[2], shuffle=True, replication=4)
        seen["replicated"] = ids(StreamingDataLoader(dataset, 8))
        return seen

    launch(main, 8)
    """
    run(FORKING + program, tmp_path, plain)
    ranks = reports(tmp_path, 8)
    halves = [
        ids(loader)
        for loader in rank_loaders(functools.partial(StreamingDataset, plain, shuffle=True), 2, 8)
    ]
    check_complete(halves, 103)
    assert [rank["dp"] for rank in ranks] == [0, 0, 1, 1] * 2
    for number, rank in enumerate(ranks):
        assert number in (1, 3) or rank["mesh"] == rank["group"] == halves[rank["dp"]]
        assert rank["replicated"] == halves[number // 4]
        assert 'mesh["dp"]' in rank["error"]


def test_replicas_count_once(packed):
    make = functools.partial(StreamingDataset, packed, shuffle=True, epoch_size=100, replication=2)
    loaders = rank_loaders(make, 4, 5)
    assert {(len(loader.dataset), len(loader)) for loader in loaders} == {(50, 10)}
    head = global_batches(loaders, 3)
    state = loaders[3].state_dict()
    assert state["sample_in_epoch"] == 30
    seen = list(itertools.chain(*head, *global_batches(rank_loaders(make, 4, 5, state))))
    assert len(seen) == 200 == 2 * len(set(seen))


def test_four_weighted_sources_on_two_nodes(start, sources, shm_dir, tmp_path):
    program = """
    dist.init_process_group("gloo")
    datasets = [StreamingDataset(path, shuffle=True) for path in sys.argv[2:]]
    weights = [0.8, 0.07, 0.07, 0.07]
    dataset = CombinedStreamingDataset(datasets, weights=weights, iterate_over_all=False)
    loaders = [StreamingDataLoader(dataset, 6), DataLoader(dataset, 6, num_workers=2)]
    epochs = []
    for loader in loaders * 5:
        batches = [(dist.all_reduce(torch.ones(1)), ids([batch]))[1] for batch in loader]
        assert len(batches) == len(loader) == 22
        epochs.append(sum(batches, []))
    Path(sys.argv[1], f"rank{dist.get_rank()}.json").write_text(json.dumps(epochs))
    dist.barrier()
    """
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    agents = [
        start(
            FORKING + program,
            tmp_path,
            *sources,
            launcher=[*torchrun, f"--node-rank={node}"],
            SHMSTREAM_SHM_DIR=str(shm_dir / str(node)),
        )
        for node in range(2)
    ]
    assert [agent.wait() for agent in agents] == [0, 0]
    epochs = [set(itertools.chain(*epoch)) for epoch in zip(*reports(tmp_path, 4), strict=True)]
    assert len(epochs) == 10
    assert all({n for n in epoch if n < 1000} == set(range(400)) for epoch in epochs)
    assert all(sum(n // 1000 == 1 for n in epoch) in range(28, 36) for epoch in epochs)
    assert len(set().union(*epochs)) == 701


CASES = """
    data, other = sys.argv[2:]
    Ours = StreamingDataLoader

    def dataset(path=data, **options):
        return StreamingDataset(path, **{"shuffle": True} | options)

    def look(loader, steps=None):
        if rank == 0:
            list(itertools.islice(loader, steps))
        return loader

    def seed():
        yield Ours(dataset(shuffle_seed=rank), 4)

    def content():
        yield DataLoader(dataset([data, other][rank], shuffle=False), 4, num_workers=1)

    def peek():
        yield look(DataLoader(dataset(), 4), 1)

    def later_peek():
        yield (loader := DataLoader(dataset(), 4, num_workers=1, persistent_workers=True))
        yield look(loader, 0 if rank else 1)

    def long_look():
        yield look(Ours(dataset(), 4), 3)

    def lone_resume():
        yield Ours(dataset(), 4).skip(rank)

    def later_seed():
        for epoch in range(2):
            yield Ours(dataset(shuffle_seed=epoch * rank), 4)

    def harmless_peeks():
        yield look(Ours(dataset(), 4), 1)
        loader = DataLoader(dataset(), 4)
        for epoch in range(2):
            look(loader, 1).dataset.set_epoch(epoch)
            yield loader

    def lone_evaluations():
        train, val = Ours(dataset(), 4), DataLoader(dataset(shuffle=False), 4)
        for epoch in range(2):
            train.set_epoch(epoch)
            yield train
            train.set_epoch(99)
            look(train), look(val)
            if rank == 0:
                list(dataset(other, shuffle_seed=5)), list(dataset(rank=0, world_size=1))
            yield val

    def side_by_side():
        yield zip(*[Ours(dataset(shuffle_seed=seed), 4) for seed in range(40)])

    def separate_runs():
        yield Ours(dataset(shuffle_seed=rank, rank=0, world_size=1), 4)

    def outcome(case, step):
        # Goes on after an error, so that the other rank is not left in a collective.
        errors = []
        for loader in case():
            opened = iter(loader)
            for _ in range(12):
                try:
                    next(opened, None)
                except DisagreementError as error:
                    errors.append(str(error))
                step()
        return errors

    def outcomes(step):
        cases = [seed, content, peek, later_peek, long_look, lone_resume, later_seed]
        cases += [harmless_peeks, lone_evaluations, side_by_side, separate_runs]
        return {case.__name__: outcome(case, step) for case in cases}
"""
EXPECTED = {
    "seed": "shuffle_seed is",
    "content": "fingerprint of the",
    "peek": "epoch 0",
    "later_peek": "epoch 1",
    "long_look": "epoch 1",
    "lone_resume": "from sample 8",
    "later_seed": "shuffle_seed 1",
}


def check_outcomes(directory, expected):
    first, second = reports(directory)
    for case in first:
        errors = first[case] + second[case]
        if case in expected:
            assert any(expected[case] in error for error in errors), (case, errors)
        elif case not in EXPECTED:
            assert errors == [], case


@pytest.fixture
def other(tmp_path):
    return write_numbered(tmp_path / "other", 103, 5, first=1)


@pytest.mark.parametrize("variables", [{}, {"TORCHELASTIC_RUN_ID": "none"}])
def test_ranks_that_disagree_in_a_group(run, plain, other, tmp_path, variables):
    program = """
    def main(own_rank):
        global rank
        rank = own_rank
        return outcomes(lambda: dist.all_reduce(torch.ones(1)))

    launch(main, 2)
    """
    run(FORKING + CASES + program, tmp_path, plain, other, **variables)
    check_outcomes(tmp_path, EXPECTED)


def test_ranks_that_disagree_when_collectives_run_on_subgroups(run, plain, other, tmp_path):
    program = """
    def main(own_rank):
        global rank
        rank = own_rank
        pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        cases = [long_look, lone_resume, harmless_peeks, lone_evaluations]
        step = lambda: dist.all_reduce(torch.ones(1), group=pairs[rank % 2])
        return {case.__name__: outcome(case, step) for case in cases}

    launch(main, 4)
    """
    run(FORKING + CASES + program, tmp_path, write_numbered(tmp_path / "d", 206, 9), other)
    ranks = reports(tmp_path, 4)
    errors = {case: sum((rank[case] for rank in ranks), []) for case in ranks[0]}
    assert errors["harmless_peeks"] == errors["lone_evaluations"] == []
    for case in ("long_look", "lone_resume"):
        assert any("it reads epoch" in error for error in errors[case]), case


def test_agreeing_ranks_are_not_refused_after_sends(run, plain, other, tmp_path):
    program = """
    def main(rank):
        loader, steps = Ours(dataset(), 3), 0
        for epoch in range(6):
            # gloo counts these as it does collectives, so rank 1's count falls behind.
            for _ in range(5 * (rank != 1)):
                (dist.recv if rank else dist.send)(torch.ones(1), 2 - rank)
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                steps += 1
        return steps

    launch(main, 3)
    """
    run(FORKING + CASES + program, tmp_path, plain, other)
    assert reports(tmp_path, 3) == [72] * 3


def test_ranks_that_disagree_without_a_group(run, plain, other, tmp_path):
    program = """
    from support import wait_until

    rank, steps = int(os.environ["RANK"]), itertools.count()
    keeps_the_region = dataset()
    keeps_the_region[0]

    def step():
        number = next(steps)
        Path(sys.argv[1], f"{rank}-{number}").touch()
        wait_until(Path(sys.argv[1], f"{1 - rank}-{number}").exists)

    Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(outcomes(step)))
    """
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run(FORKING + CASES + program, tmp_path, plain, other, launcher=torchrun)
    check_outcomes(
        tmp_path, {case: EXPECTED[case] for case in ("seed", "content", "peek", "later_peek")}
    )


def test_posts_from_before_an_elastic_restart_are_not_believed(run, plain, tmp_path):
    program = """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def attempt(rank, seed):
        client = dist.TCPStore("127.0.0.1", store.port)
        dist.init_process_group("fake", store=client, rank=rank, world_size=2)
        try:
            print(len(list(StreamingDataset(sys.argv[2], shuffle=True, shuffle_seed=seed))))
        except DisagreementError:
            print("refused")
        dist.destroy_process_group()

    import torch.testing._internal.distributed.fake_pg
    for rank, seed, run_id in [(0, 1, "none"), (1, 2, "none"), (1, 2, "")]:
        os.environ["TORCHELASTIC_RUN_ID"] = run_id
        attempt(rank, seed)
    """
    assert run(FORKING + program, tmp_path, plain).split() == ["52", "52", "refused"]


def test_a_lightning_metric_is_the_same_on_any_ranks_and_a_fit_resumes_on_others(run, tmp_path):
    program = """
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.totals, self.seen = torch.nn.Linear(1, 1), torch.zeros(2), []

        def validation_step(self, batch):
            real = batch["id"][~batch["_is_padding"]]
            sums = torch.tensor([real.square().sum(), len(real)])
            self.totals += self.trainer.strategy.reduce(sums, reduce_op="sum")

        def on_validation_epoch_end(self):
            self.log_dict(dict(zip(["sum", "count"], self.totals)))

        def training_step(self, batch):
            self.seen.append(sorted(set(self.all_gather(batch["id"]).flatten().tolist())))
            return self.layer(torch.ones(1)).sum()

        def on_train_end(self):
            if self.global_rank == 0:
                name = f"fit{self.trainer.world_size}.json"
                Path(sys.argv[1], name).write_text(json.dumps(self.seen))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def trainer(devices, **options):
        os.environ["MASTER_PORT"] = str(free_port())
        options |= {"logger": False, "enable_progress_bar": False, "max_epochs": 2}
        return L.Trainer(accelerator="cpu", devices=devices, strategy="ddp_fork", **options)

    def loader(batch_size, **options):
        return StreamingDataLoader(StreamingDataset(sys.argv[2], **options), batch_size)

    torch.set_num_threads(1)
    val = loader(5, sample_info=True)
    results = [trainer(n).validate(Model(), val, verbose=False) for n in (1, 2, 3, 4)]
    saver = ModelCheckpoint(sys.argv[1], "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer(2, callbacks=saver).fit(Model(), loader(6, shuffle=True))
    resumed = trainer(3, enable_checkpointing=False)
    resumed.fit(Model(), loader(4, shuffle=True), ckpt_path=f"{sys.argv[1]}/step=4.ckpt")
    print(json.dumps(results))
    """
    output = run(FORKING + program, tmp_path, write_numbered(tmp_path / "d", 101, 9))
    assert (
        json.loads(output.splitlines()[-1])
        == [[{"sum": sum(n * n for n in range(101)), "count": 101}]] * 4
    )
    whole, resumed = (json.loads((tmp_path / f"fit{n}.json").read_text()) for n in (2, 3))
    assert len(whole) == 18
    assert resumed == whole[4:]

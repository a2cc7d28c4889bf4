"""Feeding a GPU. `make gpu` runs it."""

import itertools
import time
from dataclasses import replace

import pytest
import torch
from contenders import contenders
from workloads import SEQUENCE_LEN, TOKENS, VOCABULARY, Workload

from shmstream import StreamingDataLoader, StreamingDataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LARGE = Workload(
    "large", 4096, 64, {"x": "ndarray:uint8:1048576"}, lambda rng, _: {"x": rng.bytes(1 << 20)}
)


def _per_second(batches, seconds=3):
    """From the second batch, until its copy has finished."""
    batches = iter(batches)
    next(batches)
    torch.cuda.synchronize()
    started, count = time.perf_counter(), 0
    for _ in itertools.takewhile(lambda _: time.perf_counter() - started < seconds, batches):
        torch.cuda.current_stream().synchronize()
        count += 1
    return count / (time.perf_counter() - started)


def _loader(workload):
    dataset = StreamingDataset(workload.directory("mds-own"), shuffle=True, epoch_size=float("inf"))
    return StreamingDataLoader(dataset, workload.batch_size, device="cuda")


def test_share_of_the_bare_bandwidth(report):
    block = torch.empty(LARGE.batch_size << 20, dtype=torch.uint8, pin_memory=True)
    bare = _per_second(block.cuda(non_blocking=True) for _ in itertools.count())
    ours = _per_second(_loader(LARGE))
    rates = [f"{each * block.nbytes / 1e9:.1f} GB/s" for each in (ours, bare)]
    report(f"1 MiB samples: {rates[0]}, {ours / bare:.0%} of a bare copy's {rates[1]}, target 80%")


def test_tokens_against_the_peers(report):
    pytest.importorskip("litdata")
    pytest.importorskip("streaming")
    rates = {}
    for peer in (each for each in contenders(TOKENS) if each.library in ("litdata", "mosaic")):
        loader = peer.make_loader(TOKENS, str(TOKENS.directory(peer.layout)))
        loader.pin_memory = True
        tensors = (batch["tokens"] if isinstance(batch, dict) else batch for batch in loader)
        rates[peer.title] = _per_second(tokens.cuda(non_blocking=True) for tokens in tensors)
    ours, best = _per_second(_loader(TOKENS)), max(rates, key=rates.get)
    report(
        f"tokens on the GPU: {ours * TOKENS.batch_size:,.0f}/s, "
        f"{ours / rates[best]:.1f}x {best}, target 2x"
    )


def test_waiting_in_a_training_step(report):
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    parts = (
        torch.nn.Embedding(VOCABULARY, 768),
        torch.nn.TransformerEncoder(layer, 6),
        torch.nn.Linear(768, VOCABULARY),
    )
    model = torch.nn.Sequential(*parts).cuda()
    optimizer, loader = (
        torch.optim.AdamW(model.parameters()),
        _loader(replace(TOKENS, batch_size=8)),
    )
    for batch in itertools.islice(loader, 200):
        tokens = batch["tokens"].long()
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(tokens[:, : SEQUENCE_LEN - 1])
            loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite().item()
    report(f"training: {loader.stats()['wait_share']:.2%} of the time waiting, target below 1%")

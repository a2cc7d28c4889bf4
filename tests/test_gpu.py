"""What only a real GPU can show. `make gpu` runs it."""

import pytest
import torch
from support import picture, write, write_numbered

from shmstream import Normalize, Resize, StreamingDataLoader, StreamingDataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("wide"), 1024, 128, width=32768)


def stall():
    """Holds up the current stream for a few milliseconds, so that the CPU runs far ahead."""
    torch.cuda._sleep(10_000_000)


def errors_in(batch):
    return (batch["x"] != batch["id"][:, None] + torch.arange(32768, device="cuda")).sum()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_transform": dict}])
def test_the_users_own_late_copies_are_safe(wide, options):
    errors = []
    for batch in StreamingDataLoader(
        StreamingDataset(wide, shuffle=True), 16, pin_memory=True, **options
    ):
        assert all(tensor.is_pinned() for tensor in batch.values())
        stall()
        errors.append(
            errors_in({key: tensor.cuda(non_blocking=True) for key, tensor in batch.items()})
        )
    assert torch.stack(errors).tolist() == [0] * 64


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_transform": dict}])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_batch_on_the_device_outlasts_a_slow_step(wide, options, has_own_stream):
    errors, seen = [], []
    loader = StreamingDataLoader(StreamingDataset(wide, shuffle=True), 16, device="cuda", **options)
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        for batch in loader:
            stall()
            errors.append(errors_in(batch))
            seen.append(batch["id"].clone())
        assert torch.stack(errors).tolist() == [0] * 64
        assert sorted(torch.cat(seen).tolist()) == list(range(1024))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_expanded_tensor_reaches_the_device(plain, workers):
    def expand(batch):
        return batch["id"][:, None].expand(-1, 3)

    options = {"batch_transform": expand, "num_workers": workers, "device": "cuda"}
    found = torch.cat(list(StreamingDataLoader(StreamingDataset(plain), 8, **options)))
    assert found.is_cuda
    assert found.tolist() == [[n] * 3 for n in range(103)]


def test_images_are_normalised_on_the_device(tmp_path):
    path = write(tmp_path / "d", {"image": "jpeg"}, [{"image": picture(0)}] * 2)
    dataset = StreamingDataset(path, images={"image": Resize(8)})
    ((here,), (there,)) = (
        StreamingDataLoader(dataset, 2, device=d, device_transform=Normalize())
        for d in ("cpu", "cuda")
    )
    torch.testing.assert_close(there["image"], here["image"].cuda())


@pytest.mark.parametrize("options", ["pin_memory=True", "device='cuda'"])
def test_cuda_starts_late_and_only_on_the_ranks_gpu(run, plain, options):
    program = f"""
    import sys, torch
    from shmstream import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(sys.argv[1], rank=0, world_size=1)
    list(StreamingDataLoader(dataset, 8))
    loader = StreamingDataLoader(dataset, 8, {options})
    batches = iter(loader)
    assert len(loader) == 13 and not torch.cuda.is_initialized()
    list(batches)
    print([n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)])
    """
    last = torch.cuda.device_count() - 1
    assert run(program, plain, LOCAL_RANK=str(last)).strip() == f"[{last}]"

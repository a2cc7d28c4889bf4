"""What happens when PyTorch drops a private name that shmstream relies on."""

import pytest
from torch.utils.data import DataLoader

from shmstream import StreamingDataset
from shmstream.errors import IntegrationError


def test_a_missing_method_or_an_old_version_is_refused_at_import(run):
    program = """
        import torch, shmstream
        from torch.utils.data.dataloader import _BaseDataLoaderIter

        for version in ("2.5.1", torch.__version__):
            torch.__version__ = version
            try:
                shmstream.StreamingDataset
            except shmstream.ShmStreamError as error:
                print(error)
            _BaseDataLoaderIter._reset = None
            del _BaseDataLoaderIter._reset
    """
    old, gone = run(program).splitlines()
    assert "torch 2.5.1, because it is too old" in old
    assert "it has no torch.utils.data.dataloader._BaseDataLoaderIter._reset" in gone


def test_missing_state_is_an_error_and_no_guess(plain):
    class Forgetful(DataLoader):
        def _get_iterator(self):
            iterator = super()._get_iterator()
            del iterator._drop_last
            return iterator

    class Lazy(StreamingDataset):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(IntegrationError, match="_drop_last"):
        list(Forgetful(Lazy(plain), 4))

"""Builds the `Consumer` of a call from the libraries that are on the call stack."""

from torch.utils.data import get_worker_info

from shmstream._integrations import _accelerate, _lightning, _torch
from shmstream._integrations._consumer import CALL, Consumer, Trainer


def find_trainer(core: object, has_loader: bool = True) -> Trainer:
    if get_worker_info() is not None:
        # A forked worker still has its parent's frames. Only torchdata asks a worker for states.
        return Trainer(splits_again=_accelerate.is_splitting, saves_unasked=True, ends_epochs=True)
    is_torchdata_saving = _torch.is_saving()
    return _accelerate.find_trainer(core, has_loader)._replace(
        fit=_lightning.training(),
        overfits=_lightning.is_overfitting(),
        saves_unasked=is_torchdata_saving or _lightning.is_saving(),
        saves_in_time=is_torchdata_saving,
        ends_epochs=_torch.is_restoring(),
    )


def find_consumer(core: object, is_reading: bool) -> Consumer:
    """Of a call to the dataset with this core. A `StreamingDataLoader` around it has said so."""
    call = CALL.get()
    if call is not None and call.consumer.reads(core):
        loader: Consumer | None = call.consumer
    elif is_reading:
        loader = _torch.iterating_loader() or (call.consumer if call else None)
    else:
        loader = _torch.measuring_loader()
    return (loader or Consumer())._replace(trainer=find_trainer(core, loader is not None))

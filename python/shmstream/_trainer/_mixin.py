"""The mixin."""

import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from shmstream._dataset._dataset import StreamingDataset
from shmstream._integrations import _transformers
from shmstream._integrations._consumer import Consumer
from shmstream._loader._loader import StreamingDataLoader
from shmstream._trainer import _trl
from shmstream._trainer._evaluation import EvaluationLoader, in_stored_order
from shmstream._trainer._inputs import ModelInputs
from shmstream.errors import ConfigError

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

_DATASETS = ("train_dataset", "eval_dataset")


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes a Transformers Trainer read each `StreamingDataset` with a `StreamingDataLoader`.

    Put it before the trainer: `class Trainer(shmstream.TrainerMixin, trl.SFTTrainer): ...`.

    Each rank reads its own share. Unless the trainer is given a `data_collator`, Rust threads
    assemble the batches, as the dataset's `ragged`, `max_tokens` or `pack` says. Evaluation and
    prediction count each sample once, in the stored order. Other datasets are left to the trainer.
    """

    eval_dataset: Any
    gather_function: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _transformers.check()
        # All by name, so that the datasets can be found.
        names = _positional_names(type(self))[: len(arguments)]
        options = dict(**dict(zip(names, arguments, strict=True)), **options)
        if options.get("formatting_func") and _is_streamed(options.get("train_dataset")):
            raise ConfigError("formatting_func does not apply to a StreamingDataset: store tokens")
        hidden = options.keys() & _DATASETS if _trl.is_trl(self) else set()
        super().__init__(**options | {name: _trl.hidden(options[name]) for name in hidden})
        for name in hidden:
            setattr(self, name, _trl.restored(options[name], getattr(self, name)))
        self.__default_collator = None if options.get("data_collator") else self.data_collator

    def get_train_dataloader(self) -> Any:
        if not _is_streamed(self.train_dataset):
            return super().get_train_dataloader()
        return self.__loader(
            StreamingDataLoader,
            self.train_dataset,
            _transformers.train_batch_size(self),
            drop_last=self.args.dataloader_drop_last and not _is_batched(self.train_dataset),
            persistent_workers=self.args.dataloader_persistent_workers,
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not _is_streamed(dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self.__evaluation_loader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_streamed(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self.__evaluation_loader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        if not isinstance(dataloader, StreamingDataLoader):
            return super().num_examples(dataloader)
        return dataloader.dataset.epoch_size

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        given = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
        if not (_trl.is_trl(self) and all(isinstance(each, StreamingDataset) for each in given)):
            return super().evaluate(eval_dataset, *arguments, **options)
        # TRL would prepare an argument, but takes its attribute as prepared.
        own, self.eval_dataset = self.eval_dataset, eval_dataset
        try:
            return super().evaluate(None, *arguments, **options)
        finally:
            self.eval_dataset = own

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        if self.args.eval_use_gather_object:
            raise ConfigError("eval_use_gather_object does not go with a StreamingDataset")
        gather, averages = self.gather_function, self.args.average_tokens_across_devices
        self.gather_function = functools.partial(dataloader.gather, self.accelerator)
        # A rank's loss must be that of its own samples, by whose number it is weighted.
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = gather, averages
        rows = torch.tensor([dataloader.rows_so_far], device=self.accelerator.device)
        samples = int(self.accelerator.gather(rows).sum()) // self.__replicas()
        return output._replace(num_samples=samples)

    def __evaluation_loader(self, dataset: StreamingDataset) -> StreamingDataLoader:
        dataset = in_stored_order(dataset, "drop" if self.args.dataloader_drop_last else "exact")
        return self.__loader(EvaluationLoader, dataset, self.args.eval_batch_size)

    def __replicas(self) -> int:
        return int(self.get_tp_size() * self.get_cp_size())

    def __loader(
        self, kind: type[StreamingDataLoader], dataset: StreamingDataset, size: int, **options: Any
    ) -> StreamingDataLoader:
        args, shares = self.args, dataset._core.ranks(Consumer(), is_reading=False).world_size
        if shares * self.__replicas() != args.world_size:
            raise ConfigError(
                f"the dataset splits itself among {shares} ranks, but the trainer has "
                f"{args.world_size // self.__replicas()} that need different batches: give the "
                "dataset their process_group, and no other ranks"
            )
        if _trl.is_trl(self):
            _trl.check_settings(args, dataset)
        request = dataset._column_request()
        # Lists that a transform makes need padding, which the trainer's own collator may do.
        is_native = request.ragged or request.for_all or not dataset._runs_users_code()
        if is_native and self.data_collator is self.__default_collator:
            options["device_transform"] = self.__model_inputs(dataset)
        else:
            options["collate_fn"] = _transformers.collator(self)
        size = size // shares if self.accelerator.split_batches else size
        return kind(
            dataset,
            None if _is_batched(dataset) else size,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            device=args.device if args.device.type == "cuda" else None,
            **options,
        )

    def __model_inputs(self, dataset: StreamingDataset) -> ModelInputs:
        model, grouping = self.model, dataset._column_request().grouping
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        generates = hasattr(model, "can_generate") and model.can_generate()
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        masks = ["assistant_masks"]
        if getattr(self.args, "completion_only_loss", None) is not False:
            masks.append("completion_mask")
        if is_packed := grouping is not None and grouping.is_packed:
            _check_packing(dataset, ["labels", *masks])
        return ModelInputs(
            main=getattr(model, "main_input_name", "input_ids"),
            token_column=grouping.column if grouping else "tokens",
            columns=_transformers.used_columns(self),
            keywords=None if takes_any else frozenset(parameters),
            predicts_tokens=not model.config.is_encoder_decoder if generates else is_packed,
            label_masks=tuple(masks),
            pad_token_id=getattr(tokenizer, "pad_token_id", None),
            max_length=self.args.max_length if _trl.is_trl(self) else None,
        )


def _positional_names(trainer: type) -> list[str]:
    """Those of the first constructor after the mixin that does not only pass its arguments on."""
    for kind in trainer.__mro__[trainer.__mro__.index(TrainerMixin) + 1 :]:
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
        if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
            return names
    raise ConfigError("TrainerMixin goes before a Trainer among the bases of a class")


def _check_packing(dataset: StreamingDataset, label_columns: list[str]) -> None:
    shards, request = dataset._core.selected.shards, dataset._column_request()
    if request.grouping is not None and request.grouping.extra:
        raise ConfigError("a Transformers model shifts its own labels: omit next_token")
    unread = shards.varying_columns.intersection(label_columns) - request.ragged.keys()
    if unread and shards.columns is None:
        raise ConfigError(
            f"pack would leave out the column {min(unread)!r}, and the model would learn from "
            "every token: give the dataset the columns= to read"
        )


def _is_streamed(dataset: Any) -> bool:
    """Behind an `__iter__` that changes the count, only Accelerate's loader keeps steps equal."""
    return isinstance(dataset, StreamingDataset) and not dataset._may_change_count()


def _is_batched(dataset: StreamingDataset) -> bool:
    return dataset._core.settings.is_batched

"""Turns a batch of the Rust threads into the keywords of a Transformers model."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shmstream._columns._structure import SUFFIXES
from shmstream.errors import ConfigError

# The label that no loss counts.
IGNORED = -100

_Batch = dict[str, Any]


@dataclass(frozen=True)
class ModelInputs:
    # The model's name for its main input, and the column to take if the batch has no such name.
    main: str
    token_column: str
    # The columns to keep, and the keywords that the model takes. None stands for all.
    columns: frozenset[str] | None
    keywords: frozenset[str] | None
    # Whether the tokens are their own labels, if there are no others.
    predicts_tokens: bool
    # The columns whose zeros mark tokens that have no label.
    label_masks: tuple[str, ...]
    pad_token_id: int | None
    # The most tokens of a document. Packed rows have their own length.
    max_length: int | None

    def __call__(self, stored: Any) -> _Batch:
        batch = self._renamed(stored)
        added: _Batch = {}
        if "labels" in batch:
            batch["labels"] = _filled(batch, "labels", IGNORED)
        if has_tokens := "input_ids" in batch and self.main == "input_ids":
            batch["input_ids"] = _filled(batch, "input_ids", self.pad_token_id)
            if self.predicts_tokens and "labels" not in batch:
                batch["labels"] = self._labels(batch)
        if f"{self.main}_offsets" in batch:
            added = self._join(batch)
        elif f"{self.main}_lengths" in batch or has_tokens:
            added = {"attention_mask": self._attention_mask(batch)}
            self._truncate(batch, added)
        beside = {f"{name}_{suffix}" for name in batch for suffix in SUFFIXES}
        columns = batch.keys() - beside if self.columns is None else self.columns
        return _only(batch, columns) | _only(added, self.keywords)

    def _renamed(self, stored: Any) -> _Batch:
        batch = dict(stored) if isinstance(stored, Mapping) else {self.main: stored}
        names = {"label": "labels", "label_ids": "labels"}
        names |= {self.token_column: self.main} if self.main == "input_ids" else {}
        for old, new in names.items():
            if old in batch and new not in batch:
                for ending in ("", *(f"_{suffix}" for suffix in SUFFIXES)):
                    if old + ending in batch:
                        batch[new + ending] = batch.pop(old + ending)
        for name in batch.keys() & {"input_ids", "labels", "token_type_ids"}:
            if isinstance(values := batch[name], Tensor):
                batch[name] = values.float() if values.is_floating_point() else values.long()
        return batch

    def _labels(self, batch: _Batch) -> Tensor:
        labels: Tensor = _filled(batch, "input_ids", IGNORED)
        for name in self.label_masks:
            if name in batch:
                labels = labels.masked_fill(batch[name] == 0, IGNORED)
        return labels

    def _attention_mask(self, batch: _Batch) -> Tensor:
        if "attention_mask" in batch:
            mask: Tensor = _filled(batch, "attention_mask", 0)
        elif f"{self.main}_lengths" in batch:
            mask = ~_is_padding(batch[self.main], batch[f"{self.main}_lengths"])
        else:
            mask = torch.ones_like(batch[self.main])
        return mask.long()

    def _truncate(self, *batches: _Batch) -> None:
        shape = batches[0][self.main].shape
        if self.max_length is not None and shape[1] > self.max_length:
            for batch in batches:
                batch |= {n: batch[n][:, : self.max_length] for n in _per_token(batch, shape)}

    def _join(self, batch: _Batch) -> _Batch:
        """Makes one row of all the documents, and gives the keywords that keep them apart."""
        tokens, offsets = batch[self.main], batch[f"{self.main}_offsets"]
        longest = int(batch[f"{self.main}_max_length"])
        lengths = batch.get(f"{self.main}_lengths")
        if lengths is None and self.max_length is not None and longest > self.max_length:
            raise ConfigError(
                f"a document has {longest} tokens, and joined documents are not cut to "
                f"max_length={self.max_length}: pass max_length=None, or ragged='pad'"
            )
        names = _per_token(batch, tokens.shape)
        if lengths is not None and "labels" in names:
            batch["labels"] = batch["labels"].masked_fill(_is_padding(tokens, lengths), IGNORED)
        batch |= {name: batch[name].reshape(1, -1) for name in names}
        # The size spares a GPU from waiting for it.
        documents = torch.repeat_interleave(offsets.diff(), output_size=tokens.numel())
        positions = torch.arange(tokens.numel(), device=tokens.device) - offsets[documents]
        if "labels" in names:
            # The model would predict a document's first token from the document before.
            batch["labels"] = batch["labels"].masked_fill(positions == 0, IGNORED)
        # With a mask, a model does not look at the positions for the documents' ends.
        batch.pop("attention_mask", None)
        return {
            "position_ids": positions[None],
            "seq_idx": documents[None].int(),
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
            **dict.fromkeys(("max_length_q", "max_length_k"), longest),
        }


def _is_padding(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(values.shape[1], device=values.device) >= lengths[:, None]


def _filled(batch: _Batch, name: str, value: int | None) -> Any:
    """The column, with that value as its padding."""
    values, lengths = batch[name], batch.get(f"{name}_lengths")
    if lengths is None or value is None:
        return values
    is_padding = _is_padding(values, lengths)
    return values.masked_fill(is_padding.view(*is_padding.shape, *[1] * (values.ndim - 2)), value)


def _per_token(batch: _Batch, shape: torch.Size) -> list[str]:
    return [
        name for name, each in batch.items() if isinstance(each, Tensor) and each.shape == shape
    ]


def _only(batch: _Batch, names: Container[str] | None) -> _Batch:
    return {name: value for name, value in batch.items() if names is None or name in names}

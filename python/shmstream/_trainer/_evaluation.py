"""Evaluation in which each sample counts once, although all ranks must take equal steps."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shmstream._cluster._identity import Identity
from shmstream._dataset._dataset import StreamingDataset
from shmstream._integrations import _accelerate
from shmstream._integrations._consumer import Consumer
from shmstream._loader._loader import StreamingDataLoader
from shmstream._order._next_pass import NextPass
from shmstream._trainer._inputs import IGNORED


def in_stored_order(dataset: StreamingDataset, tail: str) -> StreamingDataset:
    """A copy at the start of its first epoch. A pass over the original may be under way."""
    same = copy.copy(dataset)
    same._core.cursor.move(NextPass())
    same.shuffle, same.tail = False, tail
    return same


class EvaluationLoader(StreamingDataLoader):
    """A rank that runs out of samples a step early gets a batch that `gather` leaves out."""

    # For Accelerate, which then tells `batch_eval_metrics` of the last step and cuts nothing.
    end_of_dataloader = False
    remainder = 0
    # How many samples count in this rank's latest batch, and in all of its batches so far.
    rows = 0
    rows_so_far = 0

    def __len__(self) -> int:
        order = self.dataset._core.order(self._consumer(), is_reading=False)
        return order.layout.steps(order.start_of(0).length)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        from accelerate.utils import find_batch_size  # type: ignore[import-untyped]

        self.set_epoch(0)
        steps, self.rows_so_far = len(self), 0
        samples = len(self.dataset)
        with _accelerate.open_loop(self):
            for step, batch in itertools.zip_longest(range(steps), super().__iter__()):
                if batch is None:
                    self.rows, batch = 0, self._filler()
                elif self.batch_size is None:
                    self.rows = find_batch_size(batch)
                else:
                    self.rows = min(self.batch_size, samples - self.rows_so_far)
                self.rows_so_far += self.rows
                self.end_of_dataloader = step == steps - 1
                yield batch

    def gather(self, accelerator: Any, results: Any) -> Any:
        """All ranks' results for the samples of the latest step, in the order of the samples."""
        from accelerate.utils import recursively_apply

        rank = self.dataset._core.ranks(Consumer(), is_reading=False).rank

        def gather_tensor(tensor: Tensor) -> Tensor:
            own = (tensor if tensor.ndim else tensor[None])[: self.rows]
            shares = torch.tensor([[rank, len(own)]], device=accelerator.device)
            shares = accelerator.gather(shares).tolist()
            padded = own.new_zeros(max(rows for _, rows in shares), *own.shape[1:])
            padded[: len(own)] = own
            parts = accelerator.gather(padded).chunk(len(shares))
            # Replicas have the same rank, and count once.
            by_rank = {n: part[:rows] for (n, rows), part in zip(shares, parts, strict=True)}
            return torch.cat([by_rank[n] for n in sorted(by_rank)])

        return recursively_apply(gather_tensor, results)

    def _filler(self) -> Any:
        """The dataset's first batch, without labels for tokens."""
        alone = in_stored_order(self.dataset, "exact")
        alone._core.identity = Identity((0, 1), job_id=alone._core.identity.job_id)
        options: dict[str, Any] = {"device": self.device, "device_transform": self.device_transform}
        loader = StreamingDataLoader(alone, self.batch_size, collate_fn=self.collate_fn, **options)
        batch = next(iter(loader))
        # TRL's accuracy counts the labelled tokens of all ranks.
        if isinstance(labels := batch.get("labels"), Tensor) and labels.ndim > 1:
            batch["labels"] = torch.full_like(labels, IGNORED)
        return batch

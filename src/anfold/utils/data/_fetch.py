"""Reading one batch, in the main process or in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.utils.data._collate import default_collate
from anfold.utils.data.dataset import IterableDataset, Subset, TensorDataset
from anfold.utils.data.sampler import BatchSampler


@dataclass
class Fetcher:
    """Turns requests into batches. A request is a list of indices, one index if not `batched`, or None for a stream."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    stream: Iterator[Any] | None = None

    def fetch(self, request: Any) -> list[Any]:
        """A list of the one batch, or an empty list at the end of a stream."""
        try:
            return self._fetch(request)
        except StopIteration as cause:  # it would pass for the end of the epoch
            raise error(RuntimeError, "DataLoader", "the dataset or collate_fn raised StopIteration") from cause

    def _fetch(self, request: Any) -> list[Any]:
        if isinstance(self.dataset, IterableDataset):
            return self._from_stream()
        if not self.batched:
            return [self.collate(self.dataset[request])]
        dataset, indices = self.dataset, request
        while type(dataset).__getitem__ is Subset.__getitem__ and not hasattr(dataset, "__getitems__"):
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if getattr(dataset, "__getitems__", None):
            return [self.collate(dataset.__getitems__(indices))]
        if self.collate is default_collate and _is_plain_tensors(dataset):
            return [list(dataset[api.tensor([int(index) for index in indices])])]  # one gather for each tensor
        return [self.collate([dataset[index] for index in indices])]

    def _from_stream(self) -> list[Any]:
        if self.stream is None:
            self.stream = iter(())  # a stream that fails to open does so once
            self.stream = iter(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))
        return [self.collate(samples if self.batched else samples[0]) for samples in itertools.islice(self.stream, 1)]


def _is_plain_tensors(dataset: Any) -> bool:
    inherited = type(dataset).__getitem__ is TensorDataset.__getitem__
    return inherited and all(isinstance(tensor, Tensor) for tensor in dataset.tensors)

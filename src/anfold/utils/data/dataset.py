"""Datasets: samples by index, or as a stream."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor

__all__ = ["ConcatDataset", "Dataset", "IterableDataset", "Subset", "TensorDataset", "random_split"]

_T = TypeVar("_T", covariant=True)


class Dataset(Generic[_T]):
    """Samples by index. A subclass defines `__getitem__`, and `__len__` for the usual samplers."""

    def __getitem__(self, index: Any) -> _T:
        raise error(NotImplementedError, type(self).__name__, "does not define __getitem__")

    def __add__(self, other: Dataset[_T]) -> ConcatDataset[_T]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_T]):
    """A stream of samples. A subclass defines `__iter__`, and uses `get_worker_info` to share it among workers."""

    def __iter__(self) -> Iterator[_T]:
        raise error(NotImplementedError, type(self).__name__, "does not define __iter__")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample n is row n of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(tensor) for tensor in tensors}) > 1:
            lengths = [len(tensor) for tensor in tensors]
            raise error(AssertionError, "TensorDataset", f"size mismatch between tensors of lengths {lengths}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[_T]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[_T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, idx: Any) -> _T:
        return self.dataset[[self.indices[i] for i in idx] if isinstance(idx, list) else self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[_T]):
    """Several datasets, one after the other."""

    def __init__(self, datasets: Iterable[Dataset[_T]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise error(AssertionError, "ConcatDataset", "expected one or more datasets that can be indexed")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, idx: int) -> _T:
        place = range(len(self))[idx]
        number = bisect.bisect_right(self.cumulative_sizes, place)
        sample: _T = self.datasets[number][place - (self.cumulative_sizes[number - 1] if number else 0)]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(dataset: Any, lengths: Sequence[float], generator: api.Generator | None = None) -> list[Subset[Any]]:
    """Deal a dataset at random into parts of these lengths, or of these shares if they add up to 1."""
    total, counts = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for number in range(total - sum(counts)):
            counts[number % len(counts)] += 1
    if sum(counts) != total or min(lengths, default=0) < 0:
        message = f"lengths {list(lengths)} add up neither to 1 nor to the dataset's length, {total}"
        raise error(ValueError, "random_split", message)
    order = iter(api.randperm(total, generator=generator).tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]

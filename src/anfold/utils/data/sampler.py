"""Samplers: the order in which a dataset is read. Without a generator of their own they draw from the default one."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from anfold._core.functions import api
from anfold._core.ir.dtypes import float64
from anfold._core.support.errors import error, warn
from anfold._core.tensor.handle import Tensor

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_T = TypeVar("_T", covariant=True)

ROUND_SIZE = 1 << 16  # indices drawn at once: a few milliseconds, and two megabytes as a list


def _check_count(caller: str, name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count <= 0:
        raise error(ValueError, caller, f"{name} must be a positive integer, got {count!r}")


def _in_rounds(
    draw: Callable[[int, api.Generator | None], Tensor], count: int, round_size: int, generator: api.Generator | None
) -> Iterator[int]:
    """`count` indices, drawn a round at a time as they are asked for."""
    if count > round_size:  # how far a loader reads ahead must change neither these draws nor the model's
        generator = api.Generator().manual_seed(int(api.randint(2**62, (), generator=generator)))
    for start in range(0, count, round_size):
        yield from draw(min(round_size, count - start), generator).tolist()


class Sampler(Generic[_T]):
    """A subclass defines `__iter__`, and `__len__` if the loader's length is wanted."""

    def __iter__(self) -> Iterator[_T]:
        raise error(NotImplementedError, type(self).__name__, "does not define __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a new random order each time. Without `replacement`, none repeats until all have come.

    `num_samples` is how many one pass gives, by default the length. `generator` is what they are drawn from.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: api.Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _check_count("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size = len(self.data_source)
        _check_count("RandomSampler", "the length of data_source", size)

        def draw(count: int, generator: api.Generator | None) -> Tensor:
            if self.replacement:
                return api.randint(size, (count,), generator=generator)
            return api.randperm(size, generator=generator)[:count]

        return _in_rounds(draw, self.num_samples, ROUND_SIZE if self.replacement else size, self.generator)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: api.Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[place] for place in api.randperm(len(self), generator=self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices drawn from `generator` in proportion to `weights`, which repeat only with `replacement`."""

    def __init__(
        self,
        weights: Sequence[float],
        num_samples: int,
        replacement: bool = True,
        generator: api.Generator | None = None,
    ) -> None:
        _check_count("WeightedRandomSampler", "num_samples", num_samples)
        self.weights = api.as_tensor(weights, dtype=float64)
        if self.weights.ndim != 1:
            raise error(ValueError, "WeightedRandomSampler", f"weights must be 1-d, got {list(self.weights.shape)}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        def draw(count: int, generator: api.Generator | None) -> Tensor:
            return api.multinomial(self.weights, count, self.replacement, generator=generator)

        round_size = max(ROUND_SIZE, len(self.weights)) if self.replacement else self.num_samples
        return _in_rounds(draw, self.num_samples, round_size, self.generator)

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` indices from another sampler. The last may be shorter, unless `drop_last`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        _check_count("BatchSampler", "batch_size", batch_size)
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return _Batches(iter(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + bool(rest and not self.drop_last)


class _Batches(Iterator[list[Any]]):
    """Unlike a generator, this goes on after its source has raised, and keeps the entries gathered until then."""

    def __init__(self, source: Iterator[Any], size: int, drop_last: bool) -> None:
        self._source, self._size, self._least = source, size, size if drop_last else 1
        self._batch: list[Any] = []
        self._cut_short = False

    def __next__(self) -> list[Any]:
        if self._cut_short:
            self._cut_short = False
            warn("DataLoader", "a generator cannot go on after an error, so its stream ends here. Catch it inside")
        try:
            self._batch.extend(itertools.islice(self._source, self._size - len(self._batch)))
        except BaseException:
            self._cut_short = inspect.isgenerator(self._source)
            raise
        batch, self._batch = self._batch, []
        if len(batch) < self._least:
            raise StopIteration
        return batch

"""The loader: a dataset, an order and a way to collate."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold.utils.data._collate import default_collate, default_convert
from anfold.utils.data._fetch import Fetcher
from anfold.utils.data._workers import Prefetcher, Workers
from anfold.utils.data.dataset import Dataset, IterableDataset
from anfold.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate", "default_convert"]

_T = TypeVar("_T", covariant=True)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise error(ValueError, "DataLoader", message)


class DataLoader(Generic[_T]):
    """Batches of a dataset, fetched here or, with `num_workers`, ahead of time by other processes.

    The order is the dataset's, a random one from `generator` with `shuffle`, or that of `sampler`. It is cut into lists
    of `batch_size`, without a short last one if `drop_last`, unless `batch_sampler` gives the lists. `collate_fn` makes
    a batch of each list's samples. With `batch_size=None` samples come one by one.

    Each worker is seeded, calls `worker_init_fn(id)`, and stays `prefetch_factor` batches ahead. It ends with the epoch
    unless `persistent_workers`. `multiprocessing_context` says how it starts, and `timeout` is the most seconds to wait
    for a batch, if not 0. After an error from one batch, `next` goes on with the following one.

    Batches always come in order. `pin_memory` is a hint about speed, and batches stay in ordinary memory.
    """

    def __init__(
        self,
        dataset: Dataset[_T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: api.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        _require(num_workers >= 0 and timeout >= 0, "num_workers and timeout must not be negative")
        _require(num_workers or prefetch_factor is None, "prefetch_factor needs num_workers > 0")
        _require(num_workers or not persistent_workers, "persistent_workers needs num_workers > 0")
        _require(prefetch_factor is None or prefetch_factor > 0, "prefetch_factor must be positive")
        _require(sampler is None or not shuffle, "give either sampler or shuffle")
        _require(batch_size is not None or not drop_last, "drop_last needs a batch_size")
        source: Any = dataset
        self.dataset = source
        if batch_sampler is not None:
            alone = batch_size == 1 and not shuffle and sampler is None and not drop_last
            _require(alone, "batch_sampler excludes batch_size, shuffle, sampler and drop_last")
            batch_size = None
        if isinstance(dataset, IterableDataset):
            plain = not shuffle and sampler is None and batch_sampler is None
            _require(plain, "an IterableDataset has its own order, so it takes no shuffle, sampler or batch_sampler")
        elif sampler is None:
            sampler = RandomSampler(source, generator=generator) if shuffle else SequentialSampler(source)
        if batch_size is not None:
            batch_sampler = BatchSampler(source if sampler is None else sampler, batch_size, drop_last)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.multiprocessing_context, self.persistent_workers = multiprocessing_context, persistent_workers
        self.pin_memory, self.in_order = pin_memory, in_order
        self._workers: Workers | None = None

    def __setattr__(self, name: str, value: object) -> None:
        built_in = name in ("batch_size", "sampler", "drop_last") and hasattr(self, "_workers")
        _require(not built_in, f"{name} should not be set after the loader is made. Make another")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._order())

    def __iter__(self) -> Iterator[Any]:
        # Drawn with or without workers, so that their number changes no other random draw.
        seed = int(api.randint(2**62, (), generator=self.generator))
        requests = itertools.repeat(None) if isinstance(self.dataset, IterableDataset) else iter(self._order())
        fetcher = Fetcher(
            self.dataset, self.collate_fn, self.batch_sampler is not None, self.batch_size, self.drop_last
        )
        if self.num_workers:
            batches = Prefetcher(self._workers_for(fetcher, seed), requests, self.prefetch_factor or 1, self.timeout)
            return _Epoch(self, batches.fetch)
        return _Epoch(self, functools.partial(_fetch_here, fetcher, requests))

    def _order(self) -> Any:
        return next(order for order in (self.batch_sampler, self.sampler, self.dataset) if order is not None)

    def _workers_for(self, fetcher: Fetcher, seed: int) -> Workers:
        workers = self._workers
        if workers is None or not workers.are_sound():
            workers = Workers(fetcher, self.num_workers, seed, self.worker_init_fn, self.multiprocessing_context)
        self._workers = workers if self.persistent_workers else None
        return workers


def _fetch_here(fetcher: Fetcher, requests: Iterator[Any]) -> list[Any]:
    for request in requests:
        return fetcher.fetch(request)
    return []


class _Epoch:
    """One pass over a loader. It is no generator, because it must go on after an error that the loop has caught."""

    def __init__(self, loader: DataLoader[Any], fetch: Callable[[], list[Any]]) -> None:
        self._loader, self._fetch = loader, fetch

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        for batch in self._fetch():
            return batch
        self._fetch = list  # drops the workers, which ends them unless the loader keeps them
        raise StopIteration

    def __len__(self) -> int:
        return len(self._loader)

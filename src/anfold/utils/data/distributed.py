"""Gives each rank its own part of a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

from anfold import distributed
from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold.utils.data.sampler import Sampler

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index, from `rank` on, of an order that all ranks share. Both default to the job's.

    With `shuffle` the order is drawn from `seed` and the epoch, so call `set_epoch` to shuffle anew. All ranks get
    equally many: the order wraps around to fill the last round, or with `drop_last` leaves it out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            message = f"rank must be from 0 to {self.num_replicas - 1}, got {self.rank}"
            raise error(ValueError, "DistributedSampler", message)
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        rounds, rest = divmod(len(dataset), self.num_replicas)
        self.num_samples = rounds + bool(rest and not drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            order = api.randperm(len(order), generator=api.Generator().manual_seed(self.seed + self.epoch)).tolist()
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. All ranks must give the same `epoch`."""
        self.epoch = epoch

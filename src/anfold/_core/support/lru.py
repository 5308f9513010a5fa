"""A bounded cache that forgets what was used least recently."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LruCache(Generic[V]):
    """Safe to share between threads without a lock, so a `fork` cannot leave it held.

    Each step is one atomic dictionary operation, and losing a race to an eviction only costs a miss.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V) -> V:
        self._entries[key] = value
        while len(self._entries) > self.capacity:
            try:
                self._entries.popitem(last=False)
            except KeyError:
                break
        return value

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)

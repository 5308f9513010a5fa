"""Checks indices that are real when their call is matched. PyTorch then makes a bad call, and raises at its line."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from anfold._pytorch.translating.translation import IndexCheck

_LISTED = 64  # up to this many indices, Python finds the extremes sooner than PyTorch does


def indices_are_valid(inputs: Sequence[torch.Tensor], checks: Sequence[IndexCheck]) -> bool:
    for number, low, high, ignored in checks:
        index = inputs[number]
        if 0 < index.numel() <= _LISTED and 0 < index.ndim <= 2:
            values = index.tolist() if index.ndim == 1 else [*itertools.chain.from_iterable(index.tolist())]
            least, most = min(values), max(values)
        else:
            least, most = (each.item() for each in index.aminmax())
        if not low <= least <= most < high and (
            ignored is None or not (((index >= low) & (index < high)) | (index == ignored)).all()
        ):
            return False
    return True

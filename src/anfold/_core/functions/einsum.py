"""Einstein summation, as a sequence of pairwise contractions."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from anfold._core.ops.primitives.contraction import Contract
from anfold._core.tensor.arguments import check_limits, refuse, tensors_of
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert, result_dtype
from anfold._core.tensor.public import public

__all__ = ["einsum"]

Label: TypeAlias = str | int  # a letter, or the place of an axis under the ellipsis, counted from its end

LETTERS = string.ascii_uppercase + string.ascii_lowercase
SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Factor(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def summed_except(self, needed: set[Label]) -> Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        tensor = self.tensor.sum(axes, dtype=self.tensor._dtype) if axes else self.tensor
        return Factor(tensor, [label for label in self.labels if label in needed])


def _labels(subscripts: str, rank: int | None, most_hidden: int = 0) -> list[Label]:
    """The labels of an operand of `rank`, or of the result, whose ellipsis stands for `most_hidden` axes."""
    if (match := SUBSCRIPTS.fullmatch(subscripts)) is None:
        raise refuse(f"subscripts are letters and at most one ellipsis, got {subscripts!r}")
    before, ellipsis, after = match.groups()
    hidden = most_hidden if rank is None else rank - len(before + after)
    if rank is not None and (hidden < 0 or (hidden and not ellipsis)):
        raise refuse(f"the subscripts {subscripts!r} do not fit an operand of {rank} dimensions")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Factor], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise refuse(f"the equation {equation!r} names {len(terms)} operands, got {len(operands)}")
    factors = [Factor(operand, _labels(term, len(operand._shape))) for term, operand in zip(terms, operands)]
    uses = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        right = "..." + "".join(letter for letter in LETTERS if uses[letter] == 1)
    output = _labels(right, None, sum(isinstance(label, int) for label in uses))
    if len(set(output)) != len(output) or not all(uses[label] for label in output):
        raise refuse(f"each subscript of the result must appear once in it and also in an operand, got {equation!r}")
    return factors, output


def _without_repeats(factor: Factor) -> Factor:
    tensor, labels = factor
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first = labels.index(label)
        second = labels.index(label, first + 1)
        if tensor._shape[first] != tensor._shape[second]:
            raise refuse(
                f"the repeated subscript {label!r} has sizes {tensor._shape[first]} and {tensor._shape[second]}"
            )
        tensor = tensor.diagonal(0, first, second)
        labels = [*[other for axis, other in enumerate(labels) if axis not in (first, second)], label]
    return Factor(tensor, labels)


def _extents(factors: Sequence[Factor]) -> dict[Label, int]:
    extents: dict[Label, int] = {}
    for factor in factors:
        for label, extent in zip(factor.labels, factor.tensor._shape):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                name = "the ellipsis" if isinstance(label, int) else f"subscript {label!r}"
                raise refuse(f"{name} has the sizes {extents[label]} and {extent}, which do not broadcast")
    return extents


def _without_broadcast_axes(factor: Factor, extents: dict[Label, int]) -> Factor:
    labels = [label for label, extent in zip(factor.labels, factor.tensor._shape) if extent == extents[label]]
    if labels == factor.labels:
        return factor
    return Factor(factor.tensor.reshape([extents[label] for label in labels]), labels)


def _contracted(left: Factor, right: Factor, needed: set[Label], extents: dict[Label, int]) -> Factor:
    left, right = left.summed_except(needed | set(right.labels)), right.summed_except(needed | set(left.labels))
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in factor.labels if label not in shared] for factor in (left, right))
    labels = batch + rows + columns
    check_limits(tuple(extents[label] for label in labels))
    if depth:
        operands = left.ordered(batch + rows + depth), right.ordered(batch + depth + columns)
        return Factor(apply(Contract(len(batch), len(depth)), *operands), labels)
    first, second = (
        factor.ordered([label for label in labels if label in factor.labels]).reshape(
            [extents[label] if label in factor.labels else 1 for label in labels]
        )
        for factor in (left, right)
    )
    return Factor(first * second, labels)


def _from_sublists(args: Sequence[Any]) -> tuple[str, Sequence[Tensor]]:
    """The equation for `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def spelled(sublist: Sequence[Any]) -> str:
        if any(entry is not ... and entry not in range(len(LETTERS)) for entry in sublist):
            raise refuse(f"subscripts must be from 0 to {len(LETTERS) - 1}, got {list(sublist)}", ValueError)
        return "".join("..." if entry is ... else LETTERS[entry] for entry in sublist)

    result = f"->{spelled(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(spelled, args[1::2])) + result, args[:-1:2]


@public
def einsum(*args: Any) -> Tensor:
    """Sums of products by labelled axes, as in `einsum("bij,bjk->bik", a, b)`.

    The equation has a letter for each axis of each operand, and `...` for axes that broadcast. Letters that the result
    lacks are summed over. Without `->`, the result has the letters that occur once, in alphabetical order. Each operand
    may instead be followed by a list of ints as its labels. The pair with the smallest product is contracted first.
    """
    if len(args) < 2:
        raise refuse("expected an equation and at least one operand", ValueError)
    equation, operands = (args[0], args[1:]) if isinstance(args[0], str) else _from_sublists(args)
    operands = tensors_of(operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands)
    dtype = result_dtype(operands)
    factors, output = _parse(equation, [convert(operand, dtype) for operand in operands])
    factors = [_without_repeats(factor) for factor in factors]
    extents = _extents(factors)
    factors = [_without_broadcast_axes(factor, extents) for factor in factors]

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        return {
            *output,
            *(label for place, factor in enumerate(factors) if place not in pair for label in factor.labels),
        }

    def result_size(pair: tuple[int, int]) -> int:
        labels = {label for place in pair for label in factors[place].labels}
        return math.prod(extents[label] for label in labels & needed_after(pair))

    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=result_size)
        needed = needed_after(pair)
        factors[first] = _contracted(factors[first], factors.pop(second), needed, extents)
    (last,) = factors
    if len(last.labels) > len(output) and not dtype.is_floating_point:  # a lone operand is summed as by `sum`
        last = last._replace(tensor=last.tensor.long())
    return last.summed_except(set(output)).ordered(output)

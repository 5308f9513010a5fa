"""How tensors print."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.functions.exchange import item, values_of
from anfold._core.ir.dtypes import bool_, int64
from anfold._core.runtime.device import CPU
from anfold._core.tensor.arguments import check_choice, integer, refuse
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import defaults
from anfold._core.tensor.public import public

__all__ = ["set_printoptions"]

# Outside these bounds, as in PyTorch, numbers are written with an exponent.
LARGEST_PLAIN, SMALLEST_PLAIN, WIDEST_PLAIN_RATIO = 1e8, 1e-4, 1000


@dataclasses.dataclass
class PrintOptions:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


PROFILES = {
    "default": PrintOptions(),
    "short": PrintOptions(2, edgeitems=2),
    "full": PrintOptions(threshold=sys.maxsize),
}
options = PrintOptions()


@public
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print.

    `precision` is the number of decimals, and `linewidth` that of characters in a line. A tensor of more than
    `threshold` elements shows only `edgeitems` at each end of an axis. `profile`, "default", "short" or "full", sets
    all four. `sci_mode` switches scientific notation on or off, and None lets the values decide.
    """
    check_choice(profile, "profile", (None, *PROFILES))
    counts = {"precision": precision, "edgeitems": edgeitems, "linewidth": linewidth}
    if any(count is not None and integer(count, name) < 0 for name, count in counts.items()):
        raise refuse(f"options cannot be negative, got {counts}", ValueError)
    given = {name: value for name, value in {**counts, "threshold": threshold}.items() if value is not None}
    vars(options).update({**(vars(PROFILES[profile]) if profile else {}), **given, "sci_mode": sci_mode})


def _float_writer(values: NDArray[np.float64]) -> Callable[[float], str]:
    """One notation for all the numbers."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    whole, scientific = bool((sizes == np.ceil(sizes)).all()), options.sci_mode
    if scientific is None and sizes.size:
        low, high = float(sizes.min()), float(sizes.max())
        scientific = high / low > WIDEST_PLAIN_RATIO or high > LARGEST_PLAIN or low < SMALLEST_PLAIN
    return (
        f"{{:.{options.precision}e}}" if scientific else "{:#.0f}" if whole else f"{{:.{options.precision}f}}"
    ).format


def _nested(values: NDArray[Any], cut: list[bool], write: Callable[[Any], str], width: int, indent: int) -> str:
    """`cut` says of each axis whether its middle was left out."""
    if values.ndim == 1:
        storages = [write(value).rjust(width) for value in values.tolist()]
        if cut[0]:
            storages.insert(options.edgeitems, " ..." if options.edgeitems else "...")
        per_line = max((options.linewidth - indent) // (width + 2), 1)
        parts = [", ".join(storages[start : start + per_line]) for start in range(0, len(storages), per_line)]
    else:
        parts = [_nested(row, cut[1:], write, width, indent + 1) for row in values]
        if cut[0]:
            parts.insert(options.edgeitems, "...")
    return "[" + ("," + "\n" * max(values.ndim - 1, 1) + " " * (indent + 1)).join(parts) + "]"


def _elements(x: Tensor, indent: int) -> str:
    values, edge = values_of(x, "repr"), options.edgeitems
    cut = [values.size > options.threshold and extent > 2 * edge for extent in values.shape]
    if any(cut):
        values = values[
            np.ix_(*[np.r_[:edge, n - edge : n] if short else np.arange(n) for n, short in zip(values.shape, cut)])
        ]
    write: Callable[[Any], str] = str
    measured = values.ravel()
    if x._dtype.is_floating_point:
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float64)
        write, measured = _float_writer(values), values[np.isfinite(values) & (values != 0)]
    width = max((len(write(value)) for value in measured.tolist()), default=1)
    return _nested(values, cut, write, width, indent) if values.ndim else write(values.item())


def describe(x: Tensor, name: str = "tensor") -> str:
    """The `repr` of a tensor."""
    indent, empty = len(name) + 1, 0 in x._shape
    text = f"{name}({'[]' if empty else _elements(x, indent)}"
    notes = [f"device='{x.device}'"] if x._device is not CPU else []
    notes += [f"size={x._shape}"] if empty and len(x._shape) != 1 else []
    if x._dtype is not defaults.dtype and (empty or x._dtype not in (int64, bool_)):
        notes.append(f"dtype={x._dtype}")
    if x.requires_grad:
        notes.append("requires_grad=True" if x.grad_fn is None else f"grad_fn={x.grad_fn!r}")
    for note in notes:
        fits = len(text) - text.rfind("\n") + len(note) + 3 <= options.linewidth
        text += f", {note}" if fits else f",\n{' ' * indent}{note}"
    return text + ")"


def formatted(x: Tensor, spec: str) -> str:
    """A 0-d tensor formats as its number."""
    if x._shape:
        return object.__format__(x, spec)
    return format(item(x), spec)

"""A line search for the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright (2006)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from anfold._core.tensor.handle import Tensor

DECREASE = 1e-4  # the share of the fall that the slope promises which a step must deliver
FLATTENING = 0.9  # the share of the first slope that may remain; both are the book's values for quasi-Newton methods
MARGIN = 0.1  # trials that keep landing this close to an end of the bracket are moved in, or it would barely shrink
RESOLUTION = 1e-9  # a bracket in which no parameter moves by this much is not worth another evaluation


class Trial(NamedTuple):
    """The objective at a step of some length along the direction."""

    length: float
    loss: float
    grad: Tensor
    slope: float


def strong_wolfe(evaluate: Callable[[float], Trial], start: Trial, length: float, reach: float, budget: int) -> Trial:
    """The best trial found from a first guess of `length` and at most `budget` more.

    `reach` is the direction's largest element.
    """

    def overshoots(trial: Trial) -> bool:
        return not trial.loss <= start.loss + DECREASE * trial.length * start.slope  # true of NaN too

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -FLATTENING * start.slope

    # Lengthen the step until a minimum lies between the last two trials.
    previous, trial, used = start, evaluate(length), 0
    while not overshoots(trial) and (used < 2 or trial.loss < previous.loss):
        if is_flat(trial) or used >= budget:
            return trial
        if trial.slope >= 0:
            break
        shortest = trial.length + 0.01 * (trial.length - previous.length)
        previous, trial = trial, evaluate(_cubic_minimum(previous, trial, shortest, 10 * trial.length))
        used += 1

    # Shrink that bracket. `best` has the lower loss.
    best, other = (trial, previous) if trial.loss < previous.loss else (previous, trial)
    was_near_end = False
    while used < budget and abs(best.length - other.length) * reach >= RESOLUTION:
        low, high = sorted((best.length, other.length))
        length, margin = _cubic_minimum(best, other, low, high), MARGIN * (high - low)
        near_end = not low + margin <= length <= high - margin
        if near_end and (was_near_end or length in (low, high)):
            length, near_end = min(max(length, low + margin), high - margin), False
        trial, used, was_near_end = evaluate(length), used + 1, near_end
        if overshoots(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best


def _cubic_minimum(first: Trial, second: Trial, low: float, high: float) -> float:
    """Where the cubic through two trials is least, held between the bounds; their middle if it has no minimum."""
    left, right = (first, second) if first.length <= second.length else (second, first)
    width = right.length - left.length
    try:
        bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width
        root = math.sqrt(bend * bend - left.slope * right.slope)
        place = right.length - width * (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        place = math.nan
    return (low + high) / 2 if math.isnan(place) else min(max(place, low), high)

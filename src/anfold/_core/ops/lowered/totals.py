"""The additions that `keep_totals` has marked."""

import numpy as np

from anfold._core.ops.primitives.elementwise import Elementwise


class Accumulate(Elementwise):
    """An addition whose `kept` operands are computed where they stand in the graph, and not in its kernel."""

    kept: tuple[bool, ...]
    function = "add"
    reference = np.add
    differentiable = False

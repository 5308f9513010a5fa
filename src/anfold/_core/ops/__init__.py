"""Primitives and composites, by family. Importing the package declares those that rules find by name."""

# ruff: noqa: F401

from anfold._core.ops.composites import activations, attention, convolution, normalization, softmax, updates
from anfold._core.ops.primitives import (
    arithmetic,
    contraction,
    control,
    indexing,
    logic,
    movement,
    random,
    reductions,
    sources,
    transcendental,
)

"""Primitives and composites, by family. Importing the package declares those that rules find by name."""

from anfold._core.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    contraction,
    control,
    convolution,
    indexing,
    logic,
    movement,
    normalization,
    random,
    reductions,
    softmax,
    sources,
    transcendental,
    updates,
)

"""The routines that this backend's passes put into a graph."""

from anfold._core.ops.lowered.routines import Routine


class MatrixProduct(Routine):
    """[batch, rows, depth] times [batch, depth, columns], plus any [columns]. Without a `call`, it is generated."""


class Affine(Routine):
    """[rows..., depth] times [depth, columns], plus [columns], before it is known how its operands lie."""


class Cudnn(Routine):
    """Its operands are row-major and aligned."""


class Grouping(Routine):
    """The places of an index's elements, with those of equal ones next to each other. A last operand is scratch."""

"""Python floats that a trace reads anew on every call, such as a learning rate."""

from anfold._core.frontend.tensor import Tensor
from anfold._core.ir.dtypes import DType


class HostScalar:
    """Stands in for a float during a trace."""

    def as_tensor(self, dtype: DType) -> Tensor:
        raise NotImplementedError

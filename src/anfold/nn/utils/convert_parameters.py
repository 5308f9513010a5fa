"""All parameters as one vector, and back."""

from collections.abc import Iterable

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All elements of `parameters`, in order, as one new vector."""
    return api.cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the parameters views of consecutive parts of `vec`."""
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if vec.shape != (sum(sizes),):
        raise error(RuntimeError, "vector_to_parameters", f"expected a vector of [{sum(sizes)}], got {list(vec.shape)}")
    for parameter, part in zip(parameters, vec.detach().split(sizes)):
        parameter.data = part.view(parameter.shape)

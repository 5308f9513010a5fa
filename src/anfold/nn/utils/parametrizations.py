"""Weight normalisation and spectral normalisation."""

from typing import TypeVar

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.tensor.grad_modes import no_grad
from anfold._core.tensor.handle import Tensor
from anfold.nn.functional import normalize
from anfold.nn.modules.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from anfold.nn.modules.module import Module
from anfold.nn.utils.parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)

FIRST_ITERATIONS = 15  # of the power method, so that the estimate is fair before any training; as many as PyTorch's


def _weight(op: str, module: Module, name: str, dim: int | None) -> Tensor:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise error(ValueError, op, f"{module._get_name()} has no parameter or buffer {name!r}")
    if dim is not None and not -weight.ndim <= dim < weight.ndim:
        raise error(IndexError, op, f"dim {dim} is out of range for a weight of {list(weight.shape)}")
    return weight


class _WeightNorm(Module):
    _older_suffixes = ("_g", "_v")  # of the two tensors in checkpoints of PyTorch's earlier `nn.utils.weight_norm`

    def __init__(self, dim: int | None) -> None:
        self.dim = -1 if dim is None else dim

    def _lengths(self, weight: Tensor) -> Tensor:
        if self.dim == -1:
            return weight.norm()
        others = [axis for axis in range(weight.ndim) if axis != self.dim % weight.ndim]
        return weight.norm(2, others, keepdim=True) if others else weight.abs()

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return (weight_v * (weight_g / self._lengths(weight_v))).to(weight_v.dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self._lengths(weight).to(weight.dtype), weight


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the length and the direction of `module.<name>` apart (Salimans and Kingma 2016). Returns `module`.

    Each slice along `dim` has a length of its own; with None or -1 the whole tensor has one. The lengths are
    `parametrizations.<name>.original0` and the directions `original1`. `<name>_g` and `<name>_v` load as those.
    """
    _weight("weight_norm", module, name, None if dim == -1 else dim)
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)


class _SpectralNorm(Module):
    _u: Tensor  # the estimates of the first left and right singular vectors
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim % weight.ndim, eps
        if weight.ndim > 1:
            matrix = self._matrix(weight.detach())
            for name, length in zip(("_u", "_v"), matrix.shape):
                self.register_buffer(name, self._unit(api.randn(length, dtype=weight.dtype, device=weight.device)))
            self._iterate(matrix, FIRST_ITERATIONS)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).flatten(1)

    def _unit(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    @no_grad()
    def _iterate(self, matrix: Tensor, count: int) -> None:
        for _ in range(count):
            self._u.copy_(self._unit(matrix.mv(self._v)))
            self._v.copy_(self._unit(matrix.T.mv(self._u)))

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._unit(weight)
        matrix = self._matrix(weight)
        if self.training:
            self._iterate(matrix, self.n_power_iterations)
        return weight / (self._u * matrix.mv(self._v)).sum()

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide `module.<name>` by its largest singular value (Miyato et al. 2018). Returns `module`.

    The tensor is taken as a matrix with a row for each slice along `dim`, by default each output channel. Every read
    in training mode refines the estimate by `n_power_iterations` steps, in which `eps` is the least length of a vector.
    """
    if dim is None:
        dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    weight = _weight("spectral_norm", module, name, dim)
    if n_power_iterations <= 0:
        raise error(ValueError, "spectral_norm", f"n_power_iterations must be positive, got {n_power_iterations}")
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))

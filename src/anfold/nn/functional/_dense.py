"""Linear maps, embeddings and distances between vectors."""

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.functions.pointwise import widen
from anfold._core.ir import dtypes
from anfold._core.ops.composites.rerouting import Reroute
from anfold._core.ops.primitives.contraction import Linear
from anfold._core.ops.primitives.indexing import CheckIndex, Gather
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import promote_types, result_dtype
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import check_floats, check_tensors, composed, whole

__all__ = ["bilinear", "cosine_similarity", "embedding", "linear", "normalize", "one_hot", "pairwise_distance"]

LINEAR = Linear()


@replayable
@autocasting
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`: [..., in] becomes [..., out], with a weight of [out, in] and a bias of [out]."""
    operands = (input, weight) if bias is None else (input, weight, bias)
    check_tensors("linear", *operands)
    shape = weight._type.shape
    if len(shape) == 1:
        return linear(input, weight[None], bias)[..., 0]
    if bias is not None and bias._type.shape != shape[:1] and (bias.ndim != 1 or bias.numel() == 1):
        check_floats("linear", input, bias)
        result = apply(LINEAR, input, weight)
        return result + bias.expand(result.shape)
    return apply(LINEAR, *operands)


@autocasting
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each k, from [..., m], [..., n] and a weight of [out, m, n]."""
    check_floats("bilinear", input1, input2, weight, bias)
    first, second, sizes = input1._shape, input2._shape, weight._shape
    fits = len(sizes) == 3 and first[:-1] == second[:-1] and sizes[1:] == first[-1:] + second[-1:]
    if not fits or (bias is not None and bias._shape != sizes[:1]):
        shapes = ", ".join(str(list(x.shape)) for x in (input1, input2, weight, bias) if x is not None)
        raise error(RuntimeError, "bilinear", f"expected [..., m], [..., n], [k, m, n] and a bias of [k], got {shapes}")
    halfway = reshaped(linear(input2, weight.flatten(0, 1)), (*first[:-1], *sizes[:2]))
    result = (halfway * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@replayable
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight`, of [count, width], at the indices `input`, as [*input.shape, width].

    Row `padding_idx` gets no gradient. With `max_norm`, the rows that are looked up are first scaled, in place, to at
    most that `norm_type`-norm. `scale_grad_by_freq` divides a row's gradient by the number of its uses. `sparse=True`
    is not supported.
    """
    check_tensors("embedding", input, weight)
    if sparse:
        raise error(NotImplementedError, "embedding", "sparse=True is not supported: gradients are always dense")
    if input._dtype not in (dtypes.int32, dtypes.int64) or len(weight._shape) != 2:
        given = f"{input._dtype.name} indices and a weight of {list(weight.shape)}"
        raise error(RuntimeError, "embedding", f"expected int32 or int64 indices and a 2-D weight, got {given}")
    count = weight._shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        raise error(AssertionError, "embedding", f"padding_idx {padding_idx} is not within {count} embeddings")
    index = apply(CheckIndex("embedding", False), input, sizes=(count,))
    if max_norm is not None:
        _shorten_rows(weight, index.flatten(), max_norm, norm_type)
    rows = apply(Gather(0, False), weight, index)
    if scale_grad_by_freq:
        uses = index.new_zeros(count).index_add(0, index.flatten(), index.new_ones(index.numel()))
        shares = apply(Gather(0, False), widen(weight), index) / uses[index].unsqueeze(-1)
        rows = apply(Reroute(), rows.detach(), shares.to(weight._dtype))
    if padding_idx is not None and rows.requires_grad:
        rows = api.where((index == padding_idx % count).unsqueeze(-1), rows.detach(), rows)
    return rows


@grad_mode(False)
def _shorten_rows(weight: Tensor, index: Tensor, max_norm: float, norm_type: float) -> None:
    rows = widen(weight[index])
    lengths = rows.norm(norm_type, dim=1, keepdim=True)
    weight[index] = api.where(lengths > max_norm, rows * (max_norm / (lengths + 1e-7)), rows)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64 classes of [...] as [..., num_classes], with 1 at each class and 0 elsewhere.

    Without `num_classes`, this reads the greatest class from the tensor to find it.
    """
    check_tensors("one_hot", tensor)
    if tensor.dtype is not dtypes.int64:
        raise error(RuntimeError, "one_hot", f"expected int64 classes, got {tensor.dtype.name}")
    num_classes = whole("one_hot", "num_classes", num_classes)
    if num_classes == -1 and tensor.numel():
        num_classes = max(int(tensor.max()), 0) + 1
    if num_classes < 1:
        raise error(RuntimeError, "one_hot", f"needs a positive num_classes here, got {num_classes}")
    index = apply(CheckIndex("one_hot", False), tensor, sizes=(num_classes,))
    return (index.unsqueeze(-1) == api.arange(num_classes, device=tensor.device)).to(dtypes.int64)


@composed
def normalize(input: Tensor, p: float = 2.0, dim: int | tuple[int, ...] = 1, eps: float = 1e-12) -> Tensor:
    """`input` over its p-norm along `dim`, or over `eps` if that is greater."""
    check_floats("normalize", input)
    x = widen(input)
    return (x / x.norm(p, dim=dim, keepdim=True).clamp(min=eps)).to(input._dtype)


@composed
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim` of `x1` and `x2`. A norm counts as at least `eps`."""

    def direction(x: Tensor) -> Tensor:
        """As in PyTorch, a norm that is raised to `eps` keeps its gradient."""
        check_floats("cosine_similarity", x)
        x = widen(x)
        norm = x.norm(2, dim=dim, keepdim=True)
        return x / api.where(norm < eps, norm - norm.detach() + eps, norm)

    first, second = map(direction, api.broadcast_tensors(x1, x2))
    return (first * second).sum(dim).to(promote_types(x1._dtype, x2._dtype))


@composed
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last axis, which `keepdim` keeps with size 1."""
    check_tensors("pairwise_distance", x1, x2)
    return (widen(x1) - widen(x2) + eps).norm(p, dim=-1, keepdim=keepdim).to(result_dtype((x1, x2), floats=True))

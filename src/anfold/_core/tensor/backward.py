"""`backward` and `grad` on tensors: checks their arguments, walks the tape and fills `.grad`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

from anfold._core.differentiation.engine import backpropagate
from anfold._core.differentiation.mode import Found, grad_mode, mode
from anfold._core.differentiation.tape import Edge, Leaf, Tracked, eager
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.batching import Level
from anfold._core.tensor.dispatch import apply, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert
from anfold._core.tensor.storage import writing

Tensors: TypeAlias = Tensor | Iterable[Tensor]
Seeds: TypeAlias = Tensor | Iterable[Tensor | None] | None


class BackwardObserver(Protocol):
    def _after_backward(self, reached: Collection[int]) -> None:
        """Called once `.grad` is filled, with the ids of the tensors that got a gradient."""


backward_observers: weakref.WeakKeyDictionary[BackwardObserver, None] = weakref.WeakKeyDictionary()  # an ordered set


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf that they depend on, or only of `inputs`."""
    if isinstance(mode.trace, Level):
        raise error(RuntimeError, "vmap", "backward() cannot give each sample a .grad. Use func.grad or autograd.grad")
    chosen = [] if inputs is None else _tensors("backward", "inputs", inputs)
    found = _gradients("backward", tensors, grad_tensors, chosen, retain_graph, create_graph)
    gradients = {x: gradient for x, (_, gradient) in zip(chosen, found) if gradient is not None} | _retained(found)
    _fill(gradients, create_graph)
    for observer in list(backward_observers) if gradients and backward_observers else ():
        observer._after_backward(set(map(id, gradients)))


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes, but for `retain_grad`.

    With `is_grads_batched`, each of `grad_outputs` holds several gradients along a first axis, and so does each result.
    """
    if not only_inputs:
        raise error(NotImplementedError, "autograd.grad", "only_inputs=False is not supported")
    if is_grads_batched:
        rest = (retain_graph, create_graph, True, allow_unused, False, materialize_grads)
        return _for_each_seed(grad_outputs, create_graph, lambda seeds: grad(outputs, inputs, seeds, *rest))
    if materialize_grads and allow_unused is False:
        raise error(ValueError, "autograd.grad", "materialize_grads=True needs allow_unused to be True or None")
    chosen = _tensors("autograd.grad", "inputs", inputs)
    found = _gradients("autograd.grad", outputs, grad_outputs, chosen, retain_graph, create_graph)
    gradients: list[Tensor | None] = []
    for place, (x, (_, gradient)) in enumerate(zip(chosen, found)):
        if gradient is not None:
            gradients.append(gradient._placed(x._device))
        elif materialize_grads:
            gradients.append(filler := zeros(x._type, x._device))
            if create_graph:
                filler._become_leaf()
        elif allow_unused:
            gradients.append(None)
        else:
            raise error(
                RuntimeError,
                "autograd.grad",
                f"input {place} appears to not have been used in the graph. Pass allow_unused=True to get None for it",
            )
    _fill(_retained(found), create_graph)
    return cast("tuple[Tensor, ...]", tuple(gradients))


def _for_each_seed(
    given: Seeds, create_graph: bool, find: Callable[[Seeds], Sequence[Tensor | None]]
) -> tuple[Tensor, ...]:
    seeds = _tensors("autograd.grad", "grad_outputs with is_grads_batched=True", cast("Tensors", given))
    sizes = {seed._shape[0] if seed._shape else 0 for seed in seeds}
    if len(sizes) > 1 or 0 in sizes:
        shapes = " and ".join(str(list(seed._shape)) for seed in seeds)
        raise error(RuntimeError, "autograd.grad", f"batched gradients must begin with one size above 0, got {shapes}")
    with grad_mode(create_graph), Level(sizes.pop()).opened() as level:
        found = find([tensor_of(level.wrap(seed._tracked())) for seed in seeds])
        wholes = [None if each is None else level.unwrap(each._tracked()) for each in found]
    return cast("tuple[Tensor, ...]", tuple([whole and tensor_of(whole) for whole in wholes]))


def _gradients(
    op: str, outputs: Tensors, given: Seeds, inputs: Sequence[Tensor], retain_graph: bool | None, create_graph: bool
) -> Found:
    """Those of `inputs`, and then those that are retained. Without `inputs`, that includes every leaf's."""
    tensors, retain = _tensors(op, "tensors", outputs), create_graph if retain_graph is None else retain_graph
    listed: Iterable[Any] = given if isinstance(given, list | tuple) else [given]
    seeds: list[Tensor | None] = [None] * len(tensors) if given is None else list(listed)
    if len(seeds) != len(tensors):
        raise error(RuntimeError, op, f"got {len(tensors)} tensors and {len(seeds)} gradients")
    for seed in seeds:
        if seed is not None and not isinstance(seed, Tensor):
            raise error(TypeError, op, f"a gradient must be a tensor or None, got {type_name(seed)}")

    def walk() -> Found:
        starts, targets = _edges(op, "tensors", tensors), _edges(op, "inputs", inputs)
        with grad_mode(create_graph):
            roots = [(edge, _seed(op, tensor, seed)) for edge, tensor, seed in zip(starts, tensors, seeds)]
        found = backpropagate(roots, set(targets) or None, retain, create_graph)
        kept = [edge for edge in found if edge[0].retained and not (inputs and isinstance(edge[0], Leaf))]
        asked = [(None, tensor_of(found[edge]) if edge in found else None) for edge in targets]
        return [*asked, *[(edge, tensor_of(found[edge])) for edge in kept]]

    if mode.trace is None:
        return walk()
    return mode.trace.backward([*tensors, *seeds, *inputs], (len(tensors), bool(retain), bool(create_graph)), walk)


def _retained(found: Found) -> dict[Tensor, Tensor]:
    """The tensors whose `.grad` keeps one of these gradients."""
    gradients: dict[Tensor, Tensor] = {}
    for edge, gradient in found:
        for index, reference in edge[0].retained if edge else ():
            if edge and index == edge[1] and gradient is not None and (owner := reference()) is not None:
                gradients[owner] = gradient
    return gradients


def _fill(gradients: dict[Tensor, Tensor], create_graph: bool) -> None:
    if not gradients:
        return
    with grad_mode(create_graph), writing:
        for owner, gradient in gradients.items():
            if owner._edge is not None:
                _accumulate(owner, gradient, create_graph)


def tensor_of(term: Tracked) -> Tensor:
    return Tensor._wrap(term.value, term.edge)


def _full(type: TensorType, number: int, device: Device) -> Tracked:
    return cast("Tracked", cast("Tracked", eager.constant(number, type.dtype)).placed(device).broadcast(type.shape))


def zeros(type: TensorType, device: Device = CPU) -> Tensor:
    return tensor_of(_full(type, 0, device))


def _accumulate(tensor: Tensor, gradient: Tensor, create_graph: bool) -> None:
    """`tensor.data` may have been set since the forward pass, or since `.grad` was."""
    plain = not create_graph and gradient._piece is not None and gradient._slot[1] is None
    if plain and tensor._grad is None and gradient._type == tensor._type and gradient._meta.device is tensor._device:
        tensor._grad = gradient
        return
    total, gradient = tensor._grad, convert(gradient, tensor._type.dtype)._placed(tensor._device)
    for stale in (gradient, total):
        if stale is not None and stale._type != tensor._type:
            raise error(RuntimeError, "backward", f"a tensor became {tensor._type}, but its gradient is {stale._type}")
    if total is None:
        tensor._grad = gradient if create_graph or gradient._grad_edge() is None else Tensor._alias(gradient)
    elif create_graph:
        tensor._grad = apply(Add(), total, gradient)
    else:
        apply_in_place(Add(), "backward", 1, total, gradient)


def _tensors(op: str, name: str, given: Tensors) -> list[Tensor]:
    if isinstance(given, Mapping) or not isinstance(given, Tensor | Iterable):
        raise error(TypeError, op, f"{name} must be a tensor or a sequence of tensors, got {type_name(given)}")
    tensors = [given] if isinstance(given, Tensor) else list(given)
    if not tensors:
        raise error(RuntimeError, op, f"{name} cannot be empty")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise error(TypeError, op, f"{name} must be tensors, got {type_name(tensor)}")
    return tensors


def _edges(op: str, name: str, tensors: Sequence[Tensor]) -> list[Edge]:
    edges = [tensor._grad_edge() for tensor in tensors]
    if None in edges:
        place = edges.index(None)
        raise error(RuntimeError, op, f"element {place} of {name} does not require grad and does not have a grad_fn")
    return cast("list[Edge]", edges)


def _seed(op: str, output: Tensor, seed: Tensor | None) -> Tracked:
    if seed is None:
        if output._type.size != 1:
            message = f"grad can be implicitly created only for scalar outputs, got shape {list(output._shape)}"
            raise error(RuntimeError, op, f"{message}. Reduce the output, or pass its gradient")
        return _full(output._type, 1, output._device)
    if seed._shape != output._shape:
        raise error(
            RuntimeError, op, f"got a gradient of shape {list(seed._shape)} for an output of {list(output._shape)}"
        )
    return cast("Tracked", seed._tracked().cast(output._dtype))

"""Ops whose forward and backward the user writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from anfold._core.differentiation.mode import grad_mode, mode
from anfold._core.differentiation.tape import Edge, TapeNode, Tracked, edge_of, freed_error, frozen
from anfold._core.ir.extents import broadcast_shapes
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array
from anfold._core.support.errors import Source, error, user_line
from anfold._core.support.foreign import type_name
from anfold._core.tensor.backward import tensor_of, zeros
from anfold._core.tensor.handle import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """Carries what `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self._saved

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep these for `backward`, which finds them in `saved_tensors`. Later writes to them do not reach it."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise error(TypeError, "save_for_backward", f"can only save tensors, got {type_name(tensor)}")
        self._saved = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        """Declare the inputs that `forward` wrote to. It must return them."""
        self._dirty = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        self._constant = args

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros, or None, for an output that had no gradient."""
        self._materialize = value


class Function:
    """Subclass this with static methods `forward` and `backward`, and call `apply`.

    Either `forward` takes the context first, or `setup_context(ctx, inputs, output)` fills it afterwards.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    setup_context: ClassVar[Callable[..., Any] | None] = None

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(cls, "forward"):
            raise error(NotImplementedError, cls.__name__, "a Function must define forward")
        if cls.setup_context is not None:
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise error(TypeError, cls.__name__, "apply() takes no keyword arguments")
        types = [x._type if isinstance(x, Tensor) else None for x in args]
        edges = [x._tracked().edge if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx(tuple([edge is not None for edge in edges]))
        with grad_mode(False):
            if cls.setup_context is None:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        outputs = result if isinstance(result, tuple) else (result,)
        if any(all(dirty is not output for output in outputs) for dirty in ctx._dirty):
            raise error(RuntimeError, cls.__name__, "every tensor that is marked dirty must be an output")
        if mode.grad and any(edges):
            outputs = _Application(cls, ctx, edges, types, outputs).attach(outputs, args)
        elif mode.grad:
            outputs = tuple(Tensor._alias(x) if isinstance(x, Tensor) and x._grad_edge() else x for x in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise error(RuntimeError, type(self).__name__, f"call {type(self).__name__}.apply(...), not an instance")


class _Application(TapeNode):
    """Its results are those outputs of `forward` that are tensors."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        edges: Sequence[Edge | None],
        input_types: Sequence[TensorType | None],
        outputs: Sequence[Any],
    ) -> None:
        super().__init__(edges, tuple([x._type for x in outputs if isinstance(x, Tensor)]))
        self._function, self._ctx, self._input_types = function, ctx, input_types
        self._are_tensors = [isinstance(x, Tensor) for x in outputs]
        # The history of a saved result is held as its index, since an edge to this node would be a cycle.
        self._saved: list[tuple[Array, Edge | int | None] | None] | None = []
        self._source = user_line() if mode.detect_anomaly else None

    def attach(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs, with this node as their history."""
        ctx, tensors = self._ctx, [x for x in outputs if isinstance(x, Tensor)]
        constant, dirty = set(map(id, ctx._constant)), set(map(id, ctx._dirty))
        given = set(map(id, inputs)) - dirty
        made = {id(x): index for index, x in enumerate(tensors) if id(x) not in constant | given}
        self._saved = [
            None if x is None else (frozen(x._read()), made[id(x)] if id(x) in made else x._grad_edge())
            for x in ctx._saved
        ]
        ctx._saved = ctx._dirty = ctx._constant = ()
        self._devices, results = [tensor._device for tensor in tensors], []
        for index, tensor in enumerate(tensors):
            result = Tensor._wrap(tensor._read(), None if id(tensor) in constant else edge_of(self, index))
            result._layout = tensor._layout
            results.append(tensor._assign(result, self.name()) if id(tensor) in dirty else result)
        return tuple([results.pop(0) if isinstance(x, Tensor) else x for x in outputs])

    def name(self) -> str:
        return self._function.__name__

    def source(self) -> Source | None:
        return self._source

    def release(self) -> None:
        if self._saved:
            self._saved = None

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        if self._saved is None:
            raise freed_error(self.name())
        if not hasattr(self._function, "backward"):
            raise error(NotImplementedError, self.name(), "a Function must define backward to be differentiated")
        ctx = self._ctx
        incoming = (
            tensor_of(dout.placed(device)) if dout else zeros(type, device) if ctx._materialize else None
            for dout, type, device in zip(douts, self.types, self._devices)
        )
        ctx._saved = tuple(
            each and Tensor._wrap(each[0], edge_of(self, each[1]) if isinstance(each[1], int) else each[1])
            for each in self._saved
        )
        try:
            result = self._function.backward(ctx, *[next(incoming) if each else None for each in self._are_tensors])
        finally:
            ctx._saved = ()
        gradients = list(result) if isinstance(result, tuple) else [result]
        if len(gradients) < len(wants) or any(extra is not None for extra in gradients[len(wants) :]):
            message = (
                f"backward returned an incorrect number of gradients (expected {len(wants)}, got {len(gradients)})"
            )
            raise error(RuntimeError, self.name(), message)
        return [self._fit(place, gradients[place]) for place in range(len(wants))]

    def _fit(self, place: int, gradient: object) -> Any:
        """The gradient in the type of its input, which may have been broadcast."""
        expected = self._input_types[place]
        if gradient is not None and expected is None:
            message = f"backward returned a gradient at position {place}, but that input is not a tensor"
            raise error(RuntimeError, self.name(), message)
        if gradient is None or expected is None or self.edges[place] is None:
            return None
        if not isinstance(gradient, Tensor):
            raise error(TypeError, self.name(), f"a gradient must be a tensor or None, got {type_name(gradient)}")
        if broadcast_shapes(expected.shape, gradient._shape) != gradient._shape:
            got = f"got shape {list(gradient._shape)} for an input of shape {list(expected.shape)}"
            raise error(RuntimeError, self.name(), f"backward returned an invalid gradient at index {place}: {got}")
        return gradient._tracked().sum_to(expected.shape).cast(expected.dtype)


class _Final(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> None:
        raise error(RuntimeError, "backward", "trying to differentiate twice a function marked @once_differentiable")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `backward` that cannot be differentiated itself, so that trying to is an error."""

    @functools.wraps(fn)
    def backward(ctx: FunctionCtx, *args: Any) -> Any:
        with grad_mode(False):
            result = fn(ctx, *args)
        gradients = result if isinstance(result, tuple) else (result,)
        return tuple(_Final.apply(x, *args, *ctx.saved_tensors) if isinstance(x, Tensor) else x for x in gradients)

    return backward

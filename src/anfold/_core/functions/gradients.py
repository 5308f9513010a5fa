"""The attributes and methods of `Tensor` that concern gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self, cast

from anfold._core.differentiation.tape import Edge, Hook, Leaf, TapeNode, Tracked
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.backward import Tensors, backward, tensor_of
from anfold._core.tensor.handle import Tensor


class HookHandle:
    """Takes a tensor's hook off again: by `remove`, or at the end of a `with` block."""

    def __init__(self, tensor: Tensor, node: TapeNode, hook: Hook) -> None:
        self._tensor, self._node, self._hook = weakref.ref(tensor), weakref.ref(node), weakref.ref(hook)

    def remove(self) -> None:
        tensor = self._tensor()  # if its dtype or shape has changed since, the hook has moved to its new leaf node
        later = () if tensor is None else (tensor._edge, tensor._former_leaf)
        for node in filter(None, (self._node(), *(edge[0] for edge in later if edge))):
            node.hooks = tuple(pair for pair in node.hooks if pair[1] is not self._hook())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class GradientMethods:
    """Mixed into `Tensor`, which is what `self` always is."""

    @property
    def requires_grad(self: Any) -> bool:
        """Whether ops on this tensor are recorded for `backward`. It can be set on a leaf."""
        return (self._grad_edge() if self._piece is None else self._slot[1]) is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` of this leaf, and return the tensor."""
        tensor = cast("Tensor", self)
        if not isinstance(requires_grad, bool):
            raise error(TypeError, "requires_grad_", f"expected True or False, got {type(requires_grad).__name__}")
        if requires_grad == self.requires_grad:
            return self
        if not tensor._is_leaf():
            message = "you can only change requires_grad flags of leaf variables. Use detach() for a computed tensor"
            raise error(RuntimeError, "requires_grad_", message)
        if not requires_grad:
            tensor._set_grad_edge(None)
        elif tensor._dtype.is_floating_point:
            tensor._become_leaf()
        else:
            message = f"only tensors of floating point dtype can require gradients, got {tensor._dtype.name}"
            raise error(RuntimeError, "requires_grad_", message)
        return self

    @property
    def grad(self: Any) -> Tensor | None:
        """The sum of the gradients that `backward` has given this tensor, or None. It can be set."""
        return self._grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self: Any, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not isinstance(gradient, Tensor):
                raise error(TypeError, "grad", f"expected a tensor or None, got {type_name(gradient)}")
            if gradient._type != self._type:
                raise error(RuntimeError, "grad", f"cannot give {self._type} a gradient of {gradient._type}")
            if gradient._device is not self._device:
                raise error(RuntimeError, "grad", f"a tensor on {self.device} got a gradient on {gradient.device}")
            if gradient is self:
                raise error(RuntimeError, "grad", "a tensor cannot be its own gradient")
        self._grad = gradient

    @grad.deleter
    def grad(self: Any) -> None:
        self._grad = None

    @property
    def grad_fn(self: Any) -> TapeNode | None:
        """The tape's record of the op that made this tensor."""
        return None if self._is_leaf() else cast("TapeNode", self._edge[0])

    @property
    def is_leaf(self: Any) -> bool:
        """Whether no recorded op made this tensor. `backward` fills the `.grad` of the leaves that require grad."""
        return cast("bool", self._is_leaf())

    @property
    def data(self) -> Tensor:
        """The same elements, outside the autograd graph. Setting it makes this tensor share another's elements."""
        return self.detach()

    @data.setter
    def data(self: Any, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise error(TypeError, "data", f"expected a tensor, got {type_name(source)}")
        edge, retyped = self._grad_edge(), source._type != self._type
        if edge is not None and not source._dtype.is_floating_point:
            raise error(RuntimeError, "data", f"a tensor that requires grad cannot hold {source._dtype.name}")
        if edge is not None and retyped and not isinstance(edge[0], Leaf):
            raise error(RuntimeError, "data", f"cannot turn a computed {self._type} into {source._type}")
        self._share(source)
        if edge is not None and retyped:
            self._become_leaf()

    def detach(self: Any) -> Tensor:
        """A tensor that shares these elements, and through which no gradient flows."""
        return Tensor._alias(self)

    def detach_(self) -> Self:
        """Make this tensor, which must not be a view, a leaf that does not require grad."""
        tensor = cast("Tensor", self)
        if tensor._base is not None:
            raise error(RuntimeError, "detach_", "cannot detach a view in place. Use detach()")
        if self.requires_grad:
            tensor._set_grad_edge(None)
        return self

    def backward(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensors | None = None,
    ) -> None:
        """Add the gradient of this tensor to the `.grad` of every leaf that it depends on, or of `inputs` only.

        `gradient` weights the elements, and is needed unless there is only one. `retain_graph` keeps what a second
        backward pass needs. `create_graph` records this pass for higher derivatives, and by default retains the graph.
        """
        backward(self, gradient, retain_graph, create_graph, inputs)

    @property
    def retains_grad(self: Any) -> bool:
        """Whether `retain_grad` was called on this computed tensor."""
        return not self._is_leaf() and any(owner() is self for _, owner in self._edge[0].retained)

    def retain_grad(self: Any) -> None:
        """Let `backward` fill the `.grad` of this tensor although it is not a leaf."""
        node, index = _required_history(self, "retain_grad")
        if not any(owner() is self for _, owner in node.retained):
            node.retained += ((index, weakref.ref(self)),)

    def register_hook(self: Any, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
        """Call `hook` on this tensor's gradient. If it returns a tensor, that replaces the gradient."""
        node, index = _required_history(self, "register_hook")

        def on_gradient(gradient: Tracked) -> Tracked:
            given = tensor_of(gradient)
            result = hook(given)
            if result is None:
                return given._tracked()
            if not isinstance(result, Tensor):
                raise error(TypeError, "hook", f"must return a tensor or None, got {type_name(result)}")
            if result._type != gradient.type:
                raise error(RuntimeError, "hook", f"changed the gradient from {gradient.type} to {result._type}")
            return result._tracked()

        node.hooks += ((index, on_gradient),)
        return HookHandle(self, node, on_gradient)


def _required_history(tensor: Tensor, op: str) -> Edge:
    edge = tensor._grad_edge()
    if edge is None:
        raise error(RuntimeError, op, "this tensor does not require grad")
    return edge

"""Derivatives of functions: gradients, and the products of a Jacobian with a vector from either side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from anfold._core.differentiation.engine import frontier, nodes_above
from anfold._core.differentiation.mode import grad_mode, mode
from anfold._core.differentiation.tape import Tracked, now
from anfold._core.support.errors import error
from anfold._core.tensor import backward
from anfold._core.tensor.handle import Tensor
from anfold._core.transforms.trees import Structure, flatten, unflatten

Argnums = int | tuple[int, ...]


class Evaluation:
    """One call of `fn` on the tape, with new variables for the arguments at `argnums`. `caller` names it in errors."""

    def __init__(
        self, caller: str, fn: Callable[..., Any], args: Sequence[Any], argnums: Argnums, has_aux: bool = False
    ) -> None:
        self.caller, self._floor = caller, now()
        self.in_structure, leaves = chosen_arguments(caller, args, argnums)
        self.inputs, arguments = [_variable(leaf) for leaf in leaves], list(args)
        trees = unflatten(self.in_structure, iter(self.inputs))
        for place, tree in [(argnums, trees)] if isinstance(argnums, int) else zip(argnums, trees):
            arguments[place] = tree
        with grad_mode(True):
            result = fn(*arguments)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise error(RuntimeError, caller, "with has_aux the function must return a pair")
        value, aux = result if has_aux else (result, None)
        self.outputs: list[Any] = []
        self.out_structure = flatten(value, self.outputs)
        self._edges = [leaf._grad_edge() if isinstance(leaf, Tensor) else None for leaf in self.outputs]
        # A derivative needs a history of its own only if something outside can ask for its derivative in turn.
        self._nested = mode.grad and bool(frontier(self._floor, self._edges))
        self.value, self.aux = value if self._nested else self._detached(value), self._detached(aux)

    def require_tensors(self, floating: bool) -> None:
        for leaf in self.outputs or [None]:
            if not isinstance(leaf, Tensor) or (floating and not leaf._dtype.is_floating_point):
                wanted = "floating tensors" if floating else "tensors"
                raise error(RuntimeError, self.caller, f"the function must return {wanted}, got {_kind(leaf)}")
        self.outputs = [backward.tensor_of(y._tracked()) for y in self.outputs]  # beyond the reach of later writes

    def depends(self, output: int, input: int) -> bool:
        return self.inputs[input]._edge[0] in nodes_above(self._floor, [self._edges[output]])  # type: ignore[index]

    def pull(self, cotangents: Sequence[Tensor | None], retain: bool, create_graph: bool | None = None) -> list[Tensor]:
        """The gradients of the inputs, given those of the outputs."""
        create_graph = self._needs_history(cotangents) if create_graph is None else create_graph
        return _gradients(self.outputs, self.inputs, cotangents, retain or create_graph, create_graph)

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """The outputs' derivatives along `tangents`.

        `pull` is linear in its cotangents, so its gradient with respect to them is its transpose, whatever they are.
        """
        cotangents = [backward.zeros(y._type, y._device) for y in self.outputs]
        for cotangent, edge in zip(cotangents, self._edges):
            if edge is not None:
                cotangent._become_leaf()
        create_graph = self._needs_history(tangents)
        return _gradients(self.pull(cotangents, True, True), cotangents, tangents, True, create_graph)

    def _needs_history(self, seeds: Sequence[Tensor | None]) -> bool:
        return mode.grad and (self._nested or any(seed is not None and seed._grad_edge() for seed in seeds))

    def _detached(self, tree: Any) -> Any:
        """`tree` without the histories that lead only to this call's own variables."""

        def detach(leaf: Any) -> Any:
            keeps = not isinstance(leaf, Tensor) or (mode.grad and frontier(self._floor, [leaf._grad_edge()]))
            return leaf if keeps else Tensor._alias(leaf)

        leaves: list[Any] = []
        return unflatten(flatten(tree, leaves), map(detach, leaves))


def value_and_grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the scalar result of `fn`, and its gradient for the arguments at `argnums`.

    An argument may be nested tuples, lists and dicts of tensors, and its gradient is nested alike. With `has_aux`,
    `fn` returns the scalar and anything else as a pair. No `.grad` changes.
    """

    @functools.wraps(fn, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Evaluation("grad", functools.partial(fn, **kwargs), args, argnums, has_aux)
        if not isinstance(call.value, Tensor) or call.value._type.size != 1:
            got = call.value._type if isinstance(call.value, Tensor) else type(call.value).__name__
            raise error(RuntimeError, "grad", f"the function must return a scalar tensor, got {got}")
        gradients = unflatten(call.in_structure, iter(call.pull([None], False)))
        return (call.value, call.aux) if has_aux else call.value, gradients

    return evaluate


def grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, but the function gives only the gradient, or with `has_aux` that and the rest."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return evaluate


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from the gradient of that result to a tuple of the gradients of `primals`.

    That function may be called many times, unless it is given `retain_graph=False`. With `has_aux`, `func` returns its
    result and anything else as a pair, and the latter comes third here.
    """
    call = Evaluation("vjp", func, primals, tuple(range(len(primals))), has_aux)
    call.require_tensors(floating=True)

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> tuple[Any, ...]:
        given = _matching("vjp", "cotangents", cotangents, call.out_structure, call.outputs)
        return tuple(unflatten(call.in_structure, iter(call.pull(given, retain_graph, create_graph))))

    return (call.value, pull, call.aux) if has_aux else (call.value, pull)


def jvp(
    func: Callable[..., Any], primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative in the direction of `tangents`, a tuple that is nested as `primals` is.

    With `strict`, a result that does not depend on `primals` is an error instead of having zeros. With `has_aux`,
    `func` returns its result and anything else as a pair, and the latter comes third here.
    """
    if not isinstance(primals, tuple):
        raise error(RuntimeError, "jvp", f"primals must be a tuple, got {type(primals).__name__}. Write (x,) for one")
    call = Evaluation("jvp", func, primals, tuple(range(len(primals))), has_aux)
    call.require_tensors(floating=False)
    for place in range(len(call.outputs)) if strict else ():
        if not any(call.depends(place, input) for input in range(len(call.inputs))):
            raise error(RuntimeError, "jvp", f"result {place} is independent of the inputs, and strict=True")
    found = call.push(_matching("jvp", "tangents", tangents, call.in_structure, call.inputs))
    derivatives = unflatten(call.out_structure, iter(found))
    return (call.value, derivatives, call.aux) if has_aux else (call.value, derivatives)


def chosen_arguments(caller: str, args: Sequence[Any], argnums: Argnums) -> tuple[Structure, list[Tensor]]:
    """The argument at `argnums`, or the tuple of those, taken apart into floating tensors."""
    places = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    chosen = {place % len(args) for place in places if -len(args) <= place < len(args)}
    if len(chosen) != len(places) or not places:
        raise error(RuntimeError, caller, f"argnums {argnums} must name different ones of {len(args)} arguments")
    leaves: list[Any] = []
    structure = flatten(args[argnums] if isinstance(argnums, int) else tuple([args[at] for at in places]), leaves)
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or not leaf._dtype.is_floating_point:
            message = f"can only differentiate with respect to floating tensors, got {_kind(leaf)}"
            raise error(TypeError, caller, message)
    return structure, leaves


def _kind(leaf: object) -> str:
    return leaf._dtype.name if isinstance(leaf, Tensor) else type(leaf).__name__


def _variable(leaf: Tensor) -> Tensor:
    """A new handle with a new history, so that other uses of `leaf` do not count."""
    if mode.grad and leaf._grad_edge() is not None:
        return backward.tensor_of(cast("Tracked", leaf._tracked().after()))
    variable = Tensor._alias(leaf)
    variable._become_leaf()
    return variable


def _matching(caller: str, name: str, tree: Any, structure: Structure, models: Sequence[Tensor]) -> list[Tensor]:
    """The leaves of `tree`, which must have this structure and the shapes of `models`."""
    leaves: list[Any] = []
    if flatten(tree, leaves) != structure:
        raise error(RuntimeError, caller, f"the {name} must be nested exactly as the tensors that they belong to")
    for leaf, model in zip(leaves, models):
        if not isinstance(leaf, Tensor) or leaf._shape != model._shape:
            got = leaf._type if isinstance(leaf, Tensor) else type(leaf).__name__
            raise error(RuntimeError, caller, f"among the {name}, expected a tensor like {model._type}, got {got}")
    return leaves


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor | None], retain: bool, create: bool
) -> list[Tensor]:
    """`autograd.grad`, with zeros wherever no gradient arrives."""
    roots = [pair for pair in zip(outputs, seeds) if pair[0]._grad_edge() is not None]
    targets = [x for x in inputs if x._grad_edge() is not None]
    found: dict[int, Tensor | None] = {}
    if roots and targets:
        ys, given = zip(*roots)
        found.update(zip(map(id, targets), backward.grad(ys, targets, given, retain, create, allow_unused=True)))
    return [backward.zeros(x._type, x._device) if (dx := found.get(id(x))) is None else dx for x in inputs]

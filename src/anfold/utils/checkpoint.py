"""Trades time for memory: a part of the forward pass keeps nothing, and runs again during backward."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from anfold._core.differentiation.engine import backpropagate, frontier
from anfold._core.differentiation.mode import autocast_mode, grad_mode, mode
from anfold._core.differentiation.tape import TapeNode, Tracked, freed_error, frozen, now
from anfold._core.functions.copying import user_attributes
from anfold._core.functions.generators import default_states
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.device import common_device
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.transforms.trees import flatten, unflatten

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only the arguments for backward.

    Either value of `use_reentrant` gives what PyTorch gives for False. The second run draws the same random numbers
    from the default generators of the CPU and of its arguments' device, unless `preserve_rng_state` is off.
    """
    for name in ("context_fn", "determinism_check", "debug", "early_stop"):
        if name in kwargs:
            raise error(NotImplementedError, "checkpoint", f"{name} is not supported")
    if not mode.grad:
        return function(*args, **kwargs)
    replay = _Replay(function, (args, kwargs), preserve_rng_state)
    result = function(*args, **kwargs)
    leaves: list[Any] = []
    structure, made = flatten(result, leaves), replay.made_among(leaves)
    if not made:
        return result
    node = _Checkpoint(replay, [leaves[place] for place in made])
    for index, place in enumerate(made):
        leaves[place] = _handle(leaves[place], leaves[place]._read(), (node, index))
    return unflatten(structure, iter(leaves))


def checkpoint_sequential(
    functions: Iterable[Callable[..., Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Run `functions` one after another, with a checkpoint round each of the `segments` but the last."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise error(ValueError, "checkpoint_sequential", f"cannot cut {len(layers)} functions into {segments} segments")

    def run(start: int, stop: int, value: Any) -> Any:
        for layer in layers[start:stop]:
            value = layer(value)
        return value

    size = len(layers) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run, start, start + size, input, preserve_rng_state=preserve_rng_state)
    return run(size * (segments - 1), len(layers), input)


def _handle(like: Tensor, value: Array, edge: Any) -> Tensor:
    tensor = type(like)._wrap(value, edge)
    vars(tensor).update({name: getattr(like, name) for name in ("_layout", *user_attributes(like))})
    return tensor


def _with_values(leaves: Sequence[Any], change: Callable[[Array], Array]) -> list[Any]:
    """`leaves` with a new handle for each tensor, and the same one wherever a tensor comes again."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    handles = {key: _handle(tensor, change(tensor._read()), tensor._grad_edge()) for key, tensor in tensors.items()}
    return [handles.get(id(leaf), leaf) for leaf in leaves]


def _as_it_is_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """A closure that keeps its variables' present values, so that one made in a loop does not see a later turn's."""
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    code, cells = function.__code__, list(function.__closure__)
    for place, name in enumerate(code.co_freevars):
        if name not in _assigned_by(code):
            with contextlib.suppress(ValueError):  # not bound yet
                cells[place] = CellType(cells[place].cell_contents)
    copied = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


@functools.lru_cache(maxsize=256)
def _assigned_by(code: CodeType) -> frozenset[str]:
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return own.union(*[_assigned_by(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


class _Replay:
    """A call that is about to be made, such that it can be made again."""

    def __init__(self, function: Callable[..., Any], arguments: Any, preserve_rng_state: bool) -> None:
        leaves: list[Any] = []
        self._function, self._structure = _as_it_is_now(function), flatten(arguments, leaves)
        self._leaves = _with_values(leaves, frozen)
        device = common_device([leaf._device for leaf in leaves if isinstance(leaf, Tensor)])
        self._generators = default_states(device) if preserve_rng_state else []
        self._random_states = [state._read() for state in self._generators]
        self._autocast = mode.autocast
        self.floor = now()

    def made_among(self, leaves: Sequence[Any]) -> list[int]:
        """The places of the tensors whose history the call has added to."""
        edges = [leaf._grad_edge() if isinstance(leaf, Tensor) else None for leaf in leaves]
        return [place for place, edge in enumerate(edges) if edge is not None and edge[0].order > self.floor]

    def run(self, gradient: Tracked) -> list[Tensor]:
        def late(value: Array) -> Array:
            """A compiler would otherwise share this work with the first run, and so keep all of that alive."""
            return value if mode.trace is None else cast("Tracked", Tracked(value).after(Tracked(gradient.value))).value

        args, kwargs = unflatten(self._structure, iter(_with_values(self._leaves, late)))
        leaves: list[Any] = []
        earlier = list(map(late, self._random_states))
        with grad_mode(True), autocast_mode(self._autocast), _random_states(self._generators, earlier):
            flatten(self._function(*args, **kwargs), leaves)
        return [leaves[place] for place in self.made_among(leaves)]


@contextlib.contextmanager
def _random_states(states: Sequence[Tensor], values: Sequence[Array]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for state, value in zip(states, values):
            stack.callback(state._assign, Tensor._wrap(state._read()), "checkpoint")
            state._assign(Tensor._wrap(value), "checkpoint")
        yield


class _Checkpoint(TapeNode):
    """Stands for all that a call recorded. Its edges are the older histories that the call continued."""

    def __init__(self, replay: _Replay, results: Sequence[Tensor]) -> None:
        super().__init__(frontier(replay.floor, [x._edge for x in results]), tuple([x._type for x in results]))
        self._replay: _Replay | None = replay

    def name(self) -> str:
        return "checkpoint"

    def release(self) -> None:
        self._replay = None

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        replay = self._replay
        if replay is None:
            raise freed_error(self.name())
        results = replay.run(next(dout for dout in douts if dout))
        edges: list[Any] = [x._edge for x in results]
        if tuple([x._type for x in results]) != self.types or set(frontier(replay.floor, edges)) != set(self.edges):
            message = "the function used or gave other tensors when it ran again. It must not change in between"
            raise error(RuntimeError, "checkpoint", message)
        del results
        roots = [(edge, dout) for edge, dout in zip(edges, douts) if dout]
        found = backpropagate(roots, None, mode.grad, mode.grad, replay.floor)
        return [edge and found.get(edge) for edge in self.edges]

"""Translates a backward, one stretch at a time. A stretch ends at the next hook or custom function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from anfold._core.differentiation.engine import leading_to
from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, Leaf, TapeNode, Tracked
from anfold._core.ir.graph import Node, Value
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._pytorch.handlers.gradients import NO_GRADIENT
from anfold._pytorch.pending.paths import Fixed, Input
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.running.history import FREED
from anfold._pytorch.translating.tracer import Call, CallEntry
from anfold._pytorch.translating.translation import SyntheticCall, Translation
from anfold._pytorch.translating.walking import Walk, repeat, to_repeat


class _Backward(Walk):
    def __init__(self, translation: Translation, wanted: Callable[[Edge], bool] = bool) -> None:
        super().__init__(translation, self._saved_by, wanted)
        self._translation, self._calls = translation, list[Call]()
        self._first_node = len(translation.emit.nodes)
        self._again: dict[int, dict[Value, Array]] = {}  # what each checkpoint has computed anew
        self.hooks: dict[TapeNode, list[tuple[int, int]]] = {}  # which result of a node has which stop
        for number, stop in enumerate(translation.stops):
            if type(stop) is tuple:
                self.hooks.setdefault(stop[0], []).append((stop[1], number))

    def start(self, roots: Sequence[Tensor], seeds: Sequence[Any], with_history: bool = False) -> None:
        self._translation.check_outside_checkpoint()
        for root, seed in zip(roots, seeds, strict=True):
            edge = root._grad_edge()
            if edge is None or id(root) in self._translation.complex or (seed is None and root._type.size != 1):
                raise RefusedError
            if seed is NO_GRADIENT:
                self.send(edge, None)
                continue
            seed = root.new_ones(root._shape) if seed is None else seed.to(root._dtype)
            if seed._shape != root._shape:
                raise RefusedError
            self.send(edge, seed._tracked() if with_history else Tracked(seed._read()))

    def enter(self, node: Any) -> None:
        if node.origin.broken:
            raise RefusedError(node.origin.broken.partition(" (")[0])
        if node.origin.is_stale:
            raise RefusedError("a tensor that a checkpoint uses has been written")
        self._calls.append(node.origin)

    def release(self) -> None:
        for call in self._calls:
            if call.is_freed_by_backward:
                call.broken = FREED

    def checkpoints(self) -> Fixed:
        """The checkpoints that this backward has entered: the number of each, and whether all it saved is freed."""
        numbers, calls = dict.fromkeys([c.checkpoint for c in self._calls if c.saves]), self._translation.saving_calls
        return Fixed(tuple([(n, all(call.broken for call in calls[n])) for n in numbers if n in calls]))

    def saved_again(self) -> list[Storage]:
        """What the calls on its way have saved and its own ops read, which a higher derivative needs in its turn."""
        translation, read = self._translation, set[Value]()
        for value in [value for node in translation.emit.nodes[self._first_node :] for value in node.inputs]:
            read.add(value)
            while value.node is not None and isinstance(value.node.op, Movement):
                read.add(value := value.node.inputs[0])
        return [each for call in self._calls for each in call.saved if translation.term(each.value) in read]

    def _saved_by(self, entry: CallEntry, gradient: Tracked) -> Sequence[Array]:
        """The values that an entry has saved. Those of a checkpoint are computed again.

        Their operands wait for the gradient, so that the compiler does not merge them with the first run's.
        """
        translation, checkpoint = self._translation, entry.origin.checkpoint
        if checkpoint is None:
            return entry.saved or ()
        values, arrays = [*map(translation.term, entry.saved or ())], self._again.setdefault(checkpoint, {})

        def repeats(node: Node) -> bool:
            return translation.checkpoint_of.get(node) == checkpoint and not node.op.has_effect

        def kept(value: Value) -> Array:
            array = Tracked(translation.pending(value))
            is_activation = value.node is not None and value.dtype.is_floating_point and value.shape
            return cast("Tracked", array.after(Tracked(gradient.value))).value if is_activation else array.value

        repeat(to_repeat(values, repeats, arrays), arrays, kept)
        return [arrays.get(value) or translation.pending(value) for value in values]


def _gradient_for(translation: Translation, owner: Tensor, gradient: Tracked) -> Tensor:
    """A tensor of its own, which has the strides of `owner` as a `.grad` does."""
    layout = owner._logical_layout()
    result = translation.fresh(
        Tensor._wrap(gradient.value, gradient.edge), layout.order() if layout.is_dense() else None
    )
    if id(owner) in translation.complex:
        translation.complex.add(id(result))
    return result


def _stand_in(translation: Translation, edge: Edge) -> Tensor:
    """A tensor that has nothing but a history, by which a backward finds its way on after a stop."""
    twin = Tensor._wrap(translation.placeholder(edge[0].types[edge[1]]), edge)
    leaf = translation.leaves.get(edge[0])
    if leaf is not None and id(translation.twins[leaf]) in translation.complex:
        raise RefusedError("complex numbers")
    translation.only_history.add(id(twin))
    return twin


def _pull_back(
    translation: Translation, roots: Sequence[Tensor], seeds: Sequence[Any], retain: bool, passed: Sequence[int]
) -> Any:
    """Go backward up to the next stop that has not been `passed`.

    The result has four parts:

    - The leaves that were reached, their gradients, and their places among the inputs. The places are only given if
      every leaf is an input and has a gradient.
    - The frontier that is left.
    - The checkpoints on the way.
    - The stop, if there is one: its number, the gradients that have reached it, and the tensors from which its own
      gradients go on.
    """
    backward, leaves, gradients = _Backward(translation), [], []
    frontier: list[tuple[Tensor, Any]] = []
    stop: Any = None

    def tensor(gradient: Tracked | None) -> Tensor | None:
        return None if gradient is None else Tensor._wrap(gradient.value)

    with grad_mode(False):
        backward.start(roots, seeds)
        for node, douts in backward:
            hooks = [pair for pair in backward.hooks.get(node, ()) if pair[1] not in passed]
            if stop is None and hooks:
                index, number = hooks[0]
                stop, douts[index] = (
                    (Fixed(number), (tensor(douts[index]),), (_stand_in(translation, (node, index)),)),
                    None,
                )
            elif type(node) is Leaf and not hooks:
                leaves.append(leaf := translation.twins[translation.leaves[node]])
                gradients.append(douts[0] and _gradient_for(translation, leaf, douts[0]))
                continue
            elif stop is None:
                backward.enter(node)
                if type(node) is CallEntry:
                    backward.pass_through(node, douts)
                else:
                    onward = tuple([edge and _stand_in(translation, edge) for edge in node.edges])
                    stop = Fixed(node.number), tuple(map(tensor, douts)), onward  # type: ignore[attr-defined]
                continue
            frontier += [(_stand_in(translation, (node, n)), Tensor._wrap(g.value)) for n, g in enumerate(douts) if g]
            if not any(douts):
                frontier.append((_stand_in(translation, (node, 0)), Fixed(NO_GRADIENT)))
    if not retain:
        backward.release()
    names = [translation.names[id(leaf)] for leaf in leaves]
    places = [name.index for name, each in zip(names, gradients) if type(name) is Input and each is not None]
    reached = tuple(leaves), tuple(gradients), Fixed(tuple(places) if len(places) == len(leaves) else ())
    return reached, tuple(frontier), backward.checkpoints(), stop


def _grad(
    translation: Translation, roots: Any, seeds: Any, inputs: Sequence[Tensor], retain: bool, create: bool, unused: bool
) -> Any:
    """`autograd.grad`, where no stop lies on the way. `unused` allows an input that no gradient reaches.

    Gives the checkpoints on the way, and then the gradients.
    """
    ends = [each._grad_edge() for each in inputs]
    if None in ends or not inputs:
        raise RefusedError
    edges = cast("list[Edge]", ends)
    useful = leading_to(edges, filter(None, [root._grad_edge() for root in roots]))
    backward = _Backward(translation, lambda edge: edge[0] in useful or edge in ends)
    found: dict[Edge, Tracked | None] = {}
    with grad_mode(create):
        backward.start(roots, seeds, create)
        for node, douts in backward:
            if node in backward.hooks or (node in useful and type(node) is not CallEntry):
                raise RefusedError("a hook or a custom function lies on its way")
            found.update({(node, index): dout for index, dout in enumerate(douts)})
            if node in useful:
                backward.enter(node)
                backward.pass_through(cast("CallEntry", node), douts)
    if not unused and not all(map(found.get, edges)):
        raise RefusedError
    if not retain:
        backward.release()
    if create:
        translation.call.saves, translation.call.saved = True, backward.saved_again()
    gradients = [(g := found.get(edge)) and _gradient_for(translation, x, g) for x, edge in zip(inputs, edges)]
    return backward.checkpoints(), *gradients


PULL_BACK, GRAD = SyntheticCall("backward", _pull_back), SyntheticCall("torch.autograd.grad", _grad)

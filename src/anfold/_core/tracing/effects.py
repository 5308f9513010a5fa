"""What a call gives back and leaves behind, planned at the end of its trace and carried out after each run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from anfold._core.differentiation.engine import nodes_above
from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, Leaf, Tracked
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array, on_host
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.host_scalars import HostScalar
from anfold._core.tensor.storage import Step, steps_between, with_places
from anfold._core.tracing.guards import MISSING, Probe, Snapshot, is_immutable, same, user_attributes
from anfold._core.tracing.handles import Places
from anfold._core.tracing.trace import Trace, refusal
from anfold._core.tracing.trees import Structure, flatten, unflatten
from anfold._core.tracing.watched import Change

# A *reference* is the place of an older handle, or else `~n` for the handle that recipe `n` makes.


class Recipe(NamedTuple):
    """How to make a handle that the trace made."""

    kind: type[Tensor]
    type: TensorType
    layout: Layout | None
    output: int | None  # holds its elements, unless it has an owner, and carries its history
    owner: int | None = None  # refers to the handle whose cell it shares
    view: Step | None = None  # from that cell's value, or from the owner's if that is an argument with a stand-in
    places: tuple[int, ...] = ()  # the outputs that hold the places of that view's steps


class Tree(NamedTuple):
    """Nested containers whose leaves are constants, but for those that are tensors and host scalars."""

    structure: Structure
    constants: list[Any]
    tensors: list[tuple[int, int]]  # the place of a leaf, and a reference
    scalars: list[tuple[int, int]]  # the place of a leaf, and a place in the script

    def build(self, handles: list[Tensor], numbers: list[Any]) -> Any:
        leaves = self.constants.copy()
        for place, reference in self.tensors:
            leaves[place] = handles[reference]
        for place, number in self.scalars:
            leaves[place] = numbers[number]
        return unflatten(self.structure, iter(leaves))


class Effects:
    """The first outputs of the graph are the new values of the cells of the handles at `written`."""

    def __init__(self, proxied: int) -> None:
        self.proxied = proxied
        self.written: list[int] = []
        self.assigned: list[tuple[int, int, bool]] = []  # an argument, an output, and whether its history changes too
        self.toggled: list[tuple[int, bool]] = []  # a handle, and whether it now requires grad
        self.recipes: list[Recipe] = []
        self.leaves: list[int] = []  # the new handles that require grad
        self.bases: list[tuple[int, int]] = []  # a new view, and the handle whose history it follows
        self.histories: list[tuple[int, int]] = []  # an older handle, and the output that carries its new history
        self.rebound: list[tuple[int, int]] = []  # an older handle, and what its `.data` becomes
        self.grads: list[tuple[int, int | None]] = []
        self.attributes: list[tuple[int, str, Tree]] = []  # what the user has put on arguments and new handles
        self.stores: list[tuple[Probe | Snapshot, Tree]] = []
        self.result = Tree(None, [None], [], [])

    def overwrites(self) -> bool:
        """Whether results take the place of an argument's elements, or of a tensor that Python state holds."""
        return bool(self.assigned or self.rebound) or any(tree.tensors for _, tree in self.stores)

    def toggle(self, tensors: list[Tensor]) -> None:
        for place, requires_grad in self.toggled:
            tensors[place]._become_leaf() if requires_grad else tensors[place]._set_grad_edge(None)

    def carry_out(
        self, tensors: list[Tensor], arrays: Sequence[Array], edges: Sequence[Edge | None], numbers: list[Any]
    ) -> Any:
        handles: list[Any] = tensors + [None] * len(self.recipes)
        for number in reversed(range(len(self.recipes))):
            kind, type, layout, output, owner, view, places = self.recipes[number]
            if owner is None:
                handle = kind._wrap(arrays[output], edges[output])  # type: ignore[index]
            else:
                handle = kind._alias(handles[owner])
                handle._type, handle._edge = type, None if output is None else edges[output]
                if places and layout is not None:
                    view, layout = with_places(view, layout, [on_host(arrays[place]).item() for place in places])
                if 0 <= owner < self.proxied:
                    view, layout = _through(handles[owner], view, layout)
                handle._view = view
            if layout is not None or owner is not None:
                handle._layout = layout
            handles[~number] = handle
        for reference in self.leaves:
            handles[reference]._become_leaf()
        sources = [Tensor._wrap(arrays[output], edges[output]) for _, output, _ in self.assigned]
        for (place, _, followed), source in zip(self.assigned, sources):
            with grad_mode(followed):
                tensors[place]._assign(source, "jit")
        for place, output in self.histories:
            tensors[place]._set_grad_edge(edges[output])
        for reference, followed_reference in self.bases:
            base = handles[followed_reference]
            base = base if base._base is None else base._base
            handles[reference]._base, handles[reference]._base_edge = base, base._edge
        for place, reference in self.rebound:
            handles[place].data = handles[reference]
        for reference, grad in self.grads:
            handles[reference]._grad = None if grad is None else handles[grad]
        for reference, name, tree in self.attributes:
            Probe(dict.get, vars(handles[reference]), name, MISSING, name).write(tree.build(handles, numbers))
        for location, tree in self.stores:
            location.write(tree.build(handles, numbers))
        return self.result.build(handles, numbers)


def _through(argument: Tensor, view: Step | None, layout: Layout | None) -> tuple[Step | None, Layout | None]:
    """A view of an argument's stand-in as the same view of that argument."""
    if view is None:
        return argument._view, argument._layout
    assert layout is not None
    end = argument._view
    for step in steps_between(None, view):
        end = step._replace(parent=end, source=argument._layout if step.parent is None else step.source)
    return end, layout._replace(offset=layout.offset + argument._logical_layout().offset)


class Planner:
    """Works out the effects of a finished trace, which must still be active, and the `outputs` that they need."""

    def __init__(self, trace: Trace, places: Places, inputs: Sequence[Value]) -> None:
        """`inputs` are the first values of the arguments' stand-ins."""
        self._trace, self._places, self._inputs = trace, places, inputs
        self._arguments = [(x, {name: vars(x)[name] for name in user_attributes(x)}) for x in places.tensors]
        self._new: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self.effects = Effects(len(inputs))
        self.outputs: list[Tracked] = []

    def plan(self, result: Any, changes: Sequence[Change]) -> None:
        trace, effects = self._trace, self.effects
        self.outputs += map(Tracked, trace.written.values())
        effects.result = self._tree(result)
        effects.stores = [(location, self._stored(location, value)) for location, value in changes]
        for owner, grad in trace.grads_written.items():
            effects.grads.append((self._refer(trace.noted[owner].tensor), None if grad is None else self._refer(grad)))
        for tensor, before in self._arguments:
            self._plan_attributes(tensor, before)
        self._plan_older_handles()
        owners = self._places.of_cells()
        effects.written = [owners[cell] for cell in trace.written]
        self._plan_new_handles(owners)

    def _output(self, value: Tracked) -> int:
        self.outputs.append(value)
        return len(self.outputs) - 1

    def _refer(self, tensor: Tensor) -> int:
        self._trace.note(tensor)
        if not self._trace.is_new(tensor):
            return self._places.of(tensor)
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self._new)
            self._new.append(tensor)
            if tensor._grad is not None:
                self.effects.grads.append((self._refer(tensor), self._refer(tensor._grad)))
            self._plan_attributes(tensor, {})
        return ~self._numbers[id(tensor)]

    def _plan_attributes(self, tensor: Tensor, before: dict[str, Any]) -> None:
        for name in dict.fromkeys([*before, *user_attributes(tensor)]):
            if not same(value := vars(tensor).get(name, MISSING), before.get(name, MISSING)):
                self.effects.attributes.append((self._refer(tensor), name, self._tree(value)))

    def _tree(self, value: Any) -> Tree:
        leaves: list[Any] = []
        structure = flatten(value, leaves)
        tensors = [(place, self._refer(leaf)) for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        scalars = [(place, leaf.place) for place, leaf in enumerate(leaves) if isinstance(leaf, HostScalar)]
        return Tree(structure, [None if isinstance(x, Tensor | HostScalar) else x for x in leaves], tensors, scalars)

    def _stored(self, location: Probe | Snapshot, value: Any) -> Tree:
        """An object without traced parts is stored as it is. If it can change, it must not be stored a second time."""
        tree = self._tree(value)
        if tree.tensors or tree.scalars:
            return tree
        if not all(map(is_immutable, value if isinstance(location, Snapshot) else [value])):
            self._trace.single_use = f"it stores an object in {location.label}"
        return Tree(None, [value], [], [])

    def check_leaves(self) -> None:
        """A new leaf does not exist yet when the call joins the tape, so no gradient could reach it from there."""
        leaves = {self._new[~reference]._edge for reference in self.effects.leaves}
        for node in nodes_above(self._trace.floor, [output.edge for output in self.outputs]) if leaves else ():
            if not leaves.isdisjoint(node.edges) and not self._trace.differentiated:
                raise refusal("handing out a new leaf together with what was computed from it", "Make the leaf outside")

    def _plan_older_handles(self) -> None:
        trace, effects = self._trace, self.effects
        for tensor, before, hooks in list(trace.noted.values()):
            place = self._places.of(tensor)
            if before.edge is not None and before.edge[0].hooks != hooks:
                raise refusal(
                    "leaving a hook added to, or taken off, a tensor from outside the function",
                    "Do that outside, or put the hook on a clone",
                )
            edge, followed = tensor._edge, False
            if tensor._base is None and edge != before.edge:
                followed = edge is not None and not isinstance(edge[0], Leaf)
                if not followed and not (edge and before.edge and isinstance(before.edge[0], Leaf)):
                    effects.toggled.append((place, edge is not None))
            moved = (tensor._storage, tensor._view, tensor._layout) != (before.storage, before.view, before.layout)
            if place < len(self._inputs) and before.storage.value is not self._inputs[place]:
                value = Tracked(before.storage.value, edge if followed and not moved else None)
                effects.assigned.append((place, self._output(value), value.edge is not None))
                followed = followed and moved
            if followed:
                effects.histories.append((place, self._output(tensor._tracked())))
            if moved:
                effects.rebound.append((place, self._refer(Tensor._alias(tensor))))

    def _plan_new_handles(self, owners: dict[object, int]) -> None:
        """A cell that several handles share gets a hidden handle on all of it, which comes last and is made first."""
        trace, recipes = self._trace, self.effects.recipes
        hidden: list[Recipe] = []
        for cell, count in Counter(tensor._storage for tensor in self._new).items():
            if count > 1 and cell not in owners:
                whole = trace.read(cell)
                owners[cell] = ~(len(self._new) + len(hidden))
                hidden.append(Recipe(Tensor, whole.type, None, self._output(Tracked(whole))))
        for number, tensor in enumerate(self._new):
            owner, tracked, base = owners.get(tensor._storage), tensor._tracked(), tensor._base
            if tracked.edge is not None and isinstance(tracked.edge[0], Leaf):
                self.effects.leaves.append(~number)
            output = self._output(tracked) if owner is None or tracked.edge is not None else None
            steps = [] if owner is None else steps_between(None, tensor._view)
            places = tuple(self._output(Tracked(step.place)) for step in steps if step.place is not None)
            recipes.append(Recipe(type(tensor), tensor._type, tensor._layout, output, owner, tensor._view, places))
            if owner is not None and base is not None and (id(base) in self._numbers or not trace.is_new(base)):
                self.effects.bases.append((~number, self._refer(base)))
        recipes += hidden

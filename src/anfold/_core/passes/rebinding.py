"""Compiles a graph that differs from earlier ones only in its sizes without running the passes.

Once a kind of graph has come with several sizes, the passes run on it with the numbers that changed as `Varying`
ones. The recipe that this leaves serves all sizes at which the passes would decide alike, and gives exactly what they
would give. Only the choices made by `Compilation.typical` are kept from the sizes at which it was recorded, and those
change no bits. So a result never depends on which sizes came before.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from anfold._core.ir.graph import Graph, GraphEmitter, Value
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.ir.verifier import MalformedError
from anfold._core.ops.primitives.control import Foreign
from anfold._core.ops.primitives.sources import Constant
from anfold._core.runtime.arrays import ArrayMeta
from anfold._core.runtime.backend import Compilation
from anfold._core.support.lru import LruCache
from anfold._core.support.recipes import Recipe, present_value, recording
from anfold._core.support.settings import settings

PLAIN_RUNS = 2  # recording takes longer than a plain run, so it waits for a sign that more sizes will come
SPARE_RECORDINGS = 12  # that a kind of graph may have beyond the number of times that its recipes have served
MOST_RECIPES = 64  # of one kind of graph
MOST_SKELETONS = 16  # of one model; they differ in which sizes happen to be equal
MOST_SLOTS = 500_000  # of all recipes together, at about 200 bytes each

T = TypeVar("T")
Remake = Callable[[], Compilation]
Sized = TensorType | Layout | Constant | tuple[int, ...]  # the parts of a graph that hold numbers


class ResizedGraph(Graph):
    """`with_parts(model, new)`, which is built only when its fields are first read. A recipe that fits reads none."""

    model: Graph
    new: dict[Any, Any]

    def __init__(self, model: Graph, new: dict[Any, Any]) -> None:
        vars(self).update(model=model, new=new)

    def __getattr__(self, field: str) -> Any:
        vars(self).update(vars(with_parts(self.model, self.new)))
        return object.__getattribute__(self, field)


class _Skeleton(NamedTuple):
    """A graph without its numbers."""

    structure: Hashable | None  # which names each part by its place; None if an op holds a graph of its own
    parts: dict[Any, int]  # the distinct ones, each with its place


@dataclasses.dataclass
class _Kind:
    """The graphs of one structure. Threads that race on it lose at most a recipe."""

    first: list[Any]  # the numbers of the first graph
    changed: set[int] = dataclasses.field(default_factory=set)  # the places at which later ones differed
    plain_runs: int = 0
    credit: int = SPARE_RECORDINGS


class _Recorded(NamedTuple):
    """A recipe for the requests that are like `model`, except that the recipe's inputs stand for some numbers."""

    model: Compilation
    parts: list[Sized]
    numbers: list[Any]
    firsts: list[int]  # for each input, the first place among the numbers at which it stands
    places: list[tuple[int, int]]  # every such place, with its input
    recipe: Recipe
    typical: list[int]  # what `Compilation.typical` gave, in order
    settings: Hashable

    def numbers_for(self, inputs: Sequence[Any]) -> list[Any]:
        numbers = self.numbers.copy()
        for place, which in self.places:
            numbers[place] = inputs[which]
        return numbers

    def with_choices(self, request: Compilation) -> Compilation:
        """A request for which the passes choose as the recipe does, unless the settings have changed since."""
        numbers = iter(self.typical if self.settings == settings.snapshot() else ())
        return dataclasses.replace(request, typical=functools.partial(next, numbers))

    def request_for(self, inputs: Sequence[Any]) -> Compilation:
        rest, model = iter(self.numbers_for(inputs)), self.model
        new = {part: _with_numbers(part, tuple([next(rest) for _ in _numbers_of(part)])) for part in self.parts}
        metas = [ArrayMeta(meta.type.dtype, new[meta.layout], meta.device) for meta in model.metas]
        graph = with_parts(model.graph, new)
        return self.with_choices(dataclasses.replace(model, graph=graph, metas=metas, refusals=[]))


_kinds: LruCache[_Kind] = LruCache(4096)  # by the hash of their structure, so that one that never returns costs little
_recorded: LruCache[list[_Recorded]] = LruCache(1024)
_models: weakref.WeakKeyDictionary[Graph, tuple[list[Sized], LruCache[_Skeleton]]] = weakref.WeakKeyDictionary()
_slots = 0  # of those that were recorded since it was last emptied


def rebound(request: Compilation, run: Callable[[Compilation], T]) -> tuple[T, Remake | None]:
    """What `run(request)` gives and, if that came from a recipe, a light function that makes the request again.

    `run` must depend on nothing but the request and the settings, and be the same for requests that are alike.
    """
    described = None if settings.print_after else _describe(request)
    if described is None:
        return run(request), None
    structure, parts, numbers = described
    kind = _kinds.get(key := (hash(structure), len(numbers))) or _kinds.put(key, _Kind(numbers))
    known = _recorded.get(structure) or []
    if found := _follow(known, numbers, request, run):
        kind.credit += 1
        return found
    kind.changed = kind.changed | {place for place, first in enumerate(kind.first) if first != numbers[place]}
    if kind.plain_runs < PLAIN_RUNS or not kind.changed or kind.credit <= 0:
        kind.plain_runs += 1
        return run(request), None
    kind.credit -= 1
    try:
        model, parts = (known[0].model, known[0].parts) if known else (_detached(request, parts), parts)
        new = _record(model, run, parts, numbers, sorted(kind.changed))
    except Exception:  # also the user's error, which a plain run words properly
        result, kind.credit = run(request), 0
        if settings.verify:
            raise
        return result, None
    _keep(structure, [new, *known][:MOST_RECIPES])
    return _follow([new], numbers, request, run) or (run(request), None)


def _keep(structure: Hashable, recipes: list[_Recorded]) -> None:
    """Store the recipes of one structure. When all recipes take too much memory, only the newest is kept.

    Each kind of graph keeps its `credit`, so graphs that keep pushing each other out soon stop being recorded.
    """
    global _slots
    _slots += len(recipes[0].recipe.slots)
    if _slots > MOST_SLOTS:
        _recorded.clear()
        recipes, _slots = recipes[:1], len(recipes[0].recipe.slots)
    _recorded.put(structure, recipes)


def _follow(
    known: list[_Recorded], numbers: list[Any], request: Compilation, run: Callable[[Compilation], T]
) -> tuple[T, Remake] | None:
    """The result of the first recipe that applies. With ANFOLD_VERIFY, it is compared with that of the passes."""
    for each in known.copy():
        inputs = [numbers[place] for place in each.firsts]
        if each.numbers_for(inputs) == numbers and (result := each.recipe.follow(inputs)) is not None:
            if settings.verify and _contents(result) != _contents(run(each.with_choices(request))):
                raise MalformedError(f"rebinding to {inputs} does not give what the passes give")
            if each is not known[0]:  # most sizes fit the same recipe, which should be tried first
                known[:] = [each, *[other for other in known if other is not each]]
            return result, functools.partial(each.request_for, inputs)
    return None


def clear() -> None:
    _kinds.clear()
    _recorded.clear()


def _describe(request: Compilation) -> tuple[Hashable, list[Sized], list[Any]] | None:
    """All that the passes can see but the numbers, the distinct parts that hold those, and the numbers.

    None if an op holds a graph of its own.
    """
    skeleton, parts = _skeleton_of(request.graph)
    if skeleton is None:
        return None
    structure: list[Any] = [skeleton, settings.snapshot(), request.repeated, request.threads, tuple(request.invariant)]
    structure += *request.donated.items(), request.blank, request.gpu_flags, request.lender is None
    structure += *[(meta.type.dtype, meta.device) for meta in request.metas], *request.result_devices
    structure += [parts.setdefault(meta.layout, len(parts)) for meta in request.metas]
    numbers: list[Any] = []
    for part in parts:
        numbers += _numbers_of(part)
        structure += type(part), getattr(part, "dtype", None), len(numbers)
    return tuple(structure), list(parts), numbers


def _skeleton_of(graph: Graph) -> _Skeleton:
    """A graph's skeleton. A resized graph reuses that of an earlier one in which the same parts were equal."""
    if not isinstance(graph, ResizedGraph):
        return _read_skeleton(graph)
    if graph.model not in _models:
        _models[graph.model] = list(_read_skeleton(graph.model).parts), LruCache(MOST_SKELETONS)
    (old_parts, skeletons), parts = _models[graph.model], dict[Any, int]()
    equalities = tuple([parts.setdefault(graph.new.get(part, part), len(parts)) for part in old_parts])
    skeleton = skeletons.get(equalities) or skeletons.put(equalities, _read_skeleton(graph))
    return _Skeleton(skeleton.structure, parts)


def _read_skeleton(graph: Graph) -> _Skeleton:
    parts, places = dict[Any, int](), {value: place for place, value in enumerate(graph.inputs)}
    structure: list[Any] = [parts.setdefault(value.type, len(parts)) for value in graph.inputs]
    for node in graph.nodes:
        op = node.op
        if not op.interned and not isinstance(op, Foreign):
            return _Skeleton(None, parts)
        kind = (parts.setdefault(op, len(parts)),) if type(op) is Constant else op
        structure += kind, parts.setdefault(node.sizes, len(parts)), *map(places.__getitem__, node.inputs), node.source
        for value in node.outputs:
            places[value] = len(places)
            structure.append(parts.setdefault(value.type, len(parts)))
    return _Skeleton((*structure, None, *map(places.__getitem__, graph.outputs)), parts)


def _numbers_of(part: Sized) -> Sequence[Any]:
    if isinstance(part, TensorType):
        return part.shape
    if isinstance(part, Layout):
        return (*part.shape, *part.strides, part.offset)
    return (part.bits,) if isinstance(part, Constant) else part


def _with_numbers(part: Sized, numbers: tuple[Any, ...]) -> Any:
    if isinstance(part, TensorType):
        return TensorType(part.dtype, numbers)
    if isinstance(part, Layout):
        return Layout(numbers[: len(part.shape)], numbers[len(part.shape) : -1], numbers[-1])
    return Constant(part.dtype, *numbers) if isinstance(part, Constant) else numbers


def _detached(request: Compilation, parts: list[Sized]) -> Compilation:
    """The request with a copy of its graph, since the original's values would keep their emitter alive."""
    return dataclasses.replace(request, graph=with_parts(request.graph, {part: part for part in parts}))


def _record(
    model: Compilation, run: Callable[[Compilation], Any], parts: list[Sized], numbers: list[Any], places: list[int]
) -> _Recorded:
    """Run the passes with varying numbers at `places`. Those that are equal now are one input of the recipe."""
    distinct: dict[Any, int] = {}
    inputs = [(place, distinct.setdefault(numbers[place], len(distinct))) for place in places]
    firsts = {which: place for place, which in reversed(inputs)}
    noted: list[int] = []

    def typical(number: int) -> int:
        noted.append(present_value(number))
        return noted[-1]

    with recording(list(distinct)) as recorder:
        starts = [firsts[n] for n in range(len(firsts))]
        recorded = _Recorded(model, parts, numbers, starts, inputs, cast("Recipe", None), noted, settings.snapshot())
        request = dataclasses.replace(recorded.request_for(recorder.inputs), typical=typical)
        return recorded._replace(recipe=recorder.finish(run(request)))


def with_parts(graph: Graph, new: dict[Any, Any]) -> Graph:
    """A copy of a graph in which each type, each tuple of sizes and each constant is what `new` has for it."""
    emit = GraphEmitter()
    values: dict[Value, Value] = {value: emit.input(new[value.type]) for value in graph.inputs}
    for node in graph.nodes:
        emit.source, types = node.source, [new[value.type] for value in node.outputs]
        results = emit.add(new.get(node.op, node.op), [values[value] for value in node.inputs], new[node.sizes], types)
        values.update(zip(node.outputs, results))
    return Graph(tuple(emit.inputs), tuple(emit.nodes), tuple([values[value] for value in graph.outputs]))


def _contents(result: object) -> object:
    """A result in a form that compares by value. What can be changed is numbered in the order of its first use."""
    numbers: dict[int, int] = {}

    def contents(x: Any) -> object:
        if isinstance(x, tuple | list):
            return [contents(part) for part in x]
        declared = getattr(type(x), "__dataclass_params__", None)
        if declared is None or (declared.eq and declared.frozen):
            return x
        number = None if declared.frozen else numbers.setdefault(id(x), len(numbers))
        fields = [each for each in dataclasses.fields(x) if each.init and each.compare]
        return type(x), number, [contents(getattr(x, each.name)) for each in fields]

    return contents(result)

"""The nodes of PyTorch's autograd graph that stand for segments (see `segments.py`), with what each call has kept."""

from __future__ import annotations

import array
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from anfold._core.differentiation.engine import backpropagate
from anfold._core.differentiation.mode import grad_mode, untraced
from anfold._core.differentiation.tape import Edge, Leaf, Tracked
from anfold._core.ir.extents import known
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._pytorch import private
from anfold._pytorch.devices import HOST, Target
from anfold._pytorch.memory import THEIR_DTYPES, Form, borrowed, copy_out, meta_for
from anfold._pytorch.running.segments import Segment
from anfold._pytorch.translating.translation import OVERWRITTEN
from anfold._pytorch.translating.trials import WithHistory

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class SavedTensor(NamedTuple):
    """A kept value that lies in a tensor of PyTorch's. It must still have this version if backward needs it."""

    tensor: torch.Tensor
    version: int
    needed_for: int  # a bit for each input of the segment whose gradient needs it
    form: Form
    offset: int
    meta: ArrayMeta

    @property
    def address(self) -> int:
        return self.tensor.data_ptr() + self.offset

    def as_it_is_now(self, wanted: private.WantedInputs) -> SavedTensor:
        """Check the tensor's version, and copy it to its old strides if setting `.data` has changed them."""
        tensor = self.tensor
        if private.version(tensor) != self.version and wanted.any_of(self.needed_for):
            raise RuntimeError(f"{OVERWRITTEN}: a tensor of shape {list(tensor.shape)}")
        if (tensor.shape, tensor.stride(), tensor.dtype) == self.form:
            return self
        return self._replace(tensor=self.form.empty(tensor.device).copy_(tensor.detach()))


class Versions:
    """Notices a later write to any of some tensors, without keeping their elements alive."""

    __slots__ = ("_counters", "_others")

    def __init__(self, tensors: Iterable[torch.Tensor], others: Iterable[Versions] = ()) -> None:
        self._counters = [(private.version_counter(each), private.version(each)) for each in tensors]
        self._others = others

    def check(self) -> None:
        for counter, version in self._counters:
            if private.version(counter) != version:
                raise RuntimeError(OVERWRITTEN)
        for other in self._others:
            other.check()


class SegmentState:
    """What one call has kept for a segment's backward."""

    __slots__ = ("ancestors", "freed", "kept", "results", "second_runs", "segment", "watched")

    def __init__(self, segment: Segment, kept: list[Any], inputs: Sequence[torch.Tensor]) -> None:
        self.segment = segment
        self.kept = (
            kept  # each is an `Array` or is `SavedTensor`, and only its `ArrayMeta` is left once it has been freed
        )
        self.results: Any = None
        self.watched: dict[int, Versions] = {}  # what else PyTorch would have saved, by the inputs that need it
        self.second_runs: dict[int, Callable[[], None]] = {}  # one for each checkpoint in the segment, by its number
        self.freed: frozenset[int] = frozenset()  # the segment's `saving` calls that a backward has run
        self.ancestors = [each if each.is_leaf else _stand_in_for(each) for each in (() if segment.broken else inputs)]

    def backward(self, node: Any, douts: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        wanted, saving, checkpoints = private.WantedInputs(node), self.segment.saving, self.segment.checkpoints
        with private.without_hooks():
            gradients = private.for_each_in_batch(functools.partial(self._gradients, node, wanted), douts)
        for number, second_run in reversed(self.second_runs.items()):
            if number == self.segment.last_checkpoint or any(map(wanted.any_of, checkpoints[number])):
                second_run()
        if saving and not private.keeps_graph():
            self.freed = self.freed.union(filter(wanted.any_of, saving))
            self.second_runs = {n: each for n, each in self.second_runs.items() if not checkpoints[n] <= self.freed}
            if self.freed == saving:
                self.kept = [each if type(each) is ArrayMeta else each.meta for each in self.kept]
        return gradients

    def _gradients(self, node: Any, wanted: private.WantedInputs, douts: Sequence[Any]) -> Sequence[Any]:
        segment, target = self.segment, self.segment.target
        is_lacking = segment.needs_more and self.freed == segment.saving and bool(self.freed)
        if segment.broken or is_lacking or any(map(wanted.any_of, self.freed)):
            raise RuntimeError(segment.broken or FREED)
        watched = [versions for inputs, versions in self.watched.items() if wanted.any_of(inputs)]
        Versions((), watched).check()
        kept = [each.as_it_is_now(wanted) if type(each) is SavedTensor else each for each in self.kept]
        if self.freed:
            kept = [_zeros(each, target) if type(each) is ArrayMeta else each for each in kept]
        if all(dout is None for dout in douts):  # PyTorch too looks at what it has saved before it finds that out
            return [None] * len(segment.forms)
        douts = [dout if dout is None else private.plain(dout) for dout in douts]
        metas = [d if d is None else meta_for(Form.of(d), target.ours) for d in douts]
        compiled = None if torch.is_grad_enabled() else segment.compiled([each.meta for each in kept], metas)
        if compiled is None:
            arrays = [borrowed(x.tensor, x.offset, x.meta) if isinstance(x, SavedTensor) else x for x in kept]
            with untraced():
                tape = segment.as_tape(arrays)
            read = Versions(
                [x.tensor for x in kept if isinstance(x, SavedTensor) and wanted.any_of(x.needed_for)], watched
            )
            results = node.saved_tensors if segment.saved_results else ()
            sources, forms = [*self.ancestors, *results], [*segment.forms, *map(_dense_form, results)]
            gradients = _differentiated(target, *tape, sources, forms, read, douts)[: len(segment.forms)]
        else:
            program, reached, extras = compiled
            gradients = [None] * len(segment.forms)
            addresses = [each.address for each in kept]
            addresses += [dout.data_ptr() for dout in douts if dout is not None] + [each.address for each in extras]
            for number in reached:
                gradients[number] = gradient = segment.forms[number].empty(target.theirs)
                addresses.append(gradient.data_ptr())
            program.run_at(array.array("q", addresses), target.lender)
        return gradients


def _zeros(meta: ArrayMeta, target: Target) -> Array:
    """Make a stand-in for a freed value. It only goes into gradients that the running backward does not want."""
    device = target.theirs if meta.device is target.ours else HOST
    return borrowed(torch.zeros(meta.byte_span()[1], dtype=torch.uint8, device=device), 0, meta)


class AnfoldFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: SegmentState, *inputs: torch.Tensor) -> Any:
        results, state.results, ctx.state = state.results, None, state
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[results[place] for place in state.segment.saved_results])
        return results

    @staticmethod
    @private.hidden_from_compile
    def backward(ctx: Any, *douts: torch.Tensor | None) -> Any:
        return None, *ctx.state.backward(ctx, douts)


def attach(state: SegmentState, inputs: Sequence[torch.Tensor]) -> None:
    """Give the state's results their node. Of those that it saves it needs only the history, and not the elements."""
    with _ONLY_HISTORY if state.segment.saved_results else contextlib.nullcontext():
        AnfoldFunction.apply(state, *inputs)  # type: ignore[no-untyped-call]


_ONLY_HISTORY = torch.autograd.graph.saved_tensors_hooks(
    lambda tensor: (tensor.shape, tensor.dtype, tensor.device), lambda form: stand_in(*form)
)


def _dense_form(tensor: torch.Tensor) -> Form:
    return Form.dense(tuple(tensor.shape), tensor.dtype)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that only serves to hold a place in the history, and has room for a single element."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def stand_in_of_type(type: TensorType, device: torch.device) -> torch.Tensor:
    return stand_in(known(type.shape), THEIR_DTYPES[type.dtype], device)


def _stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor with this one's history and none of its elements. A higher derivative needs no more."""
    return WithHistory.apply(tensor, [stand_in(tensor.shape, tensor.dtype, tensor.device)])  # type: ignore[no-untyped-call, no-any-return]


def _differentiated(
    target: Target,
    leaves: Sequence[Leaf],
    results: Sequence[Edge | None],
    ancestors: Sequence[torch.Tensor],
    forms: Sequence[Form],
    read: Versions,
    douts: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """Walk a tape of our own op by op. In grad mode the gradients get a node that walks the longer tape in its turn."""
    read.check()
    again, seeds = torch.is_grad_enabled(), list[tuple[Edge, Tracked]]()
    sources, all_leaves, all_forms = [*ancestors], [*leaves], [*forms]
    for edge, dout in zip(results, douts):
        if edge is not None and dout is not None:
            value = borrowed(dout, 0, meta_for(Form.of(dout), target.ours))
            seeds.append((edge, Tracked(value)))
            if again and dout.requires_grad:
                seeds[-1][1].edge = (leaf := Leaf(lambda: None, (value.type,))), 0
                sources.append(dout)
                all_leaves.append(leaf)
                all_forms.append(_dense_form(dout))
    with untraced(), grad_mode(again), target.in_order():
        found = backpropagate(seeds, None, True, again)
        tracked = [found.get((leaf, 0)) for leaf in leaves]
        gradients = [None if each is None else copy_out(each.value, form, target) for each, form in zip(tracked, forms)]
    if again:
        edges = [each.edge for each in tracked if each]
        state = [gradients, functools.partial(_differentiated, target, all_leaves, edges, sources, all_forms, read)]
        _Differentiated.apply(state, *sources)  # type: ignore[no-untyped-call]
    return gradients


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: list[Any], *sources: torch.Tensor) -> Any:
        gradients, ctx.differentiate = state
        ctx.set_materialize_grads(False)
        return tuple([each for each in gradients if each is not None])

    @staticmethod
    @private.hidden_from_compile
    def backward(ctx: Any, *douts: torch.Tensor | None) -> Any:
        with private.without_hooks():
            return None, *ctx.differentiate([dout if dout is None else private.plain(dout) for dout in douts])

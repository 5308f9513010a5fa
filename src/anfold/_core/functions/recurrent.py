"""Recurrent networks over whole sequences. Each layer and direction is one loop, whatever the length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anfold._core.functions.comparison import where
from anfold._core.functions.joining import cat, stack
from anfold._core.functions.sampling import rand
from anfold._core.ir.dtypes import float32, int64, widened
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites import activations
from anfold._core.ops.composites.recurrence import ElmanStep, GruStep, LstmStep, Masked, Recurrence
from anfold._core.ops.primitives.contraction import Linear
from anfold._core.tensor.arguments import check_floating, check_rank, check_same_dtype, integer, refuse, tensors_of
from anfold._core.tensor.building import beside, iota, require
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant
from anfold._core.tensor.public import public

__all__ = ["gru", "lstm", "rnn_relu", "rnn_tanh"]


class _Padded(NamedTuple):
    input: Tensor
    hx: Any
    params: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    hx: Any
    params: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool


@public
def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Run the layers of an LSTM, and give the last one's output at every step, the final states and the final cells.

    `lstm(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)`
    `lstm(data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)`

    `input` is [steps, batch, features], or with `batch_first` [batch, steps, features]; `data` and `batch_sizes` are
    those of a `PackedSequence`. `hx` holds the first states and cells, each [layers * directions, batch, width].
    `params` lists for each layer and direction the weights of the input and of the state, their biases if `has_biases`,
    and a projection if the states are narrower than the cells. With `train`, `dropout` acts between the layers.
    """
    call = _arguments(args, kwargs)
    states = tensors_of(call.hx)
    if len(states) != 2:
        raise refuse(f"hx must hold a state and a cell, got {len(states)} tensors")
    projects = states[0]._shape[-1:] != states[1]._shape[-1:]
    return _run(LstmStep(projects), 4, call, states, projects)


@public
def gru(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Run the layers of a GRU, and give the outputs and final states. Arguments as for `lstm`, with one tensor `hx`."""
    call = _arguments(args, kwargs)
    return _run(GruStep(), 3, call, [call.hx])


@public
def rnn_tanh(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Run layers whose state is the tanh of a linear map of input and state. Arguments and results as for `gru`."""
    call = _arguments(args, kwargs)
    return _run(ElmanStep(False), 1, call, [call.hx])


@public
def rnn_relu(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Run layers whose state is the ReLU of a linear map of input and state. Arguments and results as for `gru`."""
    call = _arguments(args, kwargs)
    return _run(ElmanStep(True), 1, call, [call.hx])


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> _Padded | _Packed:
    counts = len(args) > 1 and isinstance(args[1], Tensor) and not args[1]._dtype.is_floating_point
    return _Packed(*args, **kwargs) if counts or "batch_sizes" in kwargs else _Padded(*args, **kwargs)


def _run(
    step: Composite, gates: int, call: _Padded | _Packed, initial: Sequence[Tensor], projects: bool = False
) -> tuple[Tensor, ...]:
    check_floating(call[0])
    check_same_dtype(call[0], *initial, *tensors_of(call.params))
    for state in initial:
        check_rank(state, 3, 3)
    if isinstance(call, _Packed):
        x, active = _unpack(call.data, call.batch_sizes, initial[0]._shape[1])
        masks, step = [active.unsqueeze(2)], Masked(step, len(initial))
    else:
        check_rank(call.input, 3, 3)
        x, masks = call.input.transpose(0, 1) if call.batch_first else call.input, []
    _check_shapes(call, x, initial, gates, projects)
    dtype, directions = x._dtype, 2 if call.bidirectional else 1
    each, finals = len(call.params) // (call.num_layers * directions), list[list[Tensor]]()
    for layer in range(call.num_layers):
        x, outputs = _dropped(x, call.dropout) if layer and call.train and call.dropout else x, []
        for reverse in (False, True)[:directions]:
            run = len(finals)
            input_weight, weight, *rest = call.params[run * each : (run + 1) * each]
            projected = apply(Linear(), x, input_weight, *rest[: call.has_biases])
            states = [state[run].to(widened(dtype)) for state in initial]
            loop = Recurrence(step, len(states), len(masks) + 1, reverse)
            results = apply_all(loop, *states, *masks, projected, weight, *rest[call.has_biases :])
            outputs.append(results[0].to(dtype))
            finals.append([result[0 if reverse else -1].to(dtype) for result in results[: len(states)]])
        x = cat(outputs, 2) if call.bidirectional else outputs[0]
    if isinstance(call, _Packed):
        x = x.flatten(0, 1).index_select(0, (~active).flatten().argsort(stable=True)[: len(call.data)])
    elif call.batch_first:
        x = x.transpose(0, 1)
    return x, *[stack(parts) for parts in zip(*finals)]


def _unpack(data: Tensor, batch_sizes: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Packed data as [steps, batch, features], and where it is real. A sequence is padded with its own first step."""
    check_rank(data, 2, 2)
    check_rank(batch_sizes, 1, 1)
    counts, rows = beside(batch_sizes.to(int64), data).unsqueeze(1), iota(batch, data)
    limits = cat([counts.new_full((1, 1), batch), counts[:-1]])
    fits = (counts >= 0) & (counts <= limits) & (counts[:1] == batch) & (counts.sum() == len(data))
    message = "batch_sizes must start at the batch size of hx, never grow, and add up to the data's rows, got {value}"
    counts = require(counts, fits, "PackedSequence", message)
    active = rows < counts
    return data[where(active, counts.cumsum(0) - counts + rows, rows)], active


def _dropped(x: Tensor, p: float) -> Tensor:
    kept = rand(x._shape, dtype=float32, device=x.device) >= p
    return apply(activations.dropout(x._dtype), x, kept, constant(1 / (1 - p) if p < 1 else 0, widened(x._dtype)))


def _check_shapes(call: _Padded | _Packed, x: Tensor, initial: Sequence[Tensor], gates: int, projects: bool) -> None:
    (steps, batch, features), directions = x._shape, 2 if call.bidirectional else 1
    if integer(call.num_layers, "num_layers") < 1 or not 0 <= call.dropout <= 1:
        raise refuse(f"expected at least one layer and a dropout from 0 to 1, got {call.num_layers} and {call.dropout}")
    if not steps:
        raise refuse(f"expected a sequence of at least one step, got {list(call[0]._shape)}")
    for state in initial:
        if state._shape[:2] != (call.num_layers * directions, batch):
            wanted = [call.num_layers * directions, batch, state._shape[2]]
            raise refuse(f"expected a hidden state of {wanted}, got {list(state._shape)}")
    width, hidden = initial[0]._shape[2], initial[-1]._shape[2]
    rest = [(gates * hidden, width), *[(gates * hidden,)] * (2 * call.has_biases), *[(width, hidden)] * projects]
    inputs = [features] * directions + [directions * width] * (directions * (call.num_layers - 1))
    shapes = [shape for columns in inputs for shape in ((gates * hidden, columns), *rest)]
    if len(call.params) != len(shapes):
        raise refuse(f"expected {len(shapes)} tensors in params, got {len(call.params)}")
    for place, (param, shape) in enumerate(zip(call.params, shapes)):
        if param._shape != shape:
            raise refuse(f"expected params[{place}] to have the shape {list(shape)}, got {list(param._shape)}")

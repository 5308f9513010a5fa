"""Recurrent layers and their single steps."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from anfold._core.differentiation.mode import mode
from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.nonlinearities import LstmGates, gru_gates
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor, apply, apply_all
from anfold.nn import functional as F
from anfold.nn.functional._checks import check_choice, check_floats, check_probability, check_tensors
from anfold.nn.modules._settings import add_parameter, describe, fill_uniformly
from anfold.nn.modules.module import Module
from anfold.nn.utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell"]

State: TypeAlias = Sequence[Tensor]  # the hidden state, and after it an LSTM's cell


class _Recurrent(Module):
    _gates: ClassVar[int]
    input_size: int
    hidden_size: int
    bias: bool
    proj_size = 0

    def _step(self, state: State, from_input: Tensor, from_state: Tensor) -> State:
        raise NotImplementedError

    def _state_widths(self) -> Ints:
        return (self.hidden_size,)

    def _add_weights(self, suffix: str, inputs: int, device: Any, dtype: DType | None) -> None:
        rows = self._gates * self.hidden_size
        add_parameter(self, f"weight_ih{suffix}", (rows, inputs), device, dtype)
        add_parameter(self, f"weight_hh{suffix}", (rows, self._state_widths()[0]), device, dtype)
        for name in ("bias_ih", "bias_hh"):
            add_parameter(self, name + suffix, (rows,), device, dtype, self.bias)

    def reset_parameters(self) -> None:
        fill_uniformly(self.parameters(), self.hidden_size)

    def _check_input(self, input: Tensor, ranks: Ints) -> None:
        name = self._get_name()
        check_tensors(name, input)
        if input.ndim not in ranks:
            expected = " or ".join(f"{rank}D" for rank in ranks)
            raise error(ValueError, name, f"expected a {expected} input, got {list(input.shape)}")
        if input.shape[-1] != self.input_size:
            raise error(
                RuntimeError, name, f"expected input_size {self.input_size} as the last size, got {list(input.shape)}"
            )

    def _initial(self, input: Tensor, given: Any, leading: Ints) -> State:
        """The given state, checked to be [leading..., width], or zeros."""
        name, shapes = self._get_name(), [(*leading, width) for width in self._state_widths()]
        if given is None:
            return [input.new_zeros(shape) for shape in shapes]
        state = list(given) if isinstance(given, tuple | list) and len(shapes) > 1 else [given]
        if mode.autocast is None:  # under it, what one step gives the next need not have the input's dtype
            check_floats(name, input, *state)
        check_tensors(name, *state)
        if [part._shape for part in state] != shapes:
            expected, got = (
                " and ".join(str(list(shape)) for shape in each) for each in (shapes, [part._shape for part in state])
            )
            raise error(RuntimeError, name, f"expected a hidden state of {expected}, got {got}")
        return state


def _as_result(state: State) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class _Elman(_Recurrent):
    _gates = 1

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        check_choice(self._get_name(), "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity

    def _step(self, state: State, from_input: Tensor, from_state: Tensor) -> State:
        total = from_input + from_state
        return [total.tanh() if self.nonlinearity == "tanh" else F.relu(total)]


class _Gru(_Recurrent):
    _gates = 3

    def _step(self, state: State, from_input: Tensor, from_state: Tensor) -> State:
        return [apply(gru_gates(state[0]._dtype), state[0], from_input, from_state)]


class _Lstm(_Recurrent):
    _gates = 4

    def _state_widths(self) -> Ints:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, state: State, from_input: Tensor, from_state: Tensor) -> State:
        return apply_all(LstmGates(), state[1], from_input, from_state)


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        state = self._initial(input, hx, input._shape[:-1])
        x, *state = (part if input.ndim == 2 else part[None] for part in (input, *state))
        state = self._step(
            state, F.linear(x, self.weight_ih, self.bias_ih), F.linear(state[0], self.weight_hh, self.bias_hh)
        )
        return _as_result(state if input.ndim == 2 else [part[0] for part in state])

    def extra_repr(self) -> str:
        return ", ".join(
            filter(None, [f"{self.input_size}, {self.hidden_size}", describe(self, "", bias=True, nonlinearity="tanh")])
        )


class RNNCell(_Elman, _Cell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Gru, _Cell):
    pass


class LSTMCell(_Lstm, _Cell):
    pass


class RNNBase(_Recurrent):
    """Layers that each run over a whole sequence, in one direction or both. Under `jit` the steps are unrolled."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        name = self._get_name()
        check_probability(name, dropout)
        if min(input_size, hidden_size, num_layers) < 1:
            sizes = f"{input_size}, {hidden_size} and {num_layers}"
            raise error(ValueError, name, f"input_size, hidden_size and num_layers must be positive, got {sizes}")
        if proj_size and not (isinstance(self, _Lstm) and 0 < proj_size < hidden_size):
            raise error(ValueError, name, f"proj_size is for LSTM only, and must be below hidden_size, got {proj_size}")
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.proj_size = num_layers, proj_size
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, float(dropout), bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(
                    suffix, (1 + bidirectional) * self._state_widths()[0] if layer else input_size, device, dtype
                )
                add_parameter(self, f"weight_hr{suffix}", (proj_size, hidden_size), device, dtype, proj_size > 0)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Does nothing: the weights need no particular place in memory."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and each layer's and direction's final state."""
        runs = self.num_layers * (1 + self.bidirectional)
        if isinstance(input, PackedSequence):
            self._check_input(input.data, (2,))
            counts = input.batch_sizes.tolist()
            state = _reordered(self._initial(input.data, hx, (runs, counts[0])), input.sorted_indices)
            output, state = self._run(input.data, state, counts)
            return input._replace(data=output), _as_result(_reordered(state, input.unsorted_indices))
        self._check_input(input, (2, 3))
        x = input[:, None] if input.ndim == 2 else input.transpose(0, 1) if self.batch_first else input
        if not len(x):
            raise error(
                RuntimeError, self._get_name(), f"expected a sequence of at least one step, got {list(input.shape)}"
            )
        if input.ndim == 2:
            output, state = self._run(x, [part[:, None] for part in self._initial(x, hx, (runs,))], None)
            return output[:, 0], _as_result([part[:, 0] for part in state])
        output, state = self._run(x, self._initial(x, hx, (runs, x.shape[1])), None)
        return output.transpose(0, 1) if self.batch_first else output, _as_result(state)

    def _run(self, x: Tensor, initial: State, counts: list[int] | None) -> tuple[Tensor, State]:
        """`x` is [steps, batch, features], or with `counts` the steps one after the other, each of so many rows."""
        starts, finals = zip(*[part.unbind() for part in initial]), []
        for layer in range(self.num_layers):
            source, outputs = F.dropout(x, self.dropout, self.training) if layer else x, []
            for suffix in self._suffixes(layer):
                output, state = self._sweep(source, next(starts), counts, suffix)
                outputs.append(output)
                finals.append(state)
            x = api.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, [api.stack(parts) for parts in zip(*finals)]

    def _sweep(self, x: Tensor, state: State, counts: list[int] | None, suffix: str) -> tuple[Tensor, State]:
        names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
        input_weight, input_bias, weight, bias, projection = (getattr(self, name + suffix) for name in names)
        projected, order = F.linear(x, input_weight, input_bias), -1 if suffix.endswith("reverse") else 1
        outputs = []
        for step in (projected.unbind() if counts is None else projected.split(counts))[::order]:
            rows, whole = len(step), len(step) == len(state[0])
            active = state if whole else [part[:rows] for part in state]
            hidden, *rest = self._step(active, step, F.linear(active[0], weight, bias))
            outputs.append(hidden if projection is None else F.linear(hidden, projection))
            state = [new if whole else api.cat([new, old[rows:]]) for new, old in zip((outputs[-1], *rest), state)]
        return (api.stack if counts is None else api.cat)(outputs[::order]), state

    def extra_repr(self) -> str:
        changed = describe(
            self, "", proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )
        return ", ".join(filter(None, [f"{self.input_size}, {self.hidden_size}", changed]))


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else [part.index_select(1, order) for part in state]


class RNN(_Elman, RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(_Gru, RNNBase):
    pass


class LSTM(_Lstm, RNNBase):
    pass

"""Recurrent layers and their single steps."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from anfold._core.differentiation.mode import mode
from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.recurrence import LstmGates, gru_gates
from anfold._core.support.errors import error
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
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
    """One step of an `RNN`: from an input of [batch, input_size] and a state of [batch, hidden_size], the next state.

    The state is zeros by default, and the batch axis may be left out. `nonlinearity` is "tanh" or "relu".
    """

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
    """One step of a `GRU`: from an input of [batch, input_size] and a state of [batch, hidden_size], the next state.

    The state is zeros by default, and the batch axis may be left out.
    """


class LSTMCell(_Lstm, _Cell):
    """One step of an `LSTM`: from an input of [batch, input_size] and a pair of state and cell, the next pair.

    Both are [batch, hidden_size] and zeros by default. The batch axis may be left out.
    """


class RNNBase(_Recurrent):
    """Layers that each run over a whole sequence, as one loop whatever its length.

    Each of `num_layers` reads the outputs of the one before, through `dropout` while training. `input_size` and
    `hidden_size` are the widths of an input step and of the state. Without `bias` no linear map has one. With
    `batch_first`, inputs and outputs are [batch, steps, width]. A `bidirectional` layer also runs from the last step
    to the first, with weights of its own. `proj_size` is for `LSTM`.
    """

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
        """The last layer's output at every step, and each layer's and direction's final state.

        `input` is [steps, batch, input_size], one sequence of [steps, input_size], or packed. The output has the
        directions side by side on its last axis. The state `hx`, zeros by default, is [layers * directions, batch,
        hidden_size] whatever `batch_first` says, and has no batch axis if the input has none.
        """
        runs, function = self.num_layers * (1 + self.bidirectional), self._function()
        options = (self._weights(), self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if isinstance(input, PackedSequence):
            self._check_input(input.data, (2,))
            order = input.sorted_indices
            start = self._initial(input.data, hx, (runs, int(input.batch_sizes[0]) if order is None else len(order)))
            output, *state = function(input.data, input.batch_sizes, _as_result(_reordered(start, order)), *options)
            return input._replace(data=output), _as_result(_reordered(state, input.unsorted_indices))
        self._check_input(input, (2, 3))
        if input.ndim == 2:
            start = [part[:, None] for part in self._initial(input, hx, (runs,))]
            output, *state = function(input[:, None], _as_result(start), *options, False)
            return output[:, 0], _as_result([part[:, 0] for part in state])
        start = self._initial(input, hx, (runs, input.shape[0 if self.batch_first else 1]))
        output, *state = function(input, _as_result(start), *options, self.batch_first)
        return output, _as_result(state)

    def _function(self) -> Callable[..., tuple[Tensor, ...]]:
        raise NotImplementedError

    def _weights(self) -> list[Tensor]:
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * (self.proj_size > 0)]
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [getattr(self, name + suffix) for suffix in suffixes for name in names]

    def extra_repr(self) -> str:
        changed = describe(
            self, "", proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )
        return ", ".join(filter(None, [f"{self.input_size}, {self.hidden_size}", changed]))


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else [part.index_select(1, order) for part in state]


class RNN(_Elman, RNNBase):
    """Elman's network: `h = nonlinearity(linear(x) + linear(h))` at each step, with "tanh" or "relu".

    `RNNBase` describes the other arguments, and `forward` the shapes.
    """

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

    def _function(self) -> Callable[..., tuple[Tensor, ...]]:
        return api.rnn_tanh if self.nonlinearity == "tanh" else api.rnn_relu


class GRU(_Gru, RNNBase):
    """Gated recurrent units. At each step, with `linear(x)` and `linear(h)` each cut into three:

        reset, update = sigmoid(x0 + h0), sigmoid(x1 + h1)
        h = update * h + (1 - update) * tanh(x2 + reset * h2)

    `RNNBase` describes the arguments, and `forward` the shapes.
    """

    def _function(self) -> Callable[..., tuple[Tensor, ...]]:
        return api.gru


class LSTM(_Lstm, RNNBase):
    """Long short-term memory, whose state is a pair `(h, c)`. At each step:

        i, f, g, o = (linear(x) + linear(h)).chunk(4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    With `proj_size`, one more linear map narrows `h` to that width. `RNNBase` describes the other arguments, and
    `forward` the shapes.
    """

    def _function(self) -> Callable[..., tuple[Tensor, ...]]:
        return api.lstm

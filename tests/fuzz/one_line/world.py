"""All that a random program can reach, and all that can be seen of it afterwards.

A program has four variables, `a` to `d`, and each is a float64[n, 3] at all times. So any line fits anywhere, any line
can be deleted, and rounding cannot pass for a fault.
"""

import collections
import contextlib
import copy
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

device = "cpu"  # of all tensors. On a GPU no index is out of range, since PyTorch would not survive that

ROWS = 12  # of the tables, which hold two of the largest variables

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.5, weight_decay=0.1, nesterov=True),
    "fused sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.5, fused=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.1, eps=0.01, amsgrad=True),
    "foreach adamw": lambda parameters: torch.optim.AdamW(parameters, 0.1, eps=0.01, foreach=True),
    "fused adamw": lambda parameters: torch.optim.AdamW(parameters, 0.1, eps=0.01, fused=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01, eps=0.01, momentum=0.5),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1, eps=0.01),
}
ARGUMENTS = ["new", "new", "new", "leaf", "leaf", "computed", "transposed", "state", "shared", "kept", "same", "view"]


class Call(NamedTuple):
    """The two tensors and the Python values that a step gets, and what its caller does."""

    a: str = "new"
    b: str = "new"
    n: int = 4
    k: float = 0.5
    i: int = 0
    flag: bool = False
    grad: bool = True
    then: str = ""  # "backward" or "write", with the results


class Program(NamedTuple):
    """A step is `part` and then `rest`. Of the variables, only `c` and `d` leave each of the two."""

    part: tuple[str, ...] = ()
    rest: tuple[str, ...] = ()
    calls: tuple[Call, ...] = (Call(),)
    optimizer: str = "sgd"

    def source(self):
        def function(name, lines):
            body = textwrap.indent("\n".join([*lines, "return c, d"]), "    ")
            return f"def {name}(a, b, c, d, n, k, i, flag, index, risky):\n{body}\n"

        return function("part", self.part) + function("rest", self.rest)


class Scale(torch.autograd.Function):
    """It saves an operand and its result, and its gradient is not the true one, so it shows whether that has run."""

    @staticmethod
    def forward(ctx, x, y, k):
        result = (x * y).tanh()
        ctx.save_for_backward(y, result)
        ctx.k = k
        return result

    @staticmethod
    def backward(ctx, gradient):
        y, result = ctx.saved_tensors
        return gradient * y.cos() * ctx.k, gradient * result if ctx.needs_input_grad[1] else None, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Pair(torch.autograd.Function):
    """Two results with a gradient, and one without."""

    @staticmethod
    def forward(ctx, x):
        sign = (x > 0.123).to(x.dtype)
        ctx.mark_non_differentiable(sign)
        ctx.sign = sign
        return x.sin(), x * 2, sign

    @staticmethod
    def backward(ctx, first, second, _):
        return first * ctx.sign + second


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.25


class BackwardError(Exception):
    """Stands for any error of a backward. Which gradients have been added by then is up to the engine."""


def backward(loss, **options):
    if loss.requires_grad:
        try:
            loss.backward(**options)
        except RuntimeError as failure:
            raise BackwardError from failure


def slope(loss, x, **options):
    """The gradient with respect to `x`, or `x` itself where there is none."""
    if not (loss.requires_grad and x.requires_grad):
        return x
    try:
        (gradient,) = torch.autograd.grad(loss, x, allow_unused=True, **options)
    except RuntimeError as failure:
        raise BackwardError from failure
    return x if gradient is None else gradient.contiguous()  # PyTorch promises no strides


def inferred(function):
    with torch.inference_mode():
        return function()


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class World:
    def __init__(self, program, wrap_step, wrap_part, checkpoint):
        torch.manual_seed(0)
        self.rng = np.random.default_rng(0)
        self.layer, self.norm = nn.Linear(3, 3, dtype=torch.float64), nn.BatchNorm1d(3, 0.1, dtype=torch.float64)
        self.weight, self.table = nn.Parameter(self.new(3, 3)), nn.Parameter(self.new(ROWS, 3))
        self.parameters = [self.weight, self.table, *self.layer.parameters(), *self.norm.parameters()]
        self.optimizer = OPTIMIZERS[program.optimizer](self.parameters)
        self.state, self.array = self.new(ROWS, 3), self.rng.normal(size=(ROWS, 3))
        self.shared, self.generator = torch.from_numpy(self.array).to(device), torch.Generator(device).manual_seed(1)
        self.kept, self.handles, self.failures, self.log = [], [], [], collections.defaultdict(list)
        scope = vars(self) | {"torch": torch, "nn": nn, "F": F, "copy": copy, "checkpoint": checkpoint}
        scope |= {
            each.__name__: each
            for each in (Scale, Reverse, Pair, Halve, backward, slope, inferred, in_thread, strides_of)
        }
        scope |= {"hook": self.hook, "note": self.note, "ran": self.ran, "caught": self.caught}
        exec(program.source(), scope)
        part, rest = wrap_part(scope["part"]), scope["rest"]
        self.step = wrap_step(lambda a, b, *values: rest(a, b, *part(a, b, a, b, *values), *values))

    def new(self, *shape):
        return torch.tensor(self.rng.normal(size=shape))

    def note(self, label, value):
        self.log[label].append(value)

    def ran(self, label, result):
        """Counts how often a checkpoint's function has come this far."""
        self.note(f"run {label}", 1)
        return result

    def caught(self, failure):
        self.failures.append(failure)
        self.note("caught", kind_of(failure))

    def hook(self, x, label, change=None):
        """Hooks on one tensor run in a known order and those on different ones do not, so each has its own log."""
        label = f"hook {label}.{len(self.handles)}"

        def called(gradient):
            self.note(label, None if gradient is None else gradient.detach().clone())
            return None if change is None or gradient is None else change(gradient)

        if x.requires_grad:
            _ = x.is_leaf  # PyTorch crashes on a view whose base has been written, unless it has been asked since
            self.handles.append(x.register_hook(called))

    def argument(self, kind, call, other=None):
        n = call.n
        if kind in ("state", "shared"):
            return getattr(self, kind)[call.i : call.i + n]
        if kind == "kept" and self.kept and self.kept[-1].shape == (n, 3):
            return self.kept[-1]
        if kind in ("same", "view") and other is not None:
            return other if kind == "same" else other[:]
        if kind == "computed":
            return self.new(n, 3) + self.table[:n]
        return self.new(3, n).T if kind == "transposed" else self.new(n, 3).requires_grad_(kind == "leaf")

    def call(self, call):
        """The tensors that the step was given and gave, and what it or its caller has raised."""
        a = self.argument(call.a, call)
        tensors = [a, self.argument(call.b, call, a)]
        index = torch.arange(call.n) // 2 + call.i
        risky = index + ROWS * (call.flag and device == "cpu")
        try:
            with torch.set_grad_enabled(call.grad):
                tensors += self.step(*tensors, call.n, call.k, call.i, call.flag, index, risky)
            if call.then == "write":
                tensors[2].detach().mul_(0.5)
            if call.then:
                backward(tensors[3].sin().sum(), retain_graph=True)
                backward(tensors[2].cos().sum())
        except Exception as failure:
            return tensors, failure
        return tensors, None


def kind_of(failure):
    """The class by which a handler would catch it. Some of ours are subclasses of those that PyTorch raises."""
    return next(each.__name__ for each in type(failure).__mro__ if not each.__module__.startswith("anfold"))


def strides_of(x):
    return str([stride for stride, extent in zip(x.stride(), x.shape) if extent > 1])


def described(x):
    if not isinstance(x, torch.Tensor):
        return x
    traits = {"type": type(x).__name__, "dtype": str(x.dtype), "strides": strides_of(x)}
    traits |= {"requires_grad": x.requires_grad, "is_leaf": x.is_leaf, "value": x.tolist()}
    return traits | {"grad": None if x.grad is None else x.grad.tolist()}


def history(program, wrap_step, wrap_part, checkpoint=checkpoint):
    """All that can be seen after each call, by name, and the errors. It ends at a backward that fails."""
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        return _history(program, wrap_step, wrap_part, checkpoint)


def _history(program, wrap_step, wrap_part, checkpoint):
    world, seen, results = World(program, wrap_step, wrap_part, checkpoint), {}, []
    failures = world.failures

    def note(label, values):
        for place, value in enumerate(map(described, values)):
            for trait, each in value.items() if type(value) is dict else [("value", value)]:
                seen[f"{label} {place}, {trait}"] = each

    with warnings.catch_warnings(action="ignore"):
        for number, call in enumerate(program.calls):
            tensors, failure = world.call(call)
            failures += [failure] * (failure is not None)
            seen[f"call {number}: error"] = failure and kind_of(failure)
            if type(failure) is BackwardError:
                return seen, failures
            results += tensors
            note(f"call {number}: argument or result", tensors)
            note(f"call {number}: parameter", world.parameters)
            note(f"call {number}: state", [world.state, world.shared, *world.norm.buffers()])
            memories = [each.untyped_storage().data_ptr() for each in (*tensors, world.state, *world.parameters)]
            seen[f"call {number}: aliases"] = str([*map(memories.index, memories)])
            states = (
                torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(),
                world.generator.get_state(),
            )
            seen[f"call {number}: generators"] = str([hash(each.numpy().tobytes()) for each in states])
        note("old argument or result", results)
        note("kept", world.kept)
        for label, entries in sorted(world.log.items()):
            note(f"log of {label}, entry", [x.tolist() if isinstance(x, torch.Tensor) else x for x in entries])
    return seen, failures

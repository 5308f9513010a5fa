"""Generates whole programs as Python text, which runs unchanged on Anfold and on PyTorch.

Each line is tried on PyTorch as it is made, which gives the shapes for the next and drops lines that make no sense.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch

EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33, 40, 64, 70)
LARGE_EXTENTS = (48, 96, 100, 128, 131, 256, 300, 1030, 9000)  # these reach the thresholds of the real tuning
OTHER_DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, -0.0, 0.0)


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bound: int = 0  # if not zero, these are indices below it
    unique: bool = False
    wants_gradient: bool = False
    captured: bool = False  # the function finds it among its globals, not its arguments
    transposed: bool = False


class Line(NamedTuple):
    name: str  # of the tensor that it makes or changes
    text: str
    rounds: bool  # two correct libraries may give different last bits


class Program(NamedTuple):
    inputs: tuple[Input, ...]
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    special: bool  # the inputs hold NaN, infinity and -0.0
    gradient: str  # "", or where backward runs: "inside" or "outside" of the function
    threads: int
    small_tuning: bool

    def __repr__(self):
        lines = [f"# {each}" for each in self.inputs] + [line.text for line in self.lines]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}", f"# {dict(list(self._asdict().items())[3:])}"])


def make_input(fw, spec, seed, special):
    """Small multiples of a quarter, so that most arithmetic is exact and ties are common."""
    rng, size = np.random.default_rng([seed, int(spec.name[1:])]), math.prod(spec.shape)
    if spec.bound:
        values = rng.permutation(spec.bound)[:size] if spec.unique else rng.integers(0, spec.bound, size)
    elif "float" in spec.dtype:
        values = rng.integers(-8, 9, size) / 4
        if special:
            values = np.where(rng.random(size) < 0.04, rng.choice(SPECIAL_VALUES, size), values)
    else:
        values = rng.integers(*{"bool": (0, 2), "uint8": (0, 200)}.get(spec.dtype, (-9, 10)), size)
    tensor = fw.tensor(values.reshape(spec.shape[:: -1 if spec.transposed else 1])).to(getattr(fw, spec.dtype))
    if spec.transposed:
        tensor = tensor.permute(tuple(reversed(range(len(spec.shape)))))
    return tensor.requires_grad_() if spec.wants_gradient else tensor


def scope_for(fw):
    """The names that a program may use."""

    def plain_cond(condition, if_true, if_false, operands):
        return (if_true if condition else if_false)(*operands)

    return {"fw": fw, "F": fw.nn.functional, "cond": plain_cond if fw is torch else fw.cond}


def generate(random):
    """A program, from anything with the methods of `random.Random`."""
    return _Builder(random).build()


def _overlaps_itself(x):
    reach = 0
    for stride, extent in sorted((s, n) for s, n in zip(x.stride(), x.shape) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


class _Builder:
    def __init__(self, random):
        self.random = random
        self.extents = [random.choice(EXTENTS) for _ in range(3)] + [1] * self.chance(30) + [0] * self.chance(5)
        self.large = self.chance(15)
        self.extents += random.sample(LARGE_EXTENTS, 3) if self.large else []
        self.most_elements = 200_000 if self.large else 12_000
        self.dtype = random.choice(["float32"] * 5 + ["float64"])
        self.mixed, self.special = self.chance(30), self.chance(15)
        self.gradient = random.choice(["", "", "inside", "inside", "outside"])
        self.scope = scope_for(torch)
        self.inputs, self.lines, self.names = [], [], []

    def chance(self, percent):
        return self.random.randrange(100) >= 100 - percent

    def one_of(self, *choices):
        return self.random.choice(choices)

    def build(self):
        self.new_input(self.shape(self.one_of(2, 2, 3, 3, 4, 1, 0)))
        makers = [maker for maker, weight in self.MAKERS for _ in range(weight)]
        favourites = [self.random.choice(makers) for _ in range(6)]  # so that some programs repeat a rare op
        for _ in range(self.random.randint(3, 18)):
            name = self.pick()
            maker = self.random.choice(favourites if self.chance(40) else makers)
            self.attempt(maker, name, self.scope[name])
        made = [line.name for line in self.lines] or self.names
        unread = [name for name in made if sum(name in line.text for line in self.lines) == 1]
        outputs = dict.fromkeys([made[-1], *unread[-3:], *[name for name in made if self.chance(10)]])
        used = " ".join([*outputs, *[line.text for line in self.lines]])
        inputs = tuple(each for each in self.inputs if each.name in used)
        settings = (self.special, self.gradient, self.one_of(1, 2, 3, 5), self.chance(85) and not self.large)
        return Program(inputs, tuple(self.lines), tuple(outputs), *settings)

    def attempt(self, maker, name, x):
        try:
            text, rounds = maker(self, name, x)
            if x.dtype == torch.uint8 and "clamp(-" in text:
                return  # Anfold refuses a bound that the dtype cannot hold
            writes = maker in (_Builder.write, _Builder.assign)
            with warnings.catch_warnings(action="ignore"):
                if self.large and not writes and self.size_of(text) > self.most_elements:
                    return
                result = exec(text, self.scope) if writes else eval(text, self.scope)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return
        if ("conv" in text or "pool" in text) and 0 in x.shape[1:] + result.shape[1:]:
            return  # PyTorch lets a few of these through
        if writes:
            self.lines.append(Line(text[:3], text, rounds))
        elif torch.is_tensor(result) and result.numel() <= self.most_elements and result.dim() <= 6:
            name = f"v{len(self.lines):02}"
            self.scope[name] = result
            self.names.append(name)
            self.lines.append(Line(name, f"{name} = {text}", rounds))

    def size_of(self, text):
        """The elements of a result, found without computing it."""
        shapes = {name: x.detach().to("meta") for name, x in self.scope.items() if torch.is_tensor(x) and name in text}
        with torch.device("meta"):
            return 0 if "cond" in text else torch.as_tensor(eval(text, self.scope | shapes)).numel()

    def shape(self, rank):
        shape = [self.random.choice(self.extents) for _ in range(rank)]
        while math.prod(shape) > self.most_elements:
            shape[shape.index(max(shape))] = self.one_of(2, 3, 4)
        return tuple(shape)

    def new_input(self, shape, dtype=None, bound=0, unique=False):
        if math.prod(shape) > 4 * self.most_elements:
            raise ValueError("too large")
        dtype = dtype or (self.random.choice(OTHER_DTYPES) if self.mixed and self.chance(50) else self.dtype)
        dtype = str(dtype).removeprefix("torch.")
        wants = bool(self.gradient) and "float" in dtype and self.chance(70)
        name = f"a{len(self.inputs):02}"
        spec = Input(name, dtype, tuple(shape), bound, unique, wants, self.chance(30), self.chance(12))
        self.inputs.append(spec)
        self.scope[name] = make_input(torch, spec, 0, self.special)
        self.names += [] if bound else [name]
        return name

    def pick(self, fits=lambda x: True, inputs=False):
        names = [name for name in self.names if fits(self.scope[name]) and (name[0] == "a" or not inputs)]
        made = [name for name in names if name[0] == "v"]
        return self.random.choice(made[-2:] if made and self.chance(60) else names or [None])

    def like(self, shape, dtype=None):
        """A tensor of just this shape."""
        name = self.pick(lambda x: x.shape == tuple(shape) and dtype in (None, x.dtype))
        return name if name and self.chance(75) else self.new_input(shape, dtype)

    def weights(self, shape, dtype):
        """Finite, since libraries differ in what they multiply a layer's weights by, padding included."""
        return self.like(shape, dtype) + ".nan_to_num(0, 0, 0)" * self.special

    def broadcasting(self, shape):
        """A tensor that broadcasts to this shape."""
        name = self.pick(
            lambda x: x.dim() <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))
        )
        if name and self.chance(70):
            return name
        return self.new_input([1 if self.chance(25) else n for n in shape[self.one_of(0, 0, 1, 2) :]])

    def index(self, shape, bound, unique=False):
        if not bound or (unique and math.prod(shape) > bound):
            raise ValueError("no such index")
        return self.new_input(shape, "int64", bound, unique)

    def axis(self, x):
        return self.random.choice(range(-x.dim(), x.dim()) or [0])

    def number(self):
        return self.one_of(2, 0.5, -1.5, 1, 0, 3, -2)

    def subscript(self, x):
        parts = []
        for extent in x.shape[: self.random.randint(1, 4)]:
            start, stop = sorted(self.random.randint(0, extent) for _ in range(2))
            choices = (":", ":", ":", f"{start}:{stop + 1}", f"{start}::2", f":{extent // 2}", f"{extent // 2}:", "::3")
            parts.append(self.one_of(*choices, "1:", ":-1", f"{start - 1}"))
        return ", ".join(parts) or "..."

    def unary(self, a, x):
        if self.chance(50):
            calls = ("relu()", "abs()", "neg()", "floor()", "round()", "sign()", "square()", "clamp(-1, 1)", "clone()")
            return f"{a}.{self.one_of(*calls, 'relu()', 'detach()', 'tril()', 'triu(1)')}", False
        calls = ("tanh()", "sigmoid()", "clamp(max=4).exp()", "abs().add(1).log()", "abs().add(1).sqrt()", "erf()")
        return self.one_of(*[f"{a}.{call}" for call in calls], f"F.gelu({a})", f"F.silu({a})", f"{a}.sin()"), True

    def binary(self, a, x):
        b = self.number() if self.chance(20) else self.broadcasting(x.shape)
        if self.chance(15):
            b = self.pick()  # of any shape, so that both sides may grow
        a, b = (b, a) if self.chance(40) else (a, b)
        if self.chance(70):
            return f"{a} {self.one_of('+', '+', '-', '*', '*')} {b}", True
        forms = (
            f"fw.maximum({a}, {b})", f"fw.minimum({a}, {b})", f"{a} / (abs({b}) + 1)", f"{a} > {b}", f"{a} == {b}",
            f"fw.where({a} > 0, {a}, {b})", f"fw.masked_fill({a}, {b} > 0, {self.number()})", f"{a} * ({b} <= 1)",
            f"{a} // (abs({b}) % 5 + 1)", f"{a} % 3", f"{a} & {b}", f"{a} ^ {b}",
        )  # fmt: skip
        text = self.one_of(*forms)
        return text, " / " in text

    def convert(self, a, x):
        dtype = self.random.choice(OTHER_DTYPES if self.mixed else ("float32", "float64", "int64", "bool"))
        # C leaves the conversion of a float outside an integer's range undefined.
        safe = ".detach().nan_to_num().clamp(0, 100)" * (x.is_floating_point() and "int" in dtype)
        return f"{a}{safe}.to(fw.{dtype})", False

    def view(self, a, x):
        axis, order = self.axis(x), self.random.sample(range(x.dim()), x.dim())
        extent = x.shape[axis] if x.dim() else 1
        part = self.random.choice([n for n in range(1, extent + 1) if extent % n == 0] or [1])
        calls = (
            f".permute({order})", f".transpose({axis}, {self.axis(x)})", f"[{self.subscript(x)}]",
            f"[{self.subscript(x)}]", f".unflatten({axis}, ({part}, {extent // part}))", f".flatten({axis})",
            f".reshape({[x.shape[i] for i in order]})", f".chunk({self.one_of(2, 3, 4)}, {axis})[{self.one_of(0, -1)}]",
            f".unsqueeze({axis}).expand({self.one_of(1, 2)}, *[-1] * {x.dim() + 1})", ".squeeze()", ".contiguous()",
            f".expand({[self.random.choice(self.extents) if n == 1 else n for n in x.shape]})", f".flip({axis})",
            f".unfold({axis}, {self.one_of(1, 2, 3)}, {self.one_of(1, 2, 3)})", f".diagonal({self.one_of(0, 1, -1)})",
            f".reshape(-1, {part})", f".roll({self.one_of(1, -2)}, {axis})", f".unbind({axis})[-1]",
            f".unsqueeze({axis})",
        )  # fmt: skip
        return a + self.one_of(*calls), False

    def join(self, a, x):
        axis, others = self.axis(x), [self.like(x.shape) for _ in range(self.one_of(1, 1, 2))]
        amounts = [self.one_of(0, 1, 2, -1) for _ in range(self.one_of(2, 4))]
        forms = (
            f"fw.cat([{a}, {', '.join(others)}], {axis})", f"fw.stack([{', '.join(others)}, {a}], {axis})",
            f"F.pad({a}, {amounts}, value={self.one_of(0, 1)})", f"{a}.repeat({[self.one_of(1, 2) for _ in x.shape]})",
            f"{a} + fw.arange({x.shape[-1]})", f"fw.cat([fw.ones_like({a}), {a}], {axis})",
        )  # fmt: skip
        return self.one_of(*forms), False

    def reduce(self, a, x):
        axis, keep = self.axis(x), self.chance(60)
        axes = [each for each in range(x.dim()) if self.chance(50)] or [axis]
        exact = (
            f"amax({axes}, {keep})", f"amin({axis}, {keep})", f"max({axis}, {keep})[{self.one_of(0, 1)}]",
            f"argmin({axis}, {keep})", f"gt(0).any({axis}, {keep})",
            f"sort(dim={axis}, stable=True)[{self.one_of(0, 1)}]",
        )  # fmt: skip
        rounding = (
            f"sum({axes}, {keep})", f"sum({axis}, {keep})", f"mean({axes}, {keep})", "sum()", f"cumsum({axis})",
            f"softmax({axis})", f"log_softmax({axis})", f"var({axes}, correction=0, keepdim={keep})",
            f"logsumexp({axis}, {keep})", f"clamp(-1, 1).prod({axis}, {keep})",
        )  # fmt: skip
        call = self.one_of(*exact, *rounding, *rounding[:3])
        if "softmax" in call and not x.is_floating_point():
            raise ValueError("PyTorch takes integers only if there are none")
        return self.one_of("{0}.{1}", "{0}.{1}", "{0} - {0}.{1}").format(a, call), call in rounding

    def gather(self, a, x):
        axis, count = self.axis(x) % x.dim(), self.random.choice(self.extents)
        if self.chance(35):
            index = self.index([count if i == axis else n for i, n in enumerate(x.shape)], x.shape[axis])
            return f"{a}.gather({axis}, {index})", False
        index = self.index([count] + [2] * self.chance(20), x.shape[axis])
        forms = (f"{a}.index_select({axis}, {index})", f"{a}[{':, ' * axis}{index}]", f"{a}[{':, ' * axis}{index} - 1]")
        return self.one_of(*forms), False

    def scatter(self, a, x, suffix=""):
        axis = self.axis(x) % x.dim()
        count = x.shape[axis] if self.chance(50) else self.random.choice(self.extents)
        shape = [count if i == axis else n for i, n in enumerate(x.shape)]
        source = self.like(shape, x.dtype)
        source = self.apart(source, x) if suffix else source
        base = f"fw.zeros_like({a})" if not suffix and self.chance(30) else a
        kind = self.one_of("index_add", "index_add", "scatter_add", "index_copy", "scatter_reduce")
        index = self.index(shape if "scatter" in kind else [count], x.shape[axis], kind == "index_copy")
        how = f", '{self.one_of('amax', 'amin', 'sum')}'" * (kind == "scatter_reduce")
        return f"{base}.{kind}{suffix}({axis}, {index}, {source}{how})", True

    def product(self, a, x):
        if x.dtype == torch.bool:
            raise ValueError("PyTorch takes booleans only if there are none")
        depth, columns = x.shape[-1], self.random.choice(self.extents)
        form = self.one_of("weight", "weight", "batched", "linear", "self", "left", "sum")
        if form == "linear":
            return f"F.linear({a}, {self.like((columns, depth), x.dtype)}, {self.like((columns,), x.dtype)})", True
        if form == "self":
            return self.one_of(f"{a} @ {a}.mT", f"{a}.mT @ {a}"), True
        if form == "left":
            return f"{self.like((columns, x.shape[-2]), x.dtype)} @ {a}", True
        if form == "sum":
            return " + ".join(f"{self.like(x.shape, x.dtype)}.mT @ {self.like(x.shape, x.dtype)}" for _ in "abc"), True
        return f"{a} @ {self.like((*(x.shape[:-2] if form == 'batched' else ()), depth, columns), x.dtype)}", True

    def convolve(self, a, x):
        if x.dim() not in (3, 4) or not x.is_floating_point():
            raise ValueError("not an image")
        rank, channels = x.dim() - 2, x.shape[1]
        window, stride, padding = (
            [self.one_of(*options) for _ in range(rank)] for options in ((1, 2, 3, 3), (1, 1, 2, 3), (0, 1))
        )
        if self.chance(30):
            return f"F.{self.one_of('max', 'avg')}_pool{rank}d({a}, {window}, {stride}, {padding})", True
        groups = self.one_of(1, 1, channels, 2 - channels % 2)
        outputs, dilation = self.one_of(1, 2, 3, 8, 16) if groups < 3 else self.one_of(1, 2), self.one_of(1, 1, 2)
        if self.chance(15):
            weight = self.weights((channels, outputs, *window), x.dtype)
            return f"F.conv_transpose{rank}d({a}, {weight}, None, {stride}, {padding}, 0, {groups}, {dilation})", True
        weight = self.weights((outputs * groups, channels // groups, *window), x.dtype)
        bias = self.like((outputs * groups,), x.dtype) if self.chance(50) else None
        return f"F.conv{rank}d({a}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})", True

    def layer(self, a, x):
        if not x.numel():
            raise ValueError("nothing to normalise")
        kind = self.one_of("layer", "batch", "batch", "group", "loss", "loss" if self.special else "attention")
        if kind == "attention":
            # Scores are kept moderate: fused gradients, PyTorch's too, cancel badly once the softmax saturates.
            query, key = (f"{name}.clamp(-2, 2)" for name in (a, self.like(x.shape, x.dtype)))
            value = self.like(x.shape, x.dtype)
            return f"F.scaled_dot_product_attention({query}, {key}, {value}, is_causal={self.chance(50)})", True
        if kind == "loss":
            target = self.index((x.shape[0], *x.shape[2:]), x.shape[1])
            return f"F.cross_entropy({a}, {target}, reduction='{self.one_of('mean', 'none')}')", True
        extent = x.shape[-1 if kind == "layer" else 1]
        weight, bias = self.weights((extent,), x.dtype), self.like((extent,), x.dtype)
        return {
            "layer": f"F.layer_norm({a}, ({extent},), {weight}, {bias}, 0.1)",
            "batch": f"F.batch_norm({a}, None, None, {weight}, {bias}, True, eps=0.1)",
            "group": f"F.group_norm({a}, {2 - extent % 2}, {weight}, {bias}, 0.1)",
        }[kind], True

    def apart(self, name, target):
        """PyTorch leaves a write undefined if what it reads overlaps it."""
        return name + ".clone()" * (self.scope[name].untyped_storage() is target.untyped_storage())

    def write(self, a, x):
        if _overlaps_itself(x):
            raise ValueError("several elements share a place")
        kind = self.one_of("arithmetic", "arithmetic", "slice", "slice", "index", "scatter", "unary", "turn")
        if kind == "scatter":
            return self.scatter(a, x, "_")
        if kind == "unary":
            return f"{a}.{self.one_of('relu_()', 'neg_()', 'zero_()', 'fill_(2)', 'mul_(0.5)', 'clamp_(0, 1)')}", False
        if kind == "turn":
            return f"{a}.copy_({a}{self.one_of('.mT', f'.flip({self.axis(x)})', '.roll(1, 0)')} * 2)", False
        if kind == "index":
            index = self.index([self.random.choice(self.extents)], x.shape[0], unique=True)
            return (
                f"{a}[{index}] = {self.apart(self.like((*self.scope[index].shape, *x.shape[1:]), x.dtype), x)}",
                False,
            )
        part = f"[{self.subscript(x)}]" if kind == "slice" else ""
        source = self.apart(self.broadcasting(eval(a + part, self.scope).shape), x)
        if self.scope[source[:3]].is_floating_point() and not x.is_floating_point():
            raise ValueError("the conversion may be undefined")
        if part:
            return f"{a}{part} {self.one_of('=', '+=')} {source}", True
        return f"{a}.{self.one_of('add_', 'mul_', 'sub_', 'copy_')}({source})", True

    def assign(self, a, x):
        """New state from old, as an optimiser makes it, with the old value kept for later lines."""
        target = self.pick(lambda y: y.shape == x.shape and y.dtype == x.dtype and y is not x, inputs=True)
        target = target or self.new_input(x.shape, x.dtype)
        if self.chance(60):
            self.attempt(lambda *_: (f"{target} * {self.one_of(1, 2, a)}", True), a, x)
        return f"{target}.copy_({self.apart(a, self.scope[target])}{self.one_of('', ' * 2')})", False

    def branch(self, a, x):
        sides = self.random.sample(
            ("p", "q", "p * q", "p.flip(0) + q", "p * 2", "p - q.amax(-1, True)", "p * 0 + 1"), 2
        )
        condition = f"({self.new_input((), 'int64')} > 0)"
        eval(sides[0] + ", " + sides[1], {"p": x, "q": x})
        if x.dtype == torch.bool:
            raise ValueError("the sides would differ in dtype")
        functions = ", ".join(f"lambda p, q: ({side}).clone()" for side in sides)
        return f"cond({condition}, {functions}, ({a}, {self.like(x.shape, x.dtype)}))", True

    def repeat(self, a, x):
        """One line that does the same to several tensors, as a loop over layers or steps does."""
        names = (a, self.like(x.shape, x.dtype), self.like(x.shape, x.dtype))
        if self.chance(30):
            axis = self.axis(x)
            return " + ".join(f"({name} + {number}).sum({axis})" for number, name in enumerate(names)), True
        text, _ = self.one_of(self.reduce, self.reduce, self.layer, self.unary, self.scatter, self.convolve)(a, x)
        form = self.one_of("({}) + ({}) + ({})", "fw.stack([{}, {}, {}])", "({}).flip(-1) * ({}) - ({})")
        return form.format(*[text.replace(a, name) for name in names]), True

    MAKERS = (
        (unary, 4), (binary, 8), (convert, 1), (view, 7), (join, 2), (reduce, 6), (gather, 2), (scatter, 2),
        (product, 4), (convolve, 3), (layer, 2), (write, 5), (assign, 3), (branch, 1), (repeat, 3),
    )  # fmt: skip

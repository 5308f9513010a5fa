"""Runs the samples that PyTorch tests its own operators with, on both frameworks, eagerly and under jit.

    python tests/operator_samples.py                        # all of them; rewrites docs/ops.md
    python tests/operator_samples.py sort nn.functional.    # the operators with these names or prefixes
    python tests/operator_samples.py --pytorch --count 3    # PyTorch's own tensors inside jit

It compares values, dtypes, shapes, first gradients and which results are views. The test suite runs a part of it.
"""

import argparse
import collections
import functools
import itertools
import re
import sys
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from on_device import anfold_on
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import anfold

SAMPLES_PER_OPERATOR = 25
TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float32: 2e-3, torch.float64: 1e-6}
REQUIRED_RIGHT = 200
PAGE = Path(__file__).parents[1] / "docs" / "ops.md"

# No two frameworks agree on random numbers, on unwritten memory or on what lies outside a view.
NOT_COMPARABLE = (
    "as_strided", "bernoulli", "cauchy", "dropout", "empty", "exponential", "fractional", "geometric", "lowrank",
    "multi_head_attention", "multinomial", "log_normal", "rand", "resize", "rrelu", "scaled_dot_product", "uniform",
)  # fmt: skip
UP_TO_SIGN = ("linalg.eigh", "linalg.qr", "linalg.svd", "qr", "svd")  # each vector may be negated
# Some samples give these a tensor whose values Python needs. That is a read only on PyTorch's tensors.
NEED_VALUES = ("cov", "narrow", "tensor_split")


class Verdict(NamedTuple):
    word: str  # right, eager only (right, but with a read under jit), refuses, wrong or untried
    detail: str = ""


class Outcome(NamedTuple):
    arrays: list  # the results, then the gradients of the operands
    dtypes: list
    views: list  # whether each result shares the elements of the first operand
    reads: list  # of values, under jit


def lookup(framework, name):
    """What the samples of the operator `name` are passed to, or None if the framework lacks it."""
    if name == "where":
        return lambda chosen, condition, other: framework.where(condition, chosen, other)
    if name == "einsum":
        return lambda operands, equation: framework.einsum(equation, *operands)
    function = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), framework)
    if callable(function) and not isinstance(function, type):
        return function
    member = getattr(framework.Tensor, name, None)
    return member if member is None or callable(member) else lambda tensor: getattr(tensor, name)


def is_comparable(op):
    return op.name != "normal" and not any(word in op.name for word in NOT_COMPARABLE)


def operators(dtype=torch.float32):
    return [op for op in op_db if op.supports_dtype(dtype, "cpu") and is_comparable(op) and lookup(anfold, op.name)]


def dtype_name(dtype):
    return str(dtype).rpartition(".")[2]


def as_array(tensor):
    tensor = tensor.detach()
    return np.array((tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy())


def translate(framework, value):
    if isinstance(value, torch.Tensor):
        dtype = getattr(framework, dtype_name(value.dtype))
        return framework.tensor(as_array(value), dtype=dtype, requires_grad=value.requires_grad)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return getattr(framework, dtype_name(value))
    return str(value) if isinstance(value, torch.device) else tuple(value) if isinstance(value, torch.Size) else value


def shares_elements(a, b):
    if isinstance(a, anfold.Tensor):
        return a._storage is b._storage
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def run(framework, op, sample, jit=False):
    translated = tree_map(functools.partial(translate, framework), ((sample.input, *sample.args), dict(sample.kwargs)))
    leaves, structure = tree_flatten(translated)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, framework.Tensor)]
    operands, function = [leaves[place] for place in places], lookup(framework, op.name)

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        returned = function(*args, **kwargs)
        if op.name in UP_TO_SIGN:
            return [each.abs() for each in returned]
        return list(returned) if isinstance(returned, tuple | list) else [returned]

    wrapped = anfold.jit(call) if jit else call
    returned = wrapped(*operands)
    reads = anfold.explain(wrapped).reads if jit else []
    results = [each if framework.is_tensor(each) else framework.tensor(each) for each in returned if each is not None]
    arrays = [as_array(result) for result in results]
    views = [result.numel() > 0 and shares_elements(result, operands[0]) for result in results if operands]
    followed = [result for result in results if result.requires_grad]
    if followed:
        weights = [np.sin(1.0 + np.arange(each.numel())).reshape(tuple(each.shape)) for each in followed]
        framework.autograd.backward(followed, [framework.tensor(w).to(r.dtype) for w, r in zip(weights, followed)])
    for operand in operands:
        if operand.requires_grad:
            arrays.append(np.zeros(tuple(operand.shape)) if operand.grad is None else as_array(operand.grad))
    return Outcome(arrays, [dtype_name(result.dtype) for result in results], views, reads)


def difference(got, want, tolerance):
    """How two outcomes differ, or an empty string."""
    if got.dtypes != want.dtypes or len(got.arrays) != len(want.arrays):
        return f"dtypes {got.dtypes}, not {want.dtypes}"
    for place, (ours, theirs) in enumerate(zip(got.arrays, want.arrays)):
        what = f"{'result' if place < len(want.dtypes) else 'gradient'} {place}"
        if ours.shape != theirs.shape:
            return f"{what} has the shape {ours.shape}, not {theirs.shape}"
        exact = theirs.dtype.kind != "f"
        close = ours == theirs if exact else np.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)
        if not close.all():
            return f"{what} has {ours[~close][:4]}, not {theirs[~close][:4]}"
    return "" if got.views == want.views else f"views {got.views}, not {want.views}"


def judge_sample(op, sample, tolerance, jit, device):
    try:
        want = run(torch, op, sample)
    except Exception:
        return Verdict("untried")
    for mode in ("eager", "jit") if jit else ("eager",):
        try:
            got = run(anfold_on(device), op, sample, jit=mode == "jit")
        except Exception as failure:
            return Verdict("refuses", f"{mode}: {type(failure).__name__}: {str(failure).partition(chr(10))[0]}")
        if found := difference(got, want, tolerance):
            return Verdict("wrong", f"{mode}: {found}")
    if got.reads:
        return Verdict("eager only", f"jit: {got.reads[0]}")
    return Verdict("right" if want.arrays else "untried")


def judge(op, dtype=torch.float32, count=SAMPLES_PER_OPERATOR, every=1, jit=True, device="cpu"):
    """The worst verdict on every `every`th of an operator's first `count` samples."""
    differentiate = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    verdicts = {"untried": Verdict("untried")}
    with warnings.catch_warnings(action="ignore"):
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiate), count))
        for sample in samples[::-1][::every]:
            word, detail = judge_sample(op, sample, TOLERANCE.get(dtype, 2e-3), jit, device)
            verdicts[word] = Verdict(word, detail and f"{detail}\n    on {sample.summary()[:300]}")
    return next(verdicts[word] for word in ("wrong", "refuses", "eager only", "right", "untried") if word in verdicts)


def copied(value, turned):
    """A leaf with the same values. With `turned` it is channels last, or has its last two axes swapped in memory."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    copy = value.detach().clone()
    if turned and copy.ndim > 1:
        copy = copy.movedim(1, -1).contiguous().movedim(-1, 1) if copy.ndim > 2 else copy.mT.contiguous().mT
    return copy.requires_grad_(value.requires_grad)


def run_in_pytorch(op, sample, turned, jit):
    """The outcome on PyTorch's own tensors, in which `views` has all that they say of themselves."""
    args, kwargs = tree_map(lambda each: copied(each, turned), ((sample.input, *sample.args), dict(sample.kwargs)))
    operands = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]

    def call():
        returned = op.op(*args, **kwargs)
        return [each.abs() for each in returned] if op.name in UP_TO_SIGN else returned

    call = anfold.jit(call) if jit else call
    results = [torch.as_tensor(each) for each in tree_flatten(call())[0] if each is not None]
    reads = anfold.explain(call).reads if jit else []
    views = [
        {
            "type": type(result),
            "requires_grad": result.requires_grad,
            "aliases": [result.numel() > 0 and shares_elements(result, operand) for operand in operands],
            "order": sorted((a for a, n in enumerate(result.shape) if n > 1 and result.numel()), key=result.stride),
        }
        for result in results
    ]
    followed = [result for result in results if result.requires_grad]
    weights = [torch.arange(1, each.numel() + 1).sin().view(each.shape).to(each) for each in followed]
    torch.autograd.backward(followed, weights)
    gradients = [torch.zeros(x.shape) if x.grad is None else x.grad for x in operands if x.requires_grad]
    arrays = [as_array(each) for each in (*results, *gradients, *operands)]
    return Outcome(arrays, [dtype_name(result.dtype) for result in results], views, reads)


def judge_in_pytorch(op, dtype=torch.float32, count=3, device="cpu"):
    """The worst verdict on `count` samples given as PyTorch's tensors inside jit. Every other one has odd strides."""
    differentiate = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    verdicts = {"untried": Verdict("untried")}
    with warnings.catch_warnings(action="ignore"):
        samples = list(itertools.islice(op.sample_inputs(device, dtype, differentiate), SAMPLES_PER_OPERATOR))
        for place, sample in enumerate(samples[:: -max(1, len(samples) // count)][:count]):
            try:
                want = run_in_pytorch(op, sample, place % 2 == 0, jit=False)
            except Exception:
                continue
            try:
                got = run_in_pytorch(op, sample, place % 2 == 0, jit=True)
            except Exception as failure:
                word, detail = "refuses", f"{type(failure).__name__}: {str(failure).partition(chr(10))[0]}"
            else:
                detail = difference(got, want, TOLERANCE.get(dtype, 2e-3))
                word = "wrong" if detail else "reads" if got.reads else "right"
                detail = detail or (got.reads[0].reason if got.reads else "")
            verdicts[word] = Verdict(word, detail and f"{detail}\n    on {sample.summary()[:300]}")
    return next(verdicts[word] for word in ("wrong", "refuses", "reads", "right", "untried") if word in verdicts)


def listed_as_right():
    """The operators that docs/ops.md lists as right under jit."""
    section = PAGE.read_text().split("\n## ")[1]
    rows = [re.findall(r"`([\w.]+)`", row) for row in section.splitlines() if row.startswith("| `")]
    return {f"{module}.{name}".removeprefix("anfold.") for module, *names in rows for name in names}


def main_in_pytorch(chosen, dtype, count, device):
    """Those that Anfold lacks run too, since nothing may be refused."""
    counts, listed = collections.Counter(), listed_as_right().difference(NEED_VALUES)
    for op in op_db:
        if chosen(op) and op.supports_dtype(dtype, device) and is_comparable(op):
            word, detail = judge_in_pytorch(op, dtype, count if lookup(anfold, op.name) else 1, device)
            word = "left to PyTorch" if word == "reads" and op.full_name not in listed else word
            counts[word] += 1
            if word in ("wrong", "refuses", "reads"):
                print(f"{op.full_name}: {word}, {detail}", flush=True)
    print(dict(counts))
    return any(counts[word] for word in ("wrong", "refuses", "reads"))


def page(verdicts):
    """The text of docs/ops.md."""
    counts = collections.Counter(verdict.word for verdict in verdicts.values())
    rows = collections.defaultdict(list)
    for name, verdict in sorted(verdicts.items()):
        module = next((each for each in ("nn.functional", "linalg", "special") if name.startswith(each + ".")), "")
        rows[verdict.word, module].append(f"`{name.removeprefix(module + '.')}`")
    summary = (
        f"PyTorch {torch.__version__.partition('+')[0]} tests its operators with a database of samples. "
        f"Anfold ran up to {SAMPLES_PER_OPERATOR} float32 samples of each operator that it has, eagerly and under "
        "`jit`, and compared results, dtypes, shapes, first gradients and aliasing with PyTorch's, "
        "to an absolute and relative tolerance "
        f"of {TOLERANCE[torch.float32]}. **{counts['right'] + counts['eager only']} operators are right on every "
        f"sample, {counts['right']} of them with no read, and {counts['wrong']} give a wrong answer.** A name with "
        "a suffix, such as `max.binary`, is one way to call an operator and counts as one. Random operators, "
        "attention, and operators only for integers have tests of their own and are not listed."
    )
    sections = {
        "right": "Right on every sample, eagerly and under jit",
        "eager only": "Right on every sample, but some need a tensor's value, which is a read under jit",
        "refuses": "Right on some samples, and an error on the others",
        "wrong": "Wrong on a sample",
    }
    lines = ["# Supported operators", "", "`python tests/operator_samples.py` writes this page.", ""]
    lines.append(textwrap.fill(summary, 120))
    for word, title in sections.items():
        if counts[word]:
            lines += ["", f"## {title}", "", "| where | operators |", "| --- | --- |"]
            for (_, module), names in sorted(row for row in rows.items() if row[0][0] == word):
                lines.append(f"| {f'`anfold.{module}`' if module else '`anfold`, `Tensor`'} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[], help="operators, or prefixes that end in a dot")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--eager", action="store_true", help="leave jit out")
    parser.add_argument("--device", default="cpu", help="where Anfold computes, and with --pytorch PyTorch too")
    parser.add_argument("--pytorch", action="store_true", help="give PyTorch's own tensors to jit")
    parser.add_argument("--count", type=int, default=SAMPLES_PER_OPERATOR, help="of each operator's samples")
    options = parser.parse_args()
    dtype, verdicts = getattr(torch, options.dtype), {}
    prefixes = tuple(name for name in options.names if name.endswith("."))

    def chosen(op):
        return not options.names or op.name in options.names or op.name.startswith(prefixes)

    if options.pytorch:
        return main_in_pytorch(chosen, dtype, options.count, options.device)
    for op in operators(dtype):
        if chosen(op):
            verdict = judge(op, dtype, options.count, jit=not options.eager, device=options.device)
            verdicts[op.full_name] = verdict
            if verdict.word in ("wrong", "refuses"):
                print(f"{op.full_name}: {verdict.word}, {verdict.detail}", flush=True)
    counts = collections.Counter(verdict.word for verdict in verdicts.values())
    print(dict(counts))
    complete = all(value == parser.get_default(name) for name, value in vars(options).items())
    if complete:
        PAGE.write_text(page(verdicts))
    return counts["wrong"] > 0 or (complete and counts["right"] < REQUIRED_RIGHT)


if __name__ == "__main__":
    sys.exit(main())

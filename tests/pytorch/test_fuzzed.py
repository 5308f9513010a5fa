"""Programs that `fuzz.one_line` has found to differ with the line, as it has cut them down."""

import pytest
import torch
from fuzz.one_line.judge import check
from fuzz.one_line.world import Call, Program
from torch.utils.checkpoint import checkpoint

import anfold

BACKWARD, WRITE = Call(then="backward"), Call(then="write")

PROGRAMS = {
    "a custom function saves a tensor's data": Program(
        ["c = layer(d)", "d = checkpoint(lambda c, d: (weight.sum(), d.sin())[1], c.data, c, use_reentrant=True)"],
        [],
        [BACKWARD],
    ),
    "a saved result is overwritten by the caller": Program(["c = layer(c).tanh()"], [], [WRITE]),
    "a saved result is overwritten in the step": Program(["c = layer(a).tanh()"], ["c.normal_()"], [BACKWARD]),
    "a saved operand is overwritten": Program(["c = c + table[:n]", "d = (c @ weight).tanh()"], [], [WRITE]),
    "a fused update leaves the versions": Program(
        ["d = norm(d)", "optimizer.step()"], [], [BACKWARD, BACKWARD], "fused adamw"
    ),
    "a view under no_grad requires grad": Program(
        ["c = layer(a)", "with torch.no_grad(): c = c[:]", "note('', c.requires_grad)"], ["d = c * 2"], [BACKWARD]
    ),
    "a view under no_grad gets no gradient": Program(
        ["with torch.no_grad(): c = table[:n]", "repr(c)"], ["backward((c * layer(a)).sum())"]
    ),
    "a known call follows a new one with a bad index": Program(
        ["if flag:\n    try: d + table[risky]\n    except IndexError: pass", "d = c * weight[i]"],
        [],
        [Call(), Call(n=2, flag=True)],
    ),
    "a parameter gets new data after a view of it was saved": Program(
        ["c = c * weight.t()[i].cos() + layer(layer(a))", "for p in parameters: p.data = p.data * 0.9"], [], [BACKWARD]
    ),
    "a parameter gets new data after it was saved itself": Program(
        ["c = layer(a) @ weight", "weight.data = weight.data * 0.9"], [], [BACKWARD]
    ),
    "a second derivative needs an overwritten tensor": Program(
        ["c = b.sin().sum()"],
        ["c = slope(c, b, create_graph=True)", "nn.init.uniform_(b)"],
        [Call(b="leaf", then="backward")],
    ),
    "an op that PyTorch computes gets new sizes": Program(
        ["c = torch.special.i0e(layer(a))"], [], [Call(n=n, then="backward") for n in (2, 4, 3, 5)]
    ),
    "one tensor of a list requires grad": Program(["c, d = torch._foreach_mul([layer(a), b], k)"], [], [BACKWARD]),
    "a custom function that saves nothing goes backward twice": Program(
        ["d = sum(Pair.apply(a))"], ["backward(d.sum())"], [Call(a="leaf", then="backward")]
    ),
    "a custom function returns its argument under no_grad": Program(
        ["with torch.no_grad(): d = Halve.apply(b)"], [], [Call(b="computed")]
    ),
    "a view keeps its history when its base is frozen": Program(
        ["c = table[:n]", "table.requires_grad_(False)"], ["d = c * 2", "table.requires_grad_(True)"], [BACKWARD] * 2
    ),
    "a view gets no history when its base begins to require grad": Program(
        ["c = a * 1", "d = c[:]", "c.requires_grad_()", "d = layer(d)"], [], [BACKWARD]
    ),
    "a backward stops before an overwritten tensor": Program(
        ["d = layer(c).tanh()", "c[:, i] = k", "backward(d.cos().sum(), inputs=[d])"]
    ),
    "an overwritten tensor lies where no gradient goes": Program(
        ["d = layer(c)"], ["d = torch._foreach_mul([d, b], k)[1]"], [WRITE]
    ),
    "a custom function returns an argument that needs no gradient": Program(
        ["c = checkpoint(lambda x, y: y, layer(a), b, use_reentrant=True)"]
    ),
    "the values of attention are overwritten": Program(
        ["c = table[index]", "d = F.scaled_dot_product_attention(d[None], c[None].tanh(), c[None], dropout_p=0.3)[0]"],
        [],
        [WRITE],
    ),
    "a write drops the hook of a view": Program(
        ["c = torch.stack([layer(a), b])[0]", "hook(c, 'c', torch.sin)", "c.detach().add_(k)"], [], [BACKWARD]
    ),
    "a path ends with another number of pending gradients": Program(
        [
            "c = layer(d)",
            "d = F.embedding(index, table) * d.cos()",
            "backward(c.cos().sum(), inputs=[weight, c], retain_graph=True)",
        ],
        ["backward((d * c).mean(), retain_graph=True)", "backward((a * c).mean(), retain_graph=True)"],
        [Call(a="leaf")] * 2,
    ),
    "a new tensor requires grad": Program(
        ["c = torch.ones_like(a, requires_grad=True)", "d = layer(c)"],
        ["backward(d.sum(), retain_graph=True)"],
        [BACKWARD],
    ),
    "a new tensor requires grad under no_grad": Program(
        ["c = torch.ones_like(a, requires_grad=True)"], [], [Call(grad=False)]
    ),
    "a view is not detached in place": Program([], ["a.detach_()"], [Call(a="state")]),
    "an input of backward retains its gradient": Program(
        ["d = layer(b)", "backward(d.cos().sum(), inputs=[d], retain_graph=True)"], [], [BACKWARD]
    ),
    "a custom function gives a view": Program(["d = Reverse.apply(a)"], [], [Call(a="leaf", then="backward")]),
    "a custom function gives a gradient that is not needed": Program(
        ["d = Scale.apply(a, layer(b), k)"], [], [BACKWARD]
    ),
    "a conjugate has no real view": Program(["c = torch.view_as_real(torch.complex(c, d).conj())[..., 1]"]),
    "the input of a checkpoint is overwritten": Program(
        ["d = checkpoint(lambda x: layer(x * 2), b, use_reentrant=False)", "b.mul_(2)"], [], [BACKWARD]
    ),
    "the input of a checkpoint round a custom function is overwritten": Program(
        ["c = checkpoint(lambda x, y: Scale.apply(x + 1, y + 1, k), layer(a), b, use_reentrant=False)", "b.mul_(2)"],
        [],
        [BACKWARD],
    ),
    "the result of a checkpoint is overwritten": Program(
        ["c = checkpoint(lambda x: layer(x).tanh(), b, use_reentrant=False)"], [], [WRITE]
    ),
    "a checkpoint with a read repeats its writes": Program(
        ["c = checkpoint(lambda x: norm(x * x.mean().item()), a * 2, use_reentrant=False)"], [], [BACKWARD]
    ),
    "a checkpoint that saves nothing is not repeated": Program(
        ["c = checkpoint(lambda x: (norm(x), x + 1)[1], layer(a), use_reentrant=False)"], [], [BACKWARD]
    ),
    "the result of a custom function in a checkpoint is overwritten": Program(
        ["c = checkpoint(Scale.apply, layer(a), b, k, use_reentrant=False)", "c.mul_(2)"], ["backward(c.sum())"]
    ),
    "the result of a checkpoint with a read is overwritten": Program(
        ["c = checkpoint(lambda x: (x * x.mean().item()).tanh(), layer(a), use_reentrant=False)"], [], [WRITE]
    ),
    "an argument that a checkpoint does not use is overwritten": Program(
        ["c = checkpoint(lambda x, y: layer(x), a, b, use_reentrant=False)", "b.mul_(2)"], [], [BACKWARD]
    ),
    "a checkpoint repeats its writes before a reentrant one": Program(
        ["c = checkpoint(norm, layer(a), use_reentrant=False)", "c = checkpoint(torch.sin, c, use_reentrant=True)"],
        ["backward(c.sum())"],
    ),
    "a checkpoint does not repeat a write after its last saved tensor": Program(
        ["c = checkpoint(lambda x: (norm(x).sin(), state.mul_(2))[0], layer(a), use_reentrant=False)"], [], [BACKWARD]
    ),
    "a checkpoint is not repeated for a gradient that stops at its result": Program(
        ["c = checkpoint(norm, layer(a), use_reentrant=False)", "d = slope(c.sin().sum(), c)"]
    ),
    "a checkpoint reads what it has written": Program(
        ["c = checkpoint(lambda x: x.sin() * state.mul_(0.5)[:n].clone(), layer(a), use_reentrant=False)"],
        [],
        [BACKWARD],
    ),
    "a checkpoint draws from a generator that is not restored": Program(
        ["c = checkpoint(lambda x: x * torch.empty_like(x).normal_(generator=generator), a, use_reentrant=False)"],
        [],
        [Call(a="leaf", then="backward")],
    ),
    "PyTorch takes over a checkpoint after a dropout and a custom function": Program(
        ["c = checkpoint(lambda x: norm(Scale.apply(F.dropout(x), x, k)), layer(a), use_reentrant=False)"],
        [],
        [BACKWARD] * 2,
    ),
    "a checkpoint lies inside another": Program(
        [
            "inner = lambda x: checkpoint(norm, x.sin(), use_reentrant=False).sin()",
            "c = checkpoint(inner, layer(a), use_reentrant=False)",
        ],
        [],
        [BACKWARD],
    ),
    "a transform that bans hooks on saved tensors follows a saved result": Program(
        ["c = layer(a).tanh()", "d = torch.func.grad(lambda v: (v * c).sin().sum())(b)"], [], [BACKWARD]
    ),
    "a parameter that a checkpoint closes over is updated before backward": Program(
        ["c = checkpoint(lambda x: layer(layer(x)).sin(), a * 2, use_reentrant=False)"],
        ["with torch.no_grad(): layer.weight.mul_(2), layer.bias.add_(1)", "backward(c.sum())"],
    ),
    "a pending tensor that a checkpoint closes over is written before backward": Program(
        ["d = b * 2", "c = checkpoint(lambda x: (x * d).sin(), layer(a), use_reentrant=False)"],
        ["d.mul_(2)", "backward(c.sum())"],
    ),
    "what a checkpoint has drawn is overwritten": Program(
        [
            "noisy = lambda x, e, f: (x * e * f, e, f)",
            "both = lambda x: noisy(x, torch.randn_like(x), torch.rand(n, 3))",
            "c, e, f = checkpoint(both, layer(a), use_reentrant=False)",
            "e.zero_(), f.zero_()",
        ],
        [],
        [BACKWARD],
    ),
    "PyTorch takes over a checkpoint after a custom function that saves nothing": Program(
        ["c = checkpoint(lambda x: norm(sum(Pair.apply(Reverse.apply(x)))), layer(a), use_reentrant=False)"],
        [],
        [BACKWARD],
    ),
    "a saved result is changed through data": Program(["c = layer(a).tanh()"], ["c.data.mul_(k)"], [BACKWARD]),
    "a saved operand is changed through NumPy": Program(
        ["d = layer(a)", "c = d.sin()"], ["d.detach().numpy()[0] = k"], [BACKWARD]
    ),
    "an argument that only our backward needs is overwritten in the call": Program(
        ["c = b + F.cross_entropy(a, index % 3)", "with torch.no_grad(): a.mul_(2)"],
        [],
        [Call(a="leaf", then="backward")],
    ),
    "an argument is overwritten after a copy of it was saved": Program(
        ["d = a.sin() + torch.empty_like(a).copy_(a.detach()) * b"],
        ["a.detach().mul_(2)", "c = slope(d.sum(), b)"],
        [Call(a="leaf", b="leaf")],
    ),
    "a saved argument gets new data": Program(["c = layer(a)"], ["a.data = b.cos()"], [BACKWARD]),
    "a parameter gets new data after an alias of it was saved": Program(
        ["c = layer(a) @ weight.detach()", "e = weight.t()", "d = checkpoint(lambda: c @ e, use_reentrant=False)"],
        ["weight.data = weight.data * 0.9"],
        [BACKWARD],
    ),
    "one call gives a view with a history and one without": Program(
        ["c, d = torch.broadcast_tensors(layer(a), b[0])"], [], [BACKWARD]
    ),
    "a view gets a hook after a write to its base": Program(
        ["a.detach().mul_(2)", "hook(b, 'b', torch.sin)"], [], [Call(a="leaf", b="view", then="backward")]
    ),
    "a view with a hook is used before a write": Program(
        ["hook(b, 'b', torch.sin)", "c = b + 1", "b.detach().mul_(2)"], [], [Call(a="leaf", b="view", then="backward")]
    ),
    "a custom function and a dropout get a view that was taken under no_grad": Program(
        ["with torch.no_grad(): c, d = table[:n], table[1 : n + 1]"], ["c = Pair.apply(c)[0]", "d = F.dropout(d)"]
    ),
    "a parameter is changed through data after a row at a tensor's index was saved": Program(
        ["c = layer(a) * table[index[0]]", "d = table[:n] * table[5 : 5 + n]"], ["table.data.mul_(k)"], [BACKWARD]
    ),
    "one of several views is written": Program(["c = torch.cat([layer(a), b]).chunk(2)[0]", "c.mul_(2)"]),
    "a custom function gets a view without a history beside a tensor with one": Program(
        ["with torch.no_grad(): c = table[:n]", "d = Scale.apply(c, layer(a), k)"], [], [BACKWARD]
    ),
    "a real view that was taken under no_grad has a hook and a second derivative": Program(
        ["with torch.no_grad(): d = table[:n]"],
        ["hook(d, 'd')", "backward(d.sum() * k)", "c = slope(d.sin().sum(), d, create_graph=True)"],
    ),
    "the base of a view that is in use begins to require grad": Program(
        ["d = b @ weight", "a.requires_grad_()"], ["d = b * 2"], [Call(b="view")]
    ),
    "NumPy changes a saved argument in the middle of a step": Program(
        ["c = layer(a)", "array[0] += k"], ["backward(c.sum())"], [Call(a="shared")]
    ),
    "a view under no_grad of a custom function's view": Program(
        ["c = checkpoint(lambda x: x.sin()[:], layer(a), use_reentrant=True)"],
        ["with torch.no_grad(): note('', c[:].requires_grad)"],
    ),
    "a real view that was taken under no_grad is first used there": Program(
        ["with torch.no_grad(): d = table[:n]"],
        ["repr(d)", "with torch.no_grad(): c = d + 1", "d = slope(d.sin().sum(), d)"],
    ),
    "a real view that was taken under no_grad is written": Program(
        ["with torch.no_grad(): e = table[:n]", "repr(e)", "with torch.no_grad(): e.mul_(2)", "d = b * (e > 0)"]
    ),
    "a custom function has freed a view that it saved": Program(
        ["c = checkpoint(torch.sin, layer(a)[:1].expand(n, 3), use_reentrant=True)", "backward(c.sum())"]
    ),
    "an optimiser steps again with more parameters": Program(
        ["backward(layer(a).sin().sum()), optimizer.step()"],
        ["backward(table.sin().sum()), optimizer.step()"],
        [Call()],
        "adam",
    ),
    "a backward frees a saved number": Program(["c = a * k"], ["backward(c.sum())"], [Call(a="leaf", then="backward")]),
    "a checkpoint that saves only a number does not need its argument": Program(
        ["c = checkpoint(lambda x: x * k, a, use_reentrant=False)", "a.detach().mul_(2)"],
        [],
        [Call(a="leaf", then="backward")],
    ),
    "a custom function gives a view of another's view": Program(
        ["d = Reverse.apply(b)", "c = Reverse.apply(d)"], [], [Call(b="computed", then="backward")]
    ),
    "a saved part of a complex tensor is overwritten": Program(
        ["c = torch.complex(layer(a), b).imag", "d = c.cos()", "c.mul_(2)"], ["backward(d.sum())"]
    ),
    "saved data is overwritten": Program(["c = d.data", "d = c * weight[i]"], [], [WRITE]),
    "the tensor of saved data is overwritten": Program(
        ["c = a * 2", "d = c.data * weight[i]", "c.mul_(2)"], [], [BACKWARD]
    ),
    "only None reaches a hook": Program(
        ["c = layer(a)", "hook(c, 'c')", "d = checkpoint(lambda x, y: y * 2, c.sin(), table[:n], use_reentrant=True)"],
        ["backward(d.sum())"],
    ),
    "only None reaches a custom function and a parameter's hook": Program(
        [
            "hook(weight, 'weight')",
            "c = Scale.apply(layer(a), b, k)",
            "d = checkpoint(lambda x, y, z: z * 2, c, b @ weight, table[:n], use_reentrant=True)",
        ],
        ["backward(d.sum())"],
    ),
    "a gradient of another result reaches a hook": Program(
        ["c, d, _ = Pair.apply(layer(a))", "hook(c, 'c')", "c, d = torch.cat([d, d]).chunk(2)", "hook(c, 'c')"],
        ["backward(d.sum())"],
    ),
    "a custom function without gradients returns a new leaf": Program(
        ["c = checkpoint(lambda x: torch.ones_like(x, requires_grad=True), a, use_reentrant=True)"]
    ),
    "numbers are drawn into a negated view": Program(
        ["d = torch.complex(d, c).conj().imag", "d.normal_()"], [], [Call(n=6)]
    ),
    "a backward with chosen inputs frees what it has passed": Program(
        ["d = a * b"], ["c = slope(d.sin().sum(), a)"], [Call(a="leaf", then="backward")]
    ),
    "a backward with chosen inputs leaves the rest for later": Program(
        ["d = a.sin() + b.cos()"],
        ["c = slope(d.sum(), a)", "d = slope(d.sum(), b)"],
        [Call(a="leaf", b="leaf")],
    ),
    "a backward with chosen inputs passes by what is freed": Program(
        ["d = layer(a).sin() + b"], ["backward(d.sum())", "c = slope(d.sum(), b)"], [Call(b="leaf")]
    ),
    "a backward with chosen inputs passes by what is overwritten": Program(
        ["d = a.sin() + b.cos()"], ["a.detach().mul_(2)", "c = slope(d.sum(), b)"], [Call(a="leaf", b="leaf")]
    ),
}


@pytest.mark.parametrize("route", ["step", "part"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_fuzzed(name, route):
    check(PROGRAMS[name], route)


def test_the_backend_notices_a_write_to_an_argument_of_a_checkpoint_that_needs_no_gradient():
    layer, x = torch.nn.Linear(3, 3), torch.ones(4, 3)
    compiled = torch.compile(lambda x: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False), backend="anfold")
    loss = compiled(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an in"):
        loss.backward()


@pytest.mark.parametrize("last", [torch.tanh, torch.sigmoid, torch.exp, torch.sin, lambda x: x.softmax(-1)])
def test_a_result_gets_what_a_second_derivative_sends_to_its_saved_value(last):
    def gradients(function):
        x, seen = torch.linspace(-1, 1, 6, dtype=torch.float64).requires_grad_(), []
        y = function(x)
        y.retain_grad()
        y.register_hook(lambda gradient: seen.append(gradient.detach()) or gradient * 3)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, y.grad, seen

    def function(x):
        return last(x * 2)

    torch.testing.assert_close(gradients(anfold.jit(function)), gradients(function))

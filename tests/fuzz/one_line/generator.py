"""Writes random programs. In a template, {x} and {y} are variables, {p} is a parameter and {label} is new."""

import textwrap

from fuzz.one_line.soundness import failures_in_pytorch
from fuzz.one_line.world import ARGUMENTS, OPTIMIZERS, BackwardError, Call, Program

CALLS = 5

COMPUTED = [
    "torch.full_like({x}, k, requires_grad=True)",
    "{x} - {y} / 2", "{x} * {y}.tanh()", "{x}.sin()", "{x} * k", "{x} + i", "{x}.lerp({y}, k)", "{x}.tanh()",
    "{x}.clone()", "{x}.flip(0)", "{x}.softmax(1)", "{x} - {y}.mean()", "{x} * {y}[:, i, None].cos()",
    "({x} - 0.123).relu()", "({x} - 0.123).abs()", "{x}.clamp(-0.9, k + 0.123)", "{x}.cumsum(0) / n",
    "torch.where({x} > 0.123, {x}, {y})", "torch.cat([{x}[:1], {y}[1:]])", "torch.stack({x}.unbind(1)[::-1], 1)",
    "torch.zeros_like({x})", "torch.empty(n, 3, dtype={x}.dtype).copy_({x})", "{x}.new_full((n, 3), k)",
    "torch.tensor(array[:n])", "{x}.t().contiguous().t()", "{x}.sigmoid()", "F.layer_norm({x}, [3], eps=0.1)",
    "{x} + F.cross_entropy({y}, index % 3)", "state[index] + {x}", "F.gelu({x})", "{x}.roll(i, 1)",
    "{x} * ({y} > 0.123)", "{x} + {y}.detach().mul(3.3).add(0.123).long() % 2", "k - {x}",
    "torch.as_tensor(array[:n]) * {x}.cos()", "copy.deepcopy({x}.detach())", "torch._foreach_mul([{x}, {y}], k)[1]",
    "({x} + table[:n]).max(1, keepdim=True).values - {y}", "{x}.gather(1, (index % 3)[:, None].expand(n, 3))",
    "{x} * torch.tensor(k)", "F.normalize({x} + 0.123)",
    "torch.einsum('ij,kj,kl->il', {x}.tanh(), {y}.tanh(), {x}) / n",
    "F.scaled_dot_product_attention({x}[None, None], {y}[None, None].tanh(), {y}[None, None])[0, 0]",
]  # fmt: skip
LEARNED = [
    "layer({x})", "layer({x}).tanh()", "({x} @ weight).tanh()", "{x} * weight[i]", "{x} + table[:n]", "norm({x})",
    "table[index]", "F.embedding(index, table) * {x}.cos()", "F.linear({x}, weight, {y}[0]).sin()",
    "F.conv1d({x}.t()[None], weight[..., None], layer.bias)[0].t().tanh()", "{x} * weight.t()[i].cos()",
]  # fmt: skip
VIEWS = [
    "{x}", "{x}[:]", "{x}.detach()", "{x}.data", "{x}.t().t()", "{x}.reshape(-1).view(n, 3)", "{x}.contiguous()",
    "{x}[:1].expand(n, 3)", "{x}.reshape(3, n).t()", "table[i : i + n]", "state[i : i + n]", "shared[i : i + n]",
    "torch.cat([{x}, {y}]).chunk(2)[1]", "torch.cat([{x}, {y}], 1)[:, ::2]", "torch.stack([{x}, {y}])[i % 2]",
    "{x}.detach().requires_grad_()", "{x}.to(torch.float64)", "{x}[None].squeeze(0)", "table.data[:n]",
    "kept[-1] if kept and kept[-1].shape == (n, 3) else {x}", "{x} if table.grad is None else table.grad[:n]",
    "{x}.grad if ({x}.is_leaf or {x}.retains_grad) and {x}.grad is not None else {x}",
    "{x}.unfold(0, 1, 1)[..., 0]", "table[index[0]].expand(n, 3)", "torch.stack([{x}, {y}])[index[0] % 2]",
    "table.split(n)[1]", "{x}.view_as({y})", "{x}.as_strided((n, 3), {x}.stride())", "nn.Parameter({x}.detach())",
    "{x}.clone().unsqueeze_(0).squeeze_(0)", "{x}.clone().t_().t_()", "{x}.flatten().unflatten(0, (n, 3))",
    "{x}.narrow(0, 0, n)", "torch.broadcast_tensors({x}[0], {y})[0]", "+{x}", "{x}.double().cpu()",
    "F.dropout({x}, 0.5, False)",
]  # fmt: skip
DRAWS = [
    "F.dropout({x}, 0.3)", "F.dropout({x}, k / 2, flag)", "F.dropout({x} * 1, 0.5, inplace=True)",
    "{x} + torch.randn_like({x})", "{x} * torch.rand(n, 1, dtype={x}.dtype)", "{x}[torch.randperm(n)]",
    "{x} + torch.rand(n, 3, generator=generator, dtype={x}.dtype)", "{x} * torch.bernoulli({y}.detach().sigmoid())",
    "{x} + torch.multinomial({y}.detach().softmax(1), 1)", "{x} + torch.randint(3, (n, 3))",
    "torch.empty_like({x}).uniform_(-k, 1)", "torch.normal({x}.detach(), 0.5)", "F.dropout1d({x}, 0.5)",
    "F.scaled_dot_product_attention({x}[None], {y}[None].tanh(), {y}[None], dropout_p=0.3)[0]",
    "F.gumbel_softmax({x})", "torch.distributions.Normal({x}, 0.5).rsample()",
]  # fmt: skip
LACKING = [
    "torch.fft.fft({x}).real / 2", "torch.fft.irfft(torch.fft.rfft({x}) * torch.fft.rfft({y}.tanh()), 3)",
    "(torch.complex({x}, {y}) * 1j).sin().imag.tanh()", "torch.complex({x}, {y}).conj().imag",
    "torch.view_as_complex(torch.stack([{x}, {y}.cos() + 2], 2)).abs()", "torch.special.i0e({x}.cos() + 2)",
    "F.embedding_bag(index[:, None], table) + {x}", "torch.cummax({x} + table[:n], 0).values",
    "{x} @ torch.linalg.matrix_exp(weight.tanh() / 3)", "({x}.cos() + 2).polygamma_(1)",
    "{x} @ torch.linalg.inv(weight.tanh() + 4 * torch.eye(3))", "torch.renorm({x} + 0.123, 2, 0, 0.9)",
]  # fmt: skip
READING = [
    "{x} * {y}.tanh().mean().item()", "{x} + {y}[{y} > 0.123].sum() / 9", "{x}.sin() if {y}.sum() > 0.123 else {x}",
    "torch.from_numpy({x}.detach().numpy())", "torch.tensor({x}.tolist(), dtype={x}.dtype)",
    "F.rrelu({x} - 0.123, training=True)",
]  # fmt: skip
NESTED = [
    "Scale.apply({x}, {y}, k)", "Reverse.apply({x})", "Pair.apply({x})[i]", "sum(Pair.apply({x}))",
    "Halve.apply({x} * 1)", "Halve.apply({x})", "slope({y}.sin().sum(), {x}, create_graph=True)",
    "slope(({y} * {x}.cos()).sum(), {x}, retain_graph=True)", "slope({y}.sin().sum(), {x})",
    "{x} * slope({y}.sin().sum(), weight, create_graph=True)[0].tanh()",
    "torch.func.grad(lambda v: (v * {y}).sin().sum())({x})", "torch.vmap(torch.sin)({x})",
    "torch.autograd.functional.hvp(lambda v: v.sin().sum(), {x}, {y}.detach())[1].contiguous()",
    "inferred(lambda: {x}.sin() * weight[i]).clone()", "in_thread(lambda: {x}.detach().cos())",
    "slope(slope({y}.sin().sum(), {x}, create_graph=True).square().sum(), {x}, retain_graph=True)",
]  # fmt: skip
WRITES = [
    "{x}.mul_(k)", "{x}.add_({y}.tanh())", "{x}.copy_({y} * 1)", "{x}[0] = {y}[1] * 2", "{x}[:, i] = k", "{x}.tanh_()",
    "{x}[1][i] = {y}.mean()", "{x}.t()[i].sub_({y}[:, 0].cos())", "{x}.diagonal().zero_()", "{x} += 1",
    "{x}.index_add_(0, index % n, {y}.tanh())", "{x}[{y} > 0.123] = k", "{x}.masked_fill_({y} > 0.123, 0.5)",
    "{x}.data.mul_(0.5)", "{x}.detach().add_(k)", "{x}.data = {y}.detach().cos()", "{x}.clamp_(-0.9, 0.9)",
    "torch.sin({y}.detach(), out={x})", "{x}.normal_()", "state[i] = {x}[0].detach()", "array[i] += k",
    "state[:n].lerp_({x}.detach(), k)", "shared[:n].add_({x}.detach().tanh())", "{p}.data.mul_(0.9)",
    "{p}.sub_({x}.mean().tanh())", "{x}.detach().numpy()[0] = k", "{x}.mul_({y}.cos())",
    "F.relu({x}.sub_(0.123), inplace=True)", "{x}[index[0] % n].mul_(k)", "{x}[index % n] = {y}.detach()[0] * 1",
    "torch._foreach_add_([{x}, state[:n]], k)", "{x}.scatter_(1, (index % 3)[:, None], k)", "{x}.unbind()[1].zero_()",
    "{p}.data = {p}.data * 0.9", "nn.init.uniform_({x})", "{x}.fill_({y}.detach().mean())",
    "{x}.detach().share_memory_()", "F.dropout({x}, 0.5, inplace=True)", "{x}[1:] = {x}[:-1].clone()",
    "{x}.set_({y}.detach().cos())",
]  # fmt: skip
GRADIENTS = [
    "backward({x}.sin().sum(), retain_graph=True)", "backward(({x} * {y}).mean(), retain_graph=True)",
    "backward({x}.sin().sum())", "backward({x}.sum())", "backward({x}, gradient={y}.detach().cos(), retain_graph=True)",
    "backward({x}.sin().sum(), create_graph=True)", "backward({x}[0, i], retain_graph=flag)",
    "backward({x}.cos().sum(), inputs=[p for p in (weight, {y}) if p.requires_grad] or None, retain_graph=True)",
    "backward(({x}.sum(), {y}.sin().sum())[flag] * k, retain_graph=True)",
    "note({label}, slope({x}.sin().sum(), table, retain_graph=True).detach())",
]  # fmt: skip
HISTORY = [
    "hook({x}, {label})", "hook({x}, {label}, lambda g: g * k)", "hook({x}, {label}, torch.sin)",
    "hook({p}, {label}, torch.tanh)", "if handles: handles[-1].remove()", "if handles: handles[0].remove()",
    "if {x}.requires_grad: {x}.retain_grad()", "if {x}.requires_grad: {x}.retain_grad(), kept.append({x})",
    "{p}.requires_grad_(flag)", "{p}.requires_grad = not {p}.requires_grad", "layer.requires_grad_(not flag)",
    "if {x}.is_leaf: {x}.requires_grad_(not flag)", "{x}.detach_()", "norm.train(flag)", "kept.append({x})",
    "kept.append({x}.sum())", "kept.append({p}.grad) if {p}.grad is not None else None",
    "handles.append(table.register_post_accumulate_grad_hook(lambda p: note({label}, p.grad.detach().clone())))",
    "hook({x}, {label}, lambda g: g * g.sum().tanh().item())", "hook({x}[:], {label}, torch.neg)",
    "layer.register_full_backward_hook(lambda module, given, got: note({label}, got[0]))",
    "layer.register_forward_hook(lambda module, given, got: got * 0.5)",
    "if {x}.grad_fn: {x}.grad_fn.register_prehook(lambda gradients: note({label}, 1))", "kept.clear()",
]  # fmt: skip
UPDATES = [
    "optimizer.step()", "optimizer.step(), optimizer.zero_grad()", "optimizer.zero_grad()", "layer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False)", "optimizer.param_groups[0]['lr'] = k / 9", "{p}.grad = None",
    "note({label}, nn.utils.clip_grad_norm_(parameters, k + 0.1))", "nn.utils.clip_grad_value_(parameters, 0.3)",
    "if {p}.grad is not None: {p}.grad.mul_(k)", "table.grad = {x}.detach().repeat(12, 1)[:12]",
    "backward({x}.sin().sum()), optimizer.step(), optimizer.zero_grad()",
    "optimizer.step(lambda: backward(layer({x}.detach()).sin().sum()))", "if {x}.is_leaf: {x}.grad = None",
    "if weight.grad is not None: table.grad = weight.grad.repeat(4, 1)",
    "layer.load_state_dict({{name: each * 0.9 for name, each in layer.state_dict().items()}})",
    "note({label}, [each.tolist() for state in optimizer.state.values() for _, each in sorted(state.items())][-1:])",
]  # fmt: skip
LOOKS = [
    "note({label}, {x}.tolist())", "note({label}, {x}.sum().item())", "note({label}, array.tolist())", "repr({x})",
    "note({label}, [{x}.requires_grad, {x}.is_leaf, {x}.is_contiguous(), {x}.grad_fn is None])",
    "note({label}, [p.grad is None for p in parameters])", "note({label}, {x}._base is None)",
    "note({label}, torch.get_rng_state().sum().item())", "torch.manual_seed(i)",
    "note({label}, [{x} is {y}, {x}.data_ptr() == {y}.data_ptr(), {x}.storage_offset()])",
    "note({label}, strides_of({x}))", "note({label}, {x}.detach().clone())",
]  # fmt: skip
FAILURES = [
    "if flag: raise KeyError", "{x} = {x} + table[risky]", "{x} = {x} @ state[: 3 + flag]",
    "{x} = {x} @ torch.linalg.cholesky(torch.eye(3) * (0.5 - flag) + weight * 0)", "{x} = {x}.view(-1).view(n, 3)",
    "{x} = F.embedding(risky, table)",
]  # fmt: skip

VALUES = [(COMPUTED, 5), (LEARNED, 5), (VIEWS, 5), (DRAWS, 2), (LACKING, 1.5), (READING, 1), (NESTED, 2.5)]
STATEMENTS = [(WRITES, 5), (GRADIENTS, 4), (HISTORY, 4), (UPDATES, 2.5), (LOOKS, 1.5), (FAILURES, 1)]


def _block(head, body):
    return f"{head}:\n{textwrap.indent(body, '    ')}"


def _filled(rng, template, variables="abcccddd"):
    x, y = rng.choices(variables, k=2)
    parameter = rng.choice(["weight", "table", "layer.weight"])
    return template.format(x=x, y=y, p=parameter, label=f"'{rng.randrange(1000)}'")


def _template(rng, families):
    (family,) = rng.choices(*zip(*families))
    return rng.choice(family), family


def _checkpointed(rng):
    inner = [
        _filled(rng, _template(rng, [*VALUES[:2], (DRAWS, 4), (NESTED[:4], 1), (READING[:3], 1)])[0], "cd")
        for _ in range(2)
    ]
    inner = [f"ran({{label}}, {each})" if rng.random() < 0.5 else each for each in inner]
    function = f"lambda c, d: (lambda c: {inner[1]})(ran({{label}}, 0) or {inner[0]})"
    return _filled(rng, f"checkpoint({function}, {{x}}, {{y}}, use_reentrant={rng.random() < 0.4})")


def _line(rng):
    if rng.random() < 0.5:
        target, template = rng.choice("abccdd"), _template(rng, VALUES)[0]
        line = f"{target} = {_checkpointed(rng) if rng.random() < 0.08 else _filled(rng, template)}"
        if rng.random() < 0.12:  # the same op on other operands is the nearest miss
            return _block("if flag", line) + "\n" + _block("else", f"{target} = {_filled(rng, template)}")
        return _block("with torch.no_grad()", line) if rng.random() < 0.06 else line
    template, family = _template(rng, STATEMENTS)
    line = _filled(rng, template)
    if family is WRITES and rng.random() < 0.35:
        line = _block("with torch.no_grad()", line)
    if rng.random() < {id(FAILURES): 0.7, id(WRITES): 0.1}.get(id(family), 0):
        handler = _block("except (RuntimeError, LookupError) as failure", "caught(failure)")
        line = _block("try", line) + "\n" + handler
    return _block("if flag", line) if rng.random() < 0.12 else line


def _calls(rng):
    """Most differ from the first in one or two ways or in none, so that paths are met again."""
    changes = {
        "a": lambda: rng.choice(ARGUMENTS),
        "b": lambda: rng.choice(ARGUMENTS),
        "n": lambda: rng.choice([2, 4]),
        "k": lambda: rng.choice([0.5, 1.0, 0.0, 0.25, round(rng.random(), 2)]),
        "i": lambda: rng.randrange(3),
        "flag": lambda: rng.random() < 0.5,
        "grad": lambda: rng.random() < 0.9,
        "then": lambda: rng.choice(["", "backward", "backward", "backward", "write"]),
    }
    first = Call(**{name: change() for name, change in changes.items()})
    if rng.random() < 0.25:  # after a few sizes, later ones are fitted to what those have taught
        return tuple(first._replace(n=n, i=changes["i"]()) for n in [*rng.sample(range(2, 7), 5), rng.randint(1, 6)])
    names = [rng.sample([*changes, "k", "flag"], rng.randrange(3)) for _ in range(CALLS - 1)]
    return first, *[first._replace(**{name: changes[name]() for name in each}) for each in names]


def _failures(program):
    failures = failures_in_pytorch(program)
    return None if failures is None else sum(CALLS if type(each) is BackwardError else 1 for each in failures)


def generate(rng):
    """A line that makes PyTorch raise is mostly left out again, or few programs would get far."""
    lines = [("part", f"{target} = {_filled(rng, rng.choice(LEARNED))}") for target in "cd" if rng.random() < 0.8]
    lines += [(half, _line(rng)) for half in ["part"] * rng.randint(1, 7) + ["rest"] * rng.randint(0, 6)]
    program = Program((), (), _calls(rng), rng.choice([*OPTIMIZERS]))
    failures = _failures(program) or 0
    waiting = [lines]
    while waiting:  # halving takes fewer runs than going line by line
        longer, group = program, waiting.pop()
        for half, line in group:
            longer = longer._replace(**{half: (*getattr(longer, half), line)})
        may_fail = len(group) == 1 and ("except" in line or rng.random() < 0.12)
        if (count := _failures(longer)) is not None and (count <= failures or may_fail):
            program, failures = longer, count
        elif len(group) > 1:
            waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
    return program

"""Aliasing, strides, and the ways in which a tensor can reach code that `jit` does not see."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from routes import as_one_program, by_every_route, gradients, perceptron, under_jit
from torch import nn
from torch.nn import functional as F

import anfold


@by_every_route
def test_results_are_ordinary_tensors_that_alias_as_in_pytorch(step, forward):
    function = step(forward(lambda x: (x.add_(1)[1], (y := x * 2), y.T)))
    for _ in range(2):
        x = torch.randn(2, 3)
        row, y, turned = function(x)
        row[0], turned[0] = 7, 8
        yield x, y, turned


@as_one_program
def test_results_have_pytorchs_strides(jit):
    x, weight = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last), torch.randn(5, 3, 3, 3)

    @jit
    def function():
        pixels = F.conv2d(x, weight).permute(0, 2, 3, 1).view(-1, 5)
        flipped = x[0, 0].T.flip(0)
        flipped.reshape(-1).zero_()  # a copy
        return pixels, flipped, F.max_pool2d(x, 2), torch.cat([x, x]), x[0].sort().values

    yield function()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.bfloat16().numpy(),
        lambda x: torch.maximum(x, 1),
        lambda x: F.layer_norm(x, (3,), x[0].double()),
        lambda x: x @ x.T.double(),
        lambda x: x.T.view(6),
        lambda x: x.long().mean(),
        lambda x: x[5],
    ],
)
def test_what_pytorch_refuses_is_refused_in_its_words(call):
    messages = []
    for function in (call, anfold.jit(lambda x: call(x * 2))):
        with pytest.raises((TypeError, RuntimeError, IndexError)) as caught:
            function(torch.ones(2, 3))
        messages.append((caught.type, str(caught.value)[:25]))
    assert messages[0] == messages[1]


@under_jit
def test_dtypes_and_ties_where_anfolds_own_tensors_may_differ(jit):
    @jit
    def function(x, ties):
        with torch.autocast("cpu"):
            padded = F.pad(x.bfloat16(), (1, 1), "reflect")
        scattered = torch.zeros(3).index_put_((ties.long(),), torch.arange(6.0))
        return padded, x.bfloat16().norm(), x.norm(0), ties.sort(), ties.median(0), ties.mode(), ties.max(0), scattered

    yield function(torch.ones(2, 3, requires_grad=True), torch.tensor([1.0, 0, 1, 2, 1, 2]))


@under_jit
def test_numpy_shares_memory_both_ways(jit):
    @jit
    def function(x, array):
        before = x * 2
        array += 1
        after = x * 2
        x.mul_(3)
        made = before + after
        made.numpy()[0] = array[1]
        return before, after, made + 1, np.asarray(made * 2).tolist(), torch.from_dlpack(made - 1)

    array = np.arange(3, dtype=np.float32)
    yield function(torch.from_numpy(array), array), array.tolist()
    yield jit(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x + 1)))(torch.ones(2))


@under_jit
def test_arguments_that_overlap(jit):
    function = jit(
        lambda whole, left, right: (left * 1, left.add_(1) * 1, right.mul_(2) * 1, whole.sum(), whole.neg_())
    )
    for split in (2, 4, 3):
        x = torch.arange(6.0)
        yield function(x, x[:split], x[3:]), x


@under_jit
def test_parameters_and_gradients_in_flat_buffers(jit):
    model = perceptron()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    slopes = torch.zeros_like(flat)
    for parameter, part in zip(model.parameters(), slopes.split([each.numel() for each in model.parameters()])):
        parameter.grad = part.view_as(parameter)

    @jit
    def train(x):
        slopes.zero_()
        model(x).square().sum().backward()
        flat.sub_(slopes, alpha=0.1)
        return model(x)

    for _ in range(2):
        yield train(torch.randn(2, 3)), flat, gradients(model)


@under_jit
def test_out_and_changes_of_shape_in_place(jit):
    @jit
    def function(x, out):
        torch.add(x * 2, 1, out=out)
        y = (out + 1).unsqueeze_(0).transpose_(1, 2)
        x.t_().mul_(2)
        z = x + 1
        z.data = z.data[:1] * 2
        return y * 2, (x + 0).resize_(4), z, (x + 1).view(torch.int32), (x * 3)[1:].storage_offset()

    x, out = torch.randn(2, 3), torch.empty(0)
    yield function(x, out), x, out


@under_jit
def test_parameters_and_modules_made_inside(jit):
    @jit
    def build(x):
        layer = nn.Linear(3, 2)
        nn.init.constant_(layer.weight, 0.5)
        layer.bias = nn.Parameter(x[0, :2] * 2)
        layer.double().float()(x).square().sum().backward()
        return layer, torch.autograd.Variable(layer(x)), torch.tensor([x.sum(), x.max()]), torch.Tensor(x + 1)

    layer, *others = build(torch.ones(2, 3))
    yield list(layer.parameters()), gradients(layer), others


@under_jit
def test_a_lazy_module(jit):
    layer = nn.LazyBatchNorm1d()
    yield jit(lambda x: layer(x * 2))(torch.randn(4, 3)), layer.state_dict()


@under_jit
def test_copying_and_saving(jit):
    model, x, file = perceptron(), torch.randn(2, 3), io.BytesIO()

    @jit
    def function():
        with torch.no_grad():
            model[0].weight.mul_(2)
            twin = copy.deepcopy(model)
            torch.save({"weight": model[0].weight.add_(1), "result": twin(x)}, file)
            return twin(x), copy.deepcopy(x + 1), pickle.loads(pickle.dumps(x + 2)), copy.copy(x + 3)

    yield function(), torch.load(io.BytesIO(file.getvalue()))
    fast, file = jit(model), io.BytesIO()
    torch.save(fast, file)
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model[2].weight)
    yield [each(x) for each in (fast, *copies)], fast.state_dict()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is F.linear else result


@under_jit
def test_tensor_subclasses(jit):
    layer = nn.Linear(3, 3)

    @jit
    def train(x):
        y = layer(x) + layer(layer(torch.ones(3)).as_subclass(Doubling))
        y.sum().backward()
        return y

    yield train(torch.ones(3).as_subclass(Doubling)), gradients(layer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
@under_jit
def test_torchscript_and_torch_compile_inside(jit):
    model = perceptron()
    parts = [torch.jit.script(model), torch.jit.trace(torch.sin, torch.ones(3)), torch.compile(model, backend="eager")]

    @jit
    def train(x):
        for part in (*parts, torch.compile(torch.cos, backend="anfold")):
            x = part(x * 2)
        x.sum().backward()
        return x

    yield train(torch.randn(3)), gradients(model)


@under_jit
def test_other_devices_and_layouts_are_left_to_pytorch(jit):
    @jit
    def function(x):
        with torch.device("meta"):
            made = nn.Linear(3, 2)(torch.ones(4, 3))
        others = [made, (x + 1).to("meta"), torch.zeros(2, device="meta") + 1, x.new_ones(2, device="meta")]
        return [each.is_meta for each in others], ((x * 2).to_sparse() @ x.T) + 1, (x * 1j).abs() + 1

    yield function(torch.randn(2, 3))


@as_one_program
def test_the_cpu_as_the_default_device(jit):
    with torch.device("cpu"):
        yield jit(lambda: torch.ones(3) + 1)()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@as_one_program
def test_inference(jit, context):
    model, total = perceptron(), torch.zeros(2, 3)
    with context():
        result = jit(lambda x: total.add_(model(x)) * 2)(torch.randn(2, 3))
    yield result, jit(context()(lambda x: model(x)))(total)

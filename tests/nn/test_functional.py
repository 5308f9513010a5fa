"""The functions against PyTorch's, for arguments and special values that the layers' table does not reach."""

import numpy as np
import pytest
import torch
from nn.oracle import Maker, assert_alike, run_function, table

import anfold
from anfold import nn
from anfold.nn import functional as F

CASES = table("""
linear | X(2, 4), X(4)
linear | X(2, 4), X(3, 4), X()
one_hot | I(4, 2, 3), 5
normalize | V([[0, 0], [3, 4]]), 1.5
relu6 | I(9, 8)
pad | I(9, 2, 3), (1, 2), value=7
pad | X(2, 3), ()
pad | X(1, 2, 5), (-2, 3), 'reflect'
max_pool2d | V([[[-inf, -inf], [nan, 1]]]), 2, 1, 1, return_indices=True
max_pool1d | X(1, 2, 5), 2, 3, 1, ceil_mode=True
avg_pool2d | X(1, 2, 5, 6), (2, 3), (3, 2), 1, True, False
conv2d | X(0, 2, 4, 4), X(3, 2, 3, 3), X(3)
interpolate | X(1, 2, 7), scale_factor=0.6, mode='nearest-exact'
interpolate | X(1, 2, 7), scale_factor=1.5, mode='linear', recompute_scale_factor=True
interpolate | X(1, 1, 2, 3, 2), (3, 2, 5), mode='trilinear'
interpolate | X(1, 2, 4), scale_factor=1.1, mode='linear'
interpolate | X(1, 2, 7, 5), 3, mode='area'
interpolate | X(1, 2, 9, 5), (4, 7), mode='bilinear', antialias=True
interpolate | X(1, 2, 9, 5), (4, 3), mode='bicubic', antialias=True, align_corners=True
cross_entropy | X(3), I(3), reduction='none'
cross_entropy | X(3), P(3), W(3)
cross_entropy | X(4, 3), fw.tensor([-100] * 4)
cross_entropy | X(0, 3), I(3, 0), reduction='sum'
cross_entropy | V([[0, -inf, 1], [1e4, 0, -1e4]]), fw.tensor([2, 1])
cross_entropy | X(4, 3), fw.tensor([0, -100, 2, 1]), label_smoothing=0.3, reduction='none'
nll_loss | X(2, 3, 2, 2), I(3, 2, 2, 2), W(3), reduction='sum'
binary_cross_entropy | V([0, 0, 1, 1]), V([0, 1, 0, 1], False), reduction='none'
binary_cross_entropy_with_logits | V([-200, 0, 0, 200]), V([1, 0, 1, 0]), reduction='none'
kl_div | X(3), V([0, 0.5, 0.5], False), reduction='sum'
kl_div | X(2, 3), X(2, 3), reduction='none', log_target=True
mse_loss | X(2, 3), X(2, 3), weight=W(2, 3)
l1_loss | V([1, 2]), V([1, 3]), weight=W(2)
huber_loss | X(2, 3), X(2, 3), weight=W(2, 3)
smooth_l1_loss | X(2, 3), X(2, 3), beta=0
scaled_dot_product_attention | X(2, 2, 3, 4), X(2, 2, 5, 4), X(2, 2, 5, 3), is_causal=True, scale=0.3
scaled_dot_product_attention | X(2, 3, 4), X(1, 5, 4), X(5, 3), X(3, 5)
scaled_dot_product_attention | X(1, 1, 2, 4), X(1, 1, 2, 4), X(1, 1, 2, 4), fw.tensor([[True, False], [False, False]])
scaled_dot_product_attention | X(2, 4, 3, 4), X(2, 2, 5, 4), X(2, 2, 5, 4), X(4, 3, 5), enable_gqa=True
scaled_dot_product_attention | X(12, 3, 4), X(2, 5, 4), X(3, 5, 4), is_causal=True, enable_gqa=True
scaled_dot_product_attention | X(1, 2, 3, 4), X(1, 2, 5, 4), X(1, 2, 5, 4), ~M(3, 5), 1e-12
scaled_dot_product_attention | X(1, 2, 3, 4), X(1, 2, 5, 4), X(1, 2, 5, 4), None, 1e-12, True
""")

# The call, with a shape for each tensor, and what the error must say. The kind of error is PyTorch's.
FAULTS = table("""
F.linear(X(2, 3), X(4, 5)) | linear: .*[2, 3].*[4, 5]
F.linear(X(2, 3), X(4, 3).double()) | linear: .*float32, float64
F.linear([1.0], X(4, 1)) | linear: expected a tensor, got list
F.conv2d(X(1, 3, 5, 5), X(4, 2, 3, 3)) | conv2d: .*needs 2 input channels, got 3
F.conv2d(X(1, 2, 2, 2), X(4, 2, 3, 3)) | conv2d: a kernel of [3, 3]
F.conv2d(X(5, 5), X(4, 2, 3, 3)) | conv2d: expected a 3D .* got [5, 5]
F.conv1d(X(1, 2, 5), X(4, 2, 3), X(3)) | conv1d: expected a bias of [4]
F.conv1d(X(1, 2, 5), X(4, 2, 3), stride=0) | conv1d: stride
F.conv1d(X(1, 2, 5), X(4, 2, 3), stride=1.5) | conv1d: stride
F.conv1d(X(1, 2, 5), X(4, 2, 3), stride=2, padding='same') | conv1d: padding='same'
F.conv_transpose1d(X(1, 2, 5), X(2, 2, 3), output_padding=1) | conv_transpose1d: output_padding
F.max_pool2d(X(1, 2, 4, 4), 2, padding=2) | max_pool2d: padding
F.max_pool2d(X(1, 2, 1, 1), 2) | max_pool2d: a kernel
F.avg_pool2d(X(1, 2, 4, 4), (2, 2, 2)) | avg_pool2d: kernel_size
F.layer_norm(X(2, 3), (4,)) | layer_norm: .*[4].*[2, 3]
F.layer_norm(X(2, 3), (3,), X(3).double()) | layer_norm: expected weight to be float32[3]
F.group_norm(X(2, 5, 3), 2) | group_norm: .*2 groups
F.batch_norm(X(2, 3), None, None) | batch_norm: running_mean
BatchNorm2d(3)(X(2, 3)) | BatchNorm2d: expected 4D input
BatchNorm1d(4)(X(2, 3)) | batch_norm: expected running_mean to be float32[3]
InstanceNorm1d(3)(X(2, 3, 1)) | instance_norm: expected more than 1
F.embedding(fw.tensor([5]), X(5, 2)) | embedding: index 5 is out of range
F.embedding(fw.tensor([-1]), X(5, 2)) | embedding: index -1 is out of range
F.embedding(X(2), X(5, 2)) | embedding: .*float32 indices
F.one_hot(fw.tensor([3]), 3) | one_hot: index 3
F.cross_entropy(X(2, 3), fw.tensor([0, 3])) | cross_entropy: index 3 is out of range
F.cross_entropy(X(2, 3), I(3, 4)) | cross_entropy: expected a target of [2]
F.cross_entropy(X(2, 3), I(3, 2, 1)) | cross_entropy: expected a target of [2]
F.cross_entropy(X(2, 3), X(2)) | cross_entropy: expected int64
F.cross_entropy(X(2, 3), I(3, 2), W(2)) | cross_entropy: expected a weight of float32[3]
F.cross_entropy(X(2, 3), I(3, 2), reduction='avg') | cross_entropy: reduction .*'avg'
F.nll_loss(X(2, 3), fw.tensor([0, -1])) | nll_loss: index -1
F.binary_cross_entropy(V([1.5]), V([1])) | binary_cross_entropy: .*between 0 and 1
F.binary_cross_entropy_with_logits(X(2, 1), X(2)) | with_logits: the target's size [2]
F.mse_loss(X(2, 3), X(4)) | mse_loss: .*do not broadcast
F.pairwise_distance(X(2, 3), X(2, 4)) | pairwise_distance: .*[2, 3] and [2, 4]
F.gaussian_nll_loss(X(1), X(1), V([-1])) | gaussian_nll_loss: var has negative
F.hardtanh(I(9, 2).byte()) | hardtanh: .*uint8
F.pad(I(9, 2), (1, 1), value=-inf) | pad: .*-inf
F.conv1d(X(1, 2, 5), X(4, 2, 3), groups=1.0) | conv1d: groups must be an int
F.binary_cross_entropy_with_logits(X(2), X(2), pos_weight=2.0) | with_logits: expected a tensor, got float
F.max_pool1d(X(1, 0, 4), 2) | max_pool1d: expected at least one channel
F.adaptive_avg_pool2d(X(4, 4), (2, 2)) | adaptive_avg_pool2d: expected a 3D
F.gelu(X(2), approximate='fast') | gelu: approximate
F.gelu(I(2, 2)) | gelu: .*int64
F.relu(X(2), inplace=True) | relu: a leaf
F.dropout(X(2), 1.5) | dropout: .*1.5
F.pad(X(1, 2, 3), (3, 0), 'reflect') | pad: cannot pad axis 2
F.pad(X(3), (1, 1, 1, 1)) | pad: expected pairs
F.interpolate(X(1, 2, 3), 4, mode='bilinear') | interpolate: bilinear mode
F.interpolate(X(1, 2, 3), 4, 2.0) | interpolate: give either
F.scaled_dot_product_attention(X(2, 3, 4), X(2, 3, 5), X(2, 3, 4)) | attention: .*[2, 3, 5]
F.scaled_dot_product_attention(X(4, 3, 4), X(2, 3, 4), X(2, 3, 4)) | attention: .*broadcast
F.scaled_dot_product_attention(X(3, 4), X(3, 4), X(3, 4), M(2, 3)) | attention: an attn_mask of [2, 3]
MultiheadAttention(4, 2)(*[X(3, 2, 4)] * 3, attn_mask=M(2, 3)) | MultiheadAttention: expected attn_mask of [3, 3]
MultiheadAttention(5, 2) | MultiheadAttention: embed_dim 5
LSTM(3, 4)(X(2, 2, 5)) | LSTM: expected input_size 3
GRU(3, 4)(X(2, 2, 3), X(1, 3, 4)) | GRU: expected a hidden state of [1, 2, 4]
GRU(3, 4, proj_size=2) | GRU: proj_size
Conv2d(3, 4, 3, groups=2) | Conv2d: .*groups
Dropout(-0.1) | Dropout: .*-0.1
Module()(X(1)) | Module: .*"forward"
""")


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_values_and_gradients(jit, name, arguments):
    assert_alike(run_function(anfold, name, arguments, jit), run_function(torch, name, arguments))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("code", "message"), FAULTS)
def test_bad_input(jit, code, message):
    with pytest.raises(Exception) as theirs:
        Maker(torch)(code)
    with pytest.raises(theirs.type, match=message.replace("[", r"\[")):
        jit(lambda: Maker(anfold)(code))()


@pytest.mark.parametrize("code", ["F.embedding(I(2, 2), X(2, 2), sparse=True)", "Embedding(2, 2, sparse=True)"])
def test_unsupported_arguments_are_named(code):
    with pytest.raises(NotImplementedError, match="sparse"):
        Maker(anfold)(code)


def test_broadcasting_in_a_regression_loss_warns():
    with pytest.warns(UserWarning, match=r"\[4, 1\].*\[4\]"):
        F.mse_loss(anfold.ones(4, 1), anfold.ones(4))


@pytest.mark.parametrize(
    "code",
    table("""
    F.elu(x) + F.softplus(x) + F.mish(x) + F.logsigmoid(x)
    F.rms_norm(x, (4,)) + F.group_norm(x, 1) + F.instance_norm(x)
    F.avg_pool1d(F.pad(F.pad(x, (1, -1)), (2, 2), 'reflect'), 3, 2, 1, True, False)
    F.cross_entropy(x, I(3, 2, 4), W(3), label_smoothing=0.2) + F.binary_cross_entropy(x.sigmoid(), P(2, 3, 4))
    """),
)
def test_second_derivatives(code):
    found = []
    for fw in (anfold, torch):
        maker = Maker(fw, "float64")
        x = maker("X(2, 3, 4)")
        (slope,) = fw.autograd.grad(eval(code, maker.names() | {"x": x}).sin().sum(), x, create_graph=True)
        found.append([slope, *fw.autograd.grad(slope.sin().sum(), x)])
    assert_alike(*found, 1e-8)


def test_dropout_scales_what_it_keeps_and_backward_uses_the_same_mask(jit):
    anfold.manual_seed(0)
    x = anfold.ones(4000, requires_grad=True)
    y = jit(F.dropout)(x, 0.2)
    y.sum().backward()
    assert set(y.tolist()) == {0, 1.25} and y.mean().item() == pytest.approx(1, abs=0.03)
    assert x.grad.tolist() == y.tolist()


def test_dropout_keeps_one_byte_for_each_element():
    x = anfold.ones(10_000, requires_grad=True)
    before = anfold.memory_allocated()
    total = F.dropout(x).sum()
    assert total.requires_grad and anfold.memory_allocated() - before < 20_000


def test_channel_dropout_drops_whole_channels():
    anfold.manual_seed(0)
    y = F.dropout2d(anfold.ones(4, 8, 2, 3)).numpy()
    assert (y == y[:, :, :1, :1]).all() and set(np.unique(y)) == {0, 2} and (y[0] != y[1]).any()


def test_alpha_dropout_keeps_mean_and_variance():
    anfold.manual_seed(0)
    y = F.alpha_dropout(anfold.randn(20_000), 0.3, True).numpy()
    assert abs(y.mean()) < 0.03 and abs(y.std() - 1) < 0.03


def test_attention_dropout_drops_weights():
    anfold.manual_seed(0)
    weights = F.scaled_dot_product_attention(anfold.zeros(50, 2), anfold.zeros(4, 2), anfold.eye(4), dropout_p=0.5)
    assert set(weights.flatten().tolist()) == {0, 0.5}


def test_hard_gumbel_samples_follow_the_softmax():
    anfold.manual_seed(0)
    samples = F.gumbel_softmax(anfold.tensor([0.2, 0.8]).log().expand(4000, 2), hard=True)
    assert set(samples.flatten().tolist()) == {0, 1}
    np.testing.assert_allclose(samples.mean(0).tolist(), [0.2, 0.8], atol=0.03)


def test_a_refused_batch_changes_no_buffer(jit):
    norm = nn.BatchNorm1d(3)
    for batch in (anfold.ones(1, 3), anfold.ones(2, 4), anfold.ones(2, 3).double()):
        with pytest.raises((ValueError, RuntimeError), match="batch_norm"):
            jit(norm)(batch)
    assert [x.tolist() for x in norm.buffers()] == [[0] * 3, [1] * 3, 0]


def test_cumulative_statistics_average_all_batches(jit):
    norm = nn.BatchNorm1d(1, momentum=None)
    step = jit(norm)
    for centre in (1.0, 2.0, 6.0):
        step(anfold.tensor([[centre - 1], [centre + 1]]))
    np.testing.assert_allclose([x.item() for x in norm.buffers()], [3, 2, 3], rtol=1e-6)


@pytest.mark.parametrize(
    "code",
    table("""
    Sequential(Conv2d(4, 4, 3), BatchNorm2d(4).eval(), AvgPool2d(3, 2, 1, True), AdaptiveAvgPool2d(1))
    Sequential(ZeroPad2d(1), ReflectionPad2d(1), Upsample(scale_factor=2, mode='bilinear'))
    """),
)
def test_frozen_linear_layers_keep_nothing_of_the_inputs_size(code):
    layer, x = Maker(anfold)(code).requires_grad_(False), anfold.ones(8, 4, 16, 16, requires_grad=True)
    before = anfold.memory_allocated()
    total = layer(x * 2).sum()
    assert total.requires_grad and anfold.memory_allocated() - before < x.nbytes / 8


def test_a_new_batch_size_needs_no_new_gradient_rule():
    model = Maker(anfold)("""Sequential(
        ZeroPad1d(1), ReplicationPad1d(1), Conv1d(2, 4, 3), BatchNorm1d(4), ELU(), Dropout(), AvgPool1d(3, 2, 1, True),
        GroupNorm(2, 4), Upsample(5, mode='linear'), AdaptiveMaxPool1d(3), RMSNorm(3), Flatten(), GRUCell(12, 3)
    )""")

    def misses_after(batch):
        logits = model(anfold.ones(batch, 2, 6, requires_grad=True))
        (F.cross_entropy(logits, anfold.arange(batch) % 3) + F.mse_loss(logits, logits.detach())).backward()
        return anfold.stats()["bprop_misses"]

    assert misses_after(5) == misses_after(7)

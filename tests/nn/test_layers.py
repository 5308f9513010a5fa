"""Every layer against PyTorch's. X is a normal input, P one in (0, 1), I indices, S signs, M a mask, W weights."""

import inspect

import numpy as np
import pytest
import torch
from fuzz.tuning import tuned
from nn.oracle import Maker, assert_alike, layer_pair, run_layer, table

import anfold

LAYERS = table("""
Identity(7, unused=1) | X(3)
Linear(4, 3) | X(2, 5, 4)
Linear(4, 3, bias=False) | X(4)
Bilinear(3, 4, 2) | X(5, 3), X(5, 4)
Embedding(5, 3, padding_idx=-1) | I(5, 4, 3)
Embedding(5, 3, max_norm=0.7, scale_grad_by_freq=True) | I(5, 9)
Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2) | X(2, 4, 9)
Conv1d(2, 3, 4, padding='same', padding_mode='circular') | X(2, 7)
Conv2d(3, 4, (3, 2), padding='same', bias=False) | X(2, 3, 6, 5)
Conv2d(3, 6, 3, 2, 1, groups=3, padding_mode='reflect') | X(2, 3, 6, 5)
Conv3d(2, 3, 2, padding=(0, 1, 0)) | X(1, 2, 3, 3, 4)
ConvTranspose1d(2, 3, 3, stride=1, output_padding=1, dilation=2) | X(2, 2, 4)
ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2) | X(2, 4, 3, 4)
ConvTranspose2d(2, 2, 3, stride=(3, 2), dilation=2) | X(2, 3, 3), output_size=(12, 9)
ConvTranspose3d(2, 1, 2) | X(1, 2, 2, 2, 2)
MaxPool1d(3, 2, dilation=2, return_indices=True) | X(2, 11)
MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True) | X(2, 3, 6, 5)
MaxPool3d(2) | X(1, 2, 4, 4, 5)
AvgPool1d((3,), (2,), (1,), count_include_pad=False) | X(2, 3, 8)
AvgPool2d(3, 2, 1, ceil_mode=True) | X(2, 3, 6, 5)
AvgPool3d(2, divisor_override=3) | X(2, 4, 4, 5)
AdaptiveAvgPool1d(7) | X(2, 3, 5)
AdaptiveAvgPool2d(1) | X(2, 3, 6, 5)
AdaptiveAvgPool2d((3, None)) | X(3, 6, 5)
AdaptiveAvgPool2d((4, 7)) | X(2, 3, 9, 5)
AdaptiveAvgPool3d(2) | X(1, 2, 3, 4, 5)
AdaptiveMaxPool1d(2) | X(2, 3, 6)
AdaptiveMaxPool2d((4, 3), return_indices=True) | X(2, 3, 6, 5)
AdaptiveMaxPool3d(1) | X(2, 3, 2, 2)
BatchNorm1d(3) | X(5, 3)
BatchNorm1d(3, momentum=None, affine=False) | X(2, 3, 4)
BatchNorm2d(3, momentum=0.3) | X(2, 3, 6, 5)
BatchNorm2d(3).eval() | X(2, 3, 6, 5)
BatchNorm2d(3) | X(0, 3, 2, 2)
BatchNorm3d(2, track_running_stats=False, bias=False).eval() | X(2, 2, 1, 2, 3)
InstanceNorm1d(3) | X(3, 5)
InstanceNorm2d(3, affine=True, track_running_stats=True) | X(2, 3, 6, 5)
InstanceNorm2d(3, affine=True, track_running_stats=True) | X(4, 3, 40, 32)
InstanceNorm3d(2, track_running_stats=True).eval() | X(2, 2, 1, 2, 3)
GroupNorm(2, 6) | X(2, 6, 3, 2)
GroupNorm(1, 6, affine=False) | X(2, 6)
LayerNorm(4) | X(2, 5, 4)
LayerNorm([5, 4], eps=0.1, bias=False) | X(2, 5, 4)
RMSNorm(4) | X(2, 5, 4)
RMSNorm((5, 4), 0.1, False) | X(2, 5, 4)
LocalResponseNorm(4, 0.5) | X(2, 5, 3)
PReLU(3) | X(2, 3, 4)
GLU() | X(2, 6)
Softmax(1) | X(2, 3, 4)
Softmin(0) | X(2, 3)
LogSoftmax(-1) | X(2, 3)
Dropout(0.3).eval() | X(4)
Dropout1d(0.0) | X(2, 4)
Dropout2d(1.0) | X(2, 3, 2, 2)
Dropout3d().eval() | X(2, 3, 2, 2)
AlphaDropout().eval() | X(4)
Flatten() | X(2, 3, 4)
Unflatten(1, (2, 3)) | X(2, 6)
PixelShuffle(2) | X(2, 8, 2, 3)
PixelUnshuffle(2) | X(2, 4, 6)
Unfold((3, 2), 1, 1, 2) | X(2, 3, 6, 5)
Fold((4, 5), 2, padding=(1, 0)) | X(2, 8, 20)
Upsample(scale_factor=1.7, mode='bilinear') | X(2, 3, 6, 5)
Upsample((4, 7), mode='bicubic', align_corners=True) | X(2, 3, 6, 5)
UpsamplingNearest2d(scale_factor=2) | X(2, 3, 6, 5)
UpsamplingBilinear2d((1, 7)) | X(2, 3, 6, 5)
ConstantPad2d((1, -1, 0, 2), 1.5) | X(2, 3, 4)
ZeroPad1d(2) | X(2, 3)
ReflectionPad2d((2, 1, 0, 2)) | X(2, 3, 4)
ReplicationPad3d((1, 2, 0, 1, 3, 0)) | X(1, 2, 2, 3)
CircularPad1d((3, -1)) | X(1, 2, 5)
MSELoss() | X(4, 3), X(4, 3)
L1Loss(reduction='sum') | X(4, 3), X(4, 3)
SmoothL1Loss(beta=0.5) | X(4, 3), X(4, 3)
HuberLoss('none', 0.7) | X(4, 3), X(4, 3)
KLDivLoss(reduction='batchmean') | X(4, 3), P(4, 3)
BCELoss(W(3)) | P(4, 3), P(4, 3)
BCEWithLogitsLoss(W(4, 1), pos_weight=W(3)) | X(4, 3), P(4, 3)
NLLLoss(W(3), ignore_index=1) | X(6, 3), I(3, 6)
CrossEntropyLoss() | X(6, 3), I(3, 6)
CrossEntropyLoss(W(3), ignore_index=0, label_smoothing=0.2) | X(2, 3, 4), I(3, 2, 4)
CrossEntropyLoss(W(3), reduction='none', label_smoothing=0.2) | X(6, 3), P(6, 3)
PoissonNLLLoss(full=True) | X(6), V([0, 1, 2, 3, 4, 5], False)
GaussianNLLLoss(full=True, eps=0.3) | X(4, 3), X(4, 3), P(4)
SoftMarginLoss() | X(4, 3), S(4, 3)
HingeEmbeddingLoss(0.5) | X(4, 3), S(4, 3)
CosineEmbeddingLoss(0.1) | X(6, 3), X(6, 3), S(6)
MarginRankingLoss(0.3) | X(6), X(6), S(6)
TripletMarginLoss(swap=True) | X(6, 3), X(6, 3), X(6, 3)
CosineSimilarity() | X(6, 3), X(1, 3)
PairwiseDistance(3) | X(6, 3), X(6, 3)
RNNCell(3, 4, nonlinearity='relu') | X(3)
GRUCell(3, 4, bias=False) | X(2, 3), X(2, 4)
LSTMCell(3, 4) | X(2, 3), (X(2, 4), X(2, 4))
RNN(3, 4, 2, 'relu', batch_first=True) | X(2, 3, 3)
GRU(3, 4, bidirectional=True) | X(3, 3), X(2, 4)
LSTM(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True).eval() | X(2, 2, 3)
LSTM(3, 4, bias=False, proj_size=2) | X(3, 2, 3), (X(1, 2, 2), X(1, 2, 4))
MultiheadAttention(4, 2) | *[X(3, 2, 4)] * 3, attn_mask=M(3, 3), key_padding_mask=M(2, 3)
MultiheadAttention(4, 2, kdim=3, vdim=5, batch_first=True) | X(2, 3, 4), X(2, 5, 3), X(2, 5, 5), None, False, X(4, 3, 5)
MultiheadAttention(4, 2, 0, False, True, True) | X(3, 4), X(2, 4), X(2, 4), M(2), average_attn_weights=False
TransformerEncoderLayer(4, 2, 6, 0.0, 'gelu', norm_first=True) | X(3, 2, 4), fw.ones(3, 3).triu(1).bool(), None, True
TransformerEncoder(TransformerEncoderLayer(4, 2, 6, batch_first=True), 2).eval() | X(2, 3, 4), None, M(2, 3)
Transformer(4, 2, 1, 1, 6, 0.0) | X(3, 2, 4), X(3, 2, 4), tgt_mask=Transformer.generate_square_subsequent_mask(3)
Sequential(Linear(4, 3), ReLU(inplace=True), Sequential(Tanh(), Linear(3, 2))) | X(5, 4)
""")
ACTIVATIONS = table("""
ReLU()
ReLU6()
LeakyReLU(0.2)
ELU(0.5)
CELU(0.5)
SELU()
GELU()
GELU('tanh')
SiLU()
Mish()
Sigmoid()
LogSigmoid()
Tanh()
Tanhshrink()
Softsign()
Softplus(2.0, 5.0)
Hardtanh(-0.5, 3.0)
Hardsigmoid()
Hardswish()
Hardshrink()
Softshrink()
Threshold(0.5, -2.0)
""")
LAYERS += [(layer, "V([-200, -3, -1, -0.5, -0.0, 0, 0.25, 0.5, 2, 3, 6, 200])") for layer in ACTIVATIONS]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize(("code", "arguments"), LAYERS)
def test_values_gradients_and_buffers(jit, code, arguments):
    ours, theirs = layer_pair(code)
    assert_alike(run_layer(anfold, ours, arguments, jit), run_layer(torch, theirs, arguments))


@pytest.mark.parametrize(("code", "arguments"), LAYERS)
def test_on_the_paths_of_large_tensors(code, arguments):
    ours, theirs = layer_pair(code, "float64")  # for which the other tests have left no programs
    with tuned(2):
        found = run_layer(anfold, ours, arguments, anfold.jit, dtype="float64")
    assert_alike(found, run_layer(torch, theirs, arguments, dtype="float64"))


@pytest.mark.parametrize("code", [code for code, _ in LAYERS])
def test_keys_and_printed_form(code):
    ours, theirs = (Maker(fw)(code) for fw in (anfold, torch))
    assert repr(ours) == repr(theirs).replace("NonDynamicallyQuantizable", "")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("code", ACTIVATIONS)
def test_activations_keep_nan(code):
    assert np.isnan(Maker(anfold)(f"{code}(V([nan]))").item())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("bfloat16", 6e-2)])
@pytest.mark.parametrize(
    ("code", "arguments"),
    table("""
    Sequential(Conv2d(2, 4, 3), BatchNorm2d(4), ELU(), AvgPool2d(2), GroupNorm(2, 4)) | X(2, 2, 6, 6)
    Sequential(Linear(4, 6), LayerNorm(6), RMSNorm(6), Upsample(4, mode='linear')) | X(2, 3, 4)
    GRU(3, 4) | X(2, 2, 3)
    CrossEntropyLoss(label_smoothing=0.1) | X(6, 3), I(3, 6)
    """),
)
def test_other_dtypes(code, arguments, dtype, tolerance):
    ours, theirs = layer_pair(code, dtype)
    found = [run_layer(fw, layer, arguments, dtype=dtype) for fw, layer in ((anfold, ours), (torch, theirs))]
    count = len(found[0]) if dtype == "float64" else 1  # PyTorch's half-precision gradients are too rough to compare
    assert_alike(found[0][:count], found[1][:count], tolerance)
    expected = [str(x.dtype).removeprefix("torch.") for x in found[1]]
    if "BatchNorm" in code and dtype == "bfloat16":
        expected[-3:-1] = ["float32"] * 2  # our running statistics
    assert [x.dtype.name for x in found[0]] == expected


@pytest.mark.parametrize(
    "code",
    table("""
    Linear(50, 1000)
    Bilinear(20, 3, 1000)
    Conv2d(8, 1000, 3, groups=2)
    ConvTranspose1d(6, 1000, 3)
    Embedding(100, 50, padding_idx=3)
    BatchNorm1d(5)
    LayerNorm(5)
    PReLU(5)
    LSTM(3, 250, bidirectional=True, proj_size=4)
    GRUCell(3, 330)
    MultiheadAttention(1000, 2, add_bias_kv=True, kdim=3)
    """),
)
def test_first_weights_are_distributed_as_in_pytorch(code):
    anfold.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (Maker(fw)(code).state_dict() for fw in (anfold, torch))
    for key, want in theirs.items():
        levels = [np.quantile(x.numpy(), [0.05, 0.3, 0.5, 0.7, 0.95]) for x in (ours[key], want)]
        np.testing.assert_allclose(*levels, atol=0.25 * want.numpy().std(), err_msg=key)


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, getattr(p.default, "__name__", p.default)) for p in found if p.name != "self"]


def test_signatures_are_pytorchs():
    """Where PyTorch's takes `*args`, there is nothing to compare."""
    different = set()
    for ours, theirs in (
        (anfold.nn, torch.nn),
        (anfold.nn.functional, torch.nn.functional),
        (anfold.nn.init, torch.nn.init),
    ):
        for name, member in vars(ours).items():
            if name.startswith("_") or not callable(member) or not member.__module__.startswith("anfold.nn"):
                continue
            pairs = [(member, getattr(theirs, name))]
            if isinstance(member, type):
                pairs = [[getattr(cls, method, None) for cls in pairs[0]] for method in ("__init__", "forward")]
            for got, want in pairs:
                known = inspect.isfunction(want) and "args" not in inspect.signature(want).parameters
                if known and got is not anfold.nn.Module.forward and parameters_of(got) != parameters_of(want):
                    different.add(name)
    assert different == {"AvgPool1d", "Hardtanh", "RNNBase", "normalize"}

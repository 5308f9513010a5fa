import pytest
import torch

import anfold
from anfold.utils.checkpoint import checkpoint

# `x` is float32 and `h` has the autocast dtype.
CALLS = """x@x; x@h; x.mm(x); x.double()@x.double(); x@x[0]; x[0]@x[0]; x[None].bmm(h[None]); x.addmm(x,h); x+h;
    fw.einsum('ij,jk',x,h); F.linear(x,h,x[0]); F.conv1d(x[None],h[:,:,None]); F.conv2d(x[None,None],x[None,None]);
    F.scaled_dot_product_attention(x[None],x[None],h[None]); F.prelu(x,h[0]); h.softmax(0); h.exp(); h.prod();
    F.cross_entropy(h,fw.arange(4)); F.mse_loss(h,x); F.l1_loss(h,h); F.binary_cross_entropy_with_logits(h,h);
    F.layer_norm(h,(4,),x[0],x[1]); F.batch_norm(h,x[0].clone(),x[1].abs(),x[2],x[3],True); F.gelu(h); fw.cat([x,h]);
    F.group_norm(h,2,x[0],x[1]); h.prod(dtype=h.dtype); fw.mm(x,x,out=x.clone()); x.clone().addmm_(x,x);
    fw.tensordot(x,x,1); h.trace(); h.sum(); fw.nn.LSTMCell(4,4)(x)[0]*0; fw.nn.TransformerEncoderLayer(4,2,8)(x)*0"""


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_dtypes_and_values_are_pytorchs(name, jit):
    calls, data = [call.strip() for call in CALLS.split(";")], torch.linspace(-1, 2, 16).view(4, 4).sin().numpy()
    calls = [call for call in calls if "fw.nn." not in call or jit is not anfold.jit]

    def run(fw, x):
        names = dict(fw=fw, F=fw.nn.functional, x=x, h=x.to(getattr(fw, name)))
        with fw.autocast("cpu", getattr(fw, name)):
            return [eval(call, names) for call in calls]

    for call, found, wanted in zip(calls, jit(run)(anfold, anfold.tensor(data)), run(torch, torch.tensor(data))):
        assert str(found.dtype).split(".")[1] == str(wanted.dtype).split(".")[1], call
        torch.testing.assert_close(torch.tensor(found.tolist()), wanted.float(), atol=3e-2, rtol=3e-2, msg=call)


def test_nesting_and_decorating():
    x = anfold.ones(2, 2)
    product = anfold.autocast("cpu")(lambda: x @ x)
    with anfold.autocast("cpu", anfold.float16):
        with anfold.autocast("cpu", enabled=False):
            assert (x @ x).dtype is anfold.float32 and not anfold.is_autocast_enabled("cpu")
        assert (x @ x).dtype is anfold.get_autocast_dtype("cpu") is anfold.float16
    assert (product().dtype, (x @ x).dtype) == (anfold.bfloat16, anfold.float32)
    with pytest.warns(UserWarning, match="only bfloat16 and float16"), anfold.autocast("cpu", anfold.float64):
        assert (x @ x).dtype is anfold.float32
    with pytest.raises(RuntimeError, match="'cpu' or 'cuda'"):
        anfold.autocast("gpu")


def test_jit_guards_the_mode():
    x, product = anfold.ones(2, 2), anfold.jit(lambda x: x @ x)
    for dtype in (anfold.bfloat16, anfold.float32, anfold.float16, anfold.bfloat16):
        with anfold.autocast("cpu", dtype, enabled=dtype is not anfold.float32):
            assert product(x).dtype is dtype


def test_backward_and_checkpoint_give_float32_gradients(jit):
    layer, x = anfold.nn.Linear(4, 4), anfold.randn(3, 4)

    def gradient(forward):
        with anfold.autocast("cpu"):
            y = forward(x)
        return anfold.autograd.grad(y.float().square().sum(), layer.weight)[0]

    plain, again = jit(lambda: (gradient(layer), gradient(lambda x: checkpoint(layer, x))))()
    assert plain.dtype is anfold.float32 and anfold.equal(plain, again)


@pytest.mark.parametrize(("cast", "wanted"), [(None, anfold.bfloat16), (anfold.float32, anfold.float32)])
def test_custom_functions(cast, wanted):
    seen = []

    class Square(anfold.autograd.Function):
        @staticmethod
        @anfold.amp.custom_fwd(device_type="cpu", cast_inputs=cast)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @anfold.amp.custom_bwd(device_type="cpu")
        def backward(ctx, dout):
            seen.append((dout.float() @ dout.float()).dtype)
            return dout

    with anfold.autocast("cpu"):
        y = Square.apply(anfold.ones(2, 2, dtype=anfold.bfloat16, requires_grad=True))
    y.sum().backward()
    assert [y.dtype, *seen] == [wanted, wanted]

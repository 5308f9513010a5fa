"""The steps of workloads.py as a JAX user would write them: pure functions of a name-to-array dict."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def linear(p, name, x):
    y = x @ p[f"{name}.weight"].astype(x.dtype).T
    return y + p[f"{name}.bias"].astype(x.dtype) if f"{name}.bias" in p else y


def normalize(p, name, x, axes=-1):
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(axes, keepdims=True)
    scaled = centred * jax.lax.rsqrt(wide.var(axes, keepdims=True) + 1e-5)
    return (scaled * p[f"{name}.weight"] + p[f"{name}.bias"]).astype(x.dtype)


def cross_entropy(logits, y):
    logits = logits.astype(jnp.float32)
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, y[..., None], -1)[..., 0]).mean()


def mlp(p, x, y, **_):
    return cross_entropy(linear(p, "4", jax.nn.relu(linear(p, "2", jax.nn.relu(linear(p, "0", x))))), y)


def resnet(p, x, y, dtype, widths, blocks, **_):
    def conv_bn(name, x, stride):
        w = p[f"{name}.0.weight"].astype(dtype)
        pad = [(w.shape[-1] // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(
            x, w.transpose(2, 3, 1, 0), (stride,) * 2, pad, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return normalize(p, f"{name}.1", x, (0, 1, 2))

    x = jax.nn.relu(conv_bn("0", x.transpose(0, 2, 3, 1).astype(dtype), 1))
    end = 2 + len(widths) * blocks
    for i in range(2, end):
        stride = 2 if f"{i}.skip.0.weight" in p else 1
        skip = conv_bn(f"{i}.skip", x, 2) if stride == 2 else x
        x = jax.nn.relu(conv_bn(f"{i}.second", jax.nn.relu(conv_bn(f"{i}.first", x, stride)), 1) + skip)
    return cross_entropy(linear(p, str(end + 2), x.mean((1, 2))), y)


def gpt(p, ids, y, dtype, heads, layers, **_):
    kernel = "cudnn" if dtype == jnp.bfloat16 else None
    x = p["token.weight"][ids] + p["place.weight"]
    for block in (f"blocks.{i}" for i in range(layers)):
        parts = jnp.split(linear(p, f"{block}.qkv", normalize(p, f"{block}.norm1", x).astype(dtype)), 3, -1)
        q, k, v = (part.reshape(*ids.shape, heads, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x = x + linear(p, f"{block}.out", mixed.reshape(x.shape))
        x = x + linear(
            p, f"{block}.down", jax.nn.gelu(linear(p, f"{block}.up", normalize(p, f"{block}.norm2", x).astype(dtype)))
        )
    return cross_entropy(linear(p, "head", normalize(p, "norm", x).astype(dtype)), y)


def gnn(p, x, source, target, weight, y, **_):
    for layer in "01":
        h = linear(p, layer, x)
        x = jax.nn.relu(h.at[target].add(h[source] * weight[:, None]))
    return cross_entropy(linear(p, "2", x), y)


def lstm(p, x, y, batch, width, **_):
    def cell(state, step):
        h, c = state
        i, f, g, o = jnp.split(step + linear(p, "1", h), 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(normalize(p, "2", c)), c), None

    (h, _), _ = jax.lax.scan(cell, (jnp.zeros((batch, width)),) * 2, linear(p, "0", x))
    return cross_entropy(linear(p, "3", h), y)


def pinn(p, where, **_):
    def net(x):
        for layer in "0246":
            x = jnp.tanh(linear(p, layer, x))
        return linear(p, "8", x)[:, 0]

    slope = jax.grad(lambda x: net(x).sum())
    du, u_xx = slope(where), jax.grad(lambda x: slope(x)[:, 0].sum())(where)[:, 0]
    return ((du[:, 1] + net(where) * du[:, 0] - 0.01 / math.pi * u_xx) ** 2).mean()


def make_step(name, weights, sizes, half):
    """A jitted AdamW step with PyTorch's default settings; parameters and moments are donated."""
    loss_of = globals()[name]
    dtype = jnp.bfloat16 if half else jnp.float32

    def update(state, data):
        p, m, v, t = state
        loss, g = jax.value_and_grad(lambda p: loss_of(p, *data, dtype=dtype, **sizes))(p)
        m = {k: 0.9 * m[k] + 0.1 * g[k] for k in p}
        v = {k: 0.999 * v[k] + 0.001 * g[k] ** 2 for k in p}
        p = {k: p[k] * (1 - 1e-5) - 1e-3 * m[k] / (1 - 0.9**t) / (jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8) for k in p}
        return (p, m, v, t + 1), loss

    update = jax.jit(update, donate_argnums=0)
    params = {k: jnp.array(w) for k, w in weights.items()}
    state = (params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params), jnp.float32(1))

    def step(*data):
        nonlocal state
        state, loss = update(state, data)
        return loss

    def first_gradients():
        return (np.asarray(m) / 0.1 for m in state[1].values())

    return step, first_gradients

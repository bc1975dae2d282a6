"""Small layers and models that the tests share. Time is axis 0, and no bias is zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def conv(x, taps=3, padding=(1, 1), stride=1, dilation=1, spread=1, groups=1, out=None, seed=0):
    width = x.shape[1]
    w = normal(taps, width // groups, out or width, seed=seed) / np.float32(np.sqrt(taps * width))
    y = lax.conv_general_dilated(
        x[None], w, (stride,), [padding], (spread,), (dilation,), ("NWC", "WIO", "NWC"), groups
    )
    return y[0] + normal(out or width, seed=seed + 1)[None]


def dense(x, out=None, seed=0):
    out = out or x.shape[-1]
    return x @ (normal(x.shape[-1], out, seed=seed) / 2) + normal(1, out, seed=seed)


def rnn(x, seed=0):
    w, first = normal(x.shape[1], x.shape[1], seed=seed) / 3, normal(x.shape[1], seed=seed)
    return lax.scan(lambda h, frame: (jnp.tanh(h @ w + frame),) * 2, first, x)[1]


def positions(x):
    t = jnp.arange(x.shape[0])
    return t[:, None], t[None, :]


def attend(x, mask, fill=-jnp.inf, bias=0.0):
    scores = dense(x, seed=1) @ dense(x, seed=2).T / 2 + bias
    return jax.nn.softmax(jnp.where(mask, scores, fill)) @ dense(x, seed=3)


def windowed(x, back=5, ahead=0, fill=-jnp.inf):
    i, j = positions(x)
    return attend(x, (j >= i - back) & (j <= i + ahead), fill)


def convolutional(x):
    return conv(jnp.tanh(conv(x, 5, (2, 2))), 4, (2, 1), stride=2, seed=2)


def recurrent(x):
    h = rnn(conv(x))
    return h, h.mean(0)


def attentive(x):
    return x + windowed(conv(x), 5, 1)


def state_elements(model):
    return sum(x.size for x in jax.tree.leaves(model.init().buffers))


def run(stream, x, size):
    return np.concatenate([*(stream.push(x[t : t + size]) for t in range(0, len(x), size)), stream.close()])

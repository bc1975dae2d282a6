"""Seeded arrays and small layers that the models in this folder share."""

import jax
import jax.numpy as jnp
import numpy as np


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def weight(*shape, seed=0):
    return jnp.asarray(noise(*shape, seed=seed + 100) * 0.5)


def tokens(count, *shape):
    return np.random.default_rng([count, *shape]).integers(count, size=shape).astype(np.int32)


def qkv(x):
    width = x.shape[-1]
    return [x @ weight(width, width, seed=k) + weight(width, seed=k) for k in range(3)]


def attend(x, visible, bias=0.0, fill=-1e9):
    q, k, v = qkv(x)
    return jax.nn.softmax(jnp.where(visible, q @ k.T + bias, fill), axis=-1) @ v

"""The names that a drawn program may use, beside the layers and the dtypes."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

inf, nan = math.inf, math.nan


def lag(x, frames=1):
    return jnp.pad(x, [(frames, 0)] + [(0, 0)] * (x.ndim - 1))[: len(x)]


def doublings(v):
    """A loop that ends only if `v` is positive."""
    return lax.while_loop(lambda c: c[0] < 4, lambda c: (2 * c[0], c[1] + 1), (v, jnp.zeros_like(v)))[1]


def on_host(fn, v):
    like = jax.ShapeDtypeStruct(v.shape, v.dtype)
    return jax.pure_callback(lambda v: np.float32(fn(np.asarray(v))), like, v, vmap_method="sequential")


def host_log(v):
    """A callback that raises unless `v` is positive."""
    return on_host(math.log, v)


def checked_root(v):
    return jnp.sqrt(eqx.error_if(v, v <= 0, "not positive"))


def with_jvp(fn, tangent):
    """`fn`, whose derivative is said to be `tangent(x, dx)`."""
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda xs, dxs: (fn(*xs), tangent(*xs, *dxs)))
    return custom


def with_vjp(fn, cotangent):
    """`fn`, whose transposed derivative is said to be `cotangent(x, g)`."""
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (fn(x), x), lambda x, g: (cotangent(x, g),))
    return custom

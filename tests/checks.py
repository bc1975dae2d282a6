"""`assert_streams` without gradients, which double its time. A test that wants them passes `gradients=True`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import pulsify, testing

assert_streams = functools.partial(testing.assert_streams, gradients=False)


def assert_pushes_equal(fn, *xs, pulse=4, tolerance=1e-5, **options):
    """`Stream` against `fn` run eagerly: the cheapest check there is."""
    expected = jax.tree.leaves(fn(*map(jnp.asarray, xs)))
    model = pulsify(fn, pulse, **options).bind(*(x[:64] for x in xs))
    stream = model.stream()
    parts = [stream.push(*(x[:3] for x in xs)), stream.push(*(x[3:] for x in xs)), stream.close()]
    columns = zip(*(jax.tree.leaves(y, is_leaf=lambda v: v is None) for y in (model.out_axes, *parts)))
    for (axis, *ys), wanted in zip(columns, expected, strict=True):
        y, wanted = ys[-1] if axis is None else np.concatenate(ys, axis), np.asarray(wanted)
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
        if jnp.issubdtype(y.dtype, jnp.inexact):
            np.testing.assert_allclose(y.astype(complex), wanted.astype(complex), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(y, wanted)
    return model

"""The ways to run a bound model over a whole input. Time is axis 0 of every input."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _per_output(tree):
    return jax.tree.leaves(tree, is_leaf=lambda y: y is None)


def pushed(model, xs, **options):
    stream = model.stream(**options)
    pieces = [stream.push(*piece) for piece in zip(*(np.split(x, [1, 7, 7, 8, 30]) for x in xs))]
    columns = zip(*map(_per_output, [model.out_axes, *pieces, stream.close()]))
    return [ys[-1] if axis is None else np.concatenate(ys, axis) for axis, *ys in columns]


def stepped(model, pulse, xs, jump=None):
    """The last state and the outputs, by `step` and `end`. `jump` is a step, and the pulses its clock moves on by."""
    length = len(xs[0])
    count, rest = divmod(length, pulse)

    def filled(x):
        filler = np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 111
        return jnp.concatenate([x[count * pulse :], np.full((pulse - rest, *x.shape[1:]), filler).astype(x.dtype)])

    def step(state, inputs):
        skip, chunks = inputs
        return model.step(state._replace(clock=state.clock + skip) if jump else state, *chunks)

    skips = np.zeros(count, np.int32)
    if jump:
        skips[jump[0]] = jump[1]
    chunks = [x[: count * pulse].reshape(count, pulse, *x.shape[1:]) for x in xs]
    state, steps = lax.scan(step, model.init(), (skips, chunks))
    state, tail = model.end(state, *map(filled, xs), length=rest, return_state=True)
    outputs = []
    for axis, delay, size, ys, y in zip(
        *map(_per_output, [model.out_axes, model.delay, model.out_length(length), steps, tail])
    ):
        if axis is not None:
            y = lax.concatenate([lax.collapse(jnp.moveaxis(ys, 0, axis), axis, axis + 2), y], axis)
            y = lax.slice_in_dim(y, delay, delay + size, axis=axis)
        outputs.append(y)
    return state, outputs

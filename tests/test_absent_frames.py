"""Loops and callbacks never run on frames that do not exist. Each loop here would never end on a zero."""

import faulthandler

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal
from jax import lax
from layers import normal

from pulsejax import Flag, pulsify

X = np.abs(normal(13)) + 0.1


@pytest.fixture(autouse=True)
def end_a_hang():
    faulthandler.dump_traceback_later(300, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def grown(v):
    return lax.while_loop(lambda c: c < 1, lambda c: c * 2, v)


wrapped = jax.custom_jvp(grown)
wrapped.defjvp(lambda primals, tangents: (grown(*primals), tangents[0]))


def test_loops_on_edges_in_scans_and_in_branches_that_are_not_taken():
    def fn(x):
        untaken = lax.cond(x[0] < 0, lambda: jnp.pad(jax.vmap(grown)(-x), (1, 0))[:-1] * grown(-x[1]), lambda: x)
        return x * grown(x[6]), untaken, lax.map(wrapped, x[2:])

    assert assert_pushes_equal(fn, X).delay == (4, 0, 2)


def test_a_callback_sees_each_frame_once_and_no_other():
    seen = []

    def record(v):
        seen.append(float(v))
        return np.log(v)

    def fn(x):
        return lax.map(lambda v: jax.pure_callback(record, v, eqx.error_if(v, v <= 0, "not positive")), x[2:])

    stream = pulsify(fn, 4).bind(X).stream()
    np.testing.assert_allclose(np.concatenate([stream.push(X), stream.close()]), np.log(X[2:]), 1e-6)
    assert seen == X[2:].tolist()


def test_spare_rows_of_a_pool_run_no_loop():
    def fn(x):
        return lax.map(lambda v: lax.cond(v > 0.5, grown, jnp.negative, v - 0.5 * (v <= 0.5)) + grown(v), x)

    pool = pulsify(fn, 4).bind(X).pool(4)
    keys = [pool.open() for _ in range(3)]
    for y in pool.push(dict.fromkeys(keys, X[:8])).values():
        np.testing.assert_allclose(y, fn(X[:8]), 1e-6)


def test_an_end_that_is_too_short_runs_no_callback_on_a_missing_frame():
    seen = []

    def fn(x):
        return x * jax.pure_callback(lambda v: seen.append(v) or v, jax.ShapeDtypeStruct((), x.dtype), x[3])

    model = pulsify(fn, 4).bind(np.ones(8, np.float32))
    seen.clear()
    state, _ = jax.jit(lambda x: model.end(model.init(), x, length=3, return_state=True))(np.ones(4, np.float32))
    jax.block_until_ready((state, _))
    assert (state.flags, seen) == (Flag.TOO_SHORT, [])

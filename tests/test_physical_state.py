"""Rings, caches that are read to their fill, attention by blocks, and shared histories."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import attend, conv, dense, normal, positions, run, state_elements, windowed

from pulsejax import pulsify
from pulsejax.testing import assert_streams


def flops(model, chunk):
    return jax.jit(model.step).lower(model.init(), chunk).compile().cost_analysis()["flops"]


def echoes(x):
    t = jnp.arange(len(x))
    wobble = x[jnp.maximum(t - 1000 - jnp.clip((9 * x[:, 0]).astype(int), 0, 99), 0)]
    return (
        conv(x, 3, (1099, 1), dilation=550) + wobble + jnp.repeat(jnp.pad(x, ((1050, 0), (0, 0)))[::2], 2, 0)[: len(x)]
    )


@pytest.mark.usefixtures("each_engine")
def test_a_long_history_is_a_ring_at_any_width_in_a_pool_and_through_a_file(tmp_path):
    x = normal(4001, 4)
    model, expected = pulsify(echoes, 4).bind(x), jax.jit(echoes)(x)
    (ring,) = model._program.rings.values()
    assert (ring.history, model.delay) == (1100, 1)
    stream, pool = model.stream(), model.pool(2)
    pieces = [stream.push(piece) for piece in np.split(x[:2601], [3, 70, 1100, 1104, 1109, 1290, 2333])]
    stream.save(tmp_path / "state")
    key, other = pool.open(resume=tmp_path / "state"), pool.open()
    pieces += [pool.push({key: x[2601:], other: x[:40]})[key], pool.close(key)]
    np.testing.assert_allclose(np.concatenate(pieces), expected, atol=1e-4)


def causal(x):
    i, j = positions(x)
    return attend(attend(x, j <= i, bias=-0.01 * (i - j)), j <= i + 1, -1e9)


@pytest.mark.usefixtures("each_engine")
def test_a_cache_is_read_up_to_its_fill():
    x = normal(700, 4)
    model = assert_streams(causal, x, pulse=3, max_length=2100, lengths=[130, 700])
    listing = model.explain().listing()
    assert listing.count("ByFill") == 2
    assert all(f"[0 :+{size}]" in listing for size in (128, 512, 2100))
    pool = model.pool(2)
    early, late = pool.open(), pool.open()
    first = pool.push({late: x[:600]})[late]
    both = pool.push({early: x[:99], late: x[600:699]})
    np.testing.assert_allclose(both[early], causal(x)[:98], atol=1e-4)
    np.testing.assert_allclose(np.concatenate([first, both[late]]), causal(x)[:698], atol=1e-4)


def chunked_with_sinks(x):
    i, j = positions(x)
    return attend(x, (j // 6 <= i // 6) & ((i // 6 - j // 6 < 3) | (j < 2)))


def values_come_late(x):
    i, j = positions(x)
    return jax.nn.softmax(jnp.where(abs(i - j) < 4, dense(x) @ x.T, -jnp.inf)) @ conv(x, 5, (2, 2))


@pytest.mark.parametrize(("fn", "pulse"), [(windowed, 256), (chunked_with_sinks, 211), (values_come_late, 150)])
def test_attention_at_a_large_pulse_goes_by_blocks(fn, pulse):
    model = assert_streams(fn, normal(700, 4), pulse=pulse, lengths=[5, 700], gradients=fn is chunked_with_sinks)
    assert "ByBlocks" in model.explain().listing()


def test_the_work_of_attention_is_linear_in_the_pulse():
    work = [flops(pulsify(windowed, n).bind(normal(n, 4)), normal(n, 4)) for n in (256, 2560)]
    assert work[1] < 10.5 * work[0]


@pytest.mark.parametrize(("max_length", "kept"), [(None, 5), (40, 40)])
def test_a_stream_and_its_transpose_share_their_past(max_length, kept):
    def fn(x):
        i, j = positions(x)
        return jax.nn.softmax(jnp.where((j <= i) & (i - j <= kept), x @ x.T, -jnp.inf)) @ x

    x = normal(37, 4)
    model = pulsify(fn, 4, max_length=max_length).bind(x)
    assert state_elements(model) == 4 * kept
    np.testing.assert_allclose(run(model.stream(), x, 3), fn(x), atol=1e-5)

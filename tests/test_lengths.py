"""Python code that looks at the length, and library functions that do."""

import functools
import math
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from jax.lax import associative_scan
from layers import attend, conv, normal, run, windowed

from pulsejax import Flag, PulsifyError, pulsify

X = normal(26, 4)


def by_callback(fn, x):
    return lax.map(lambda v: jax.pure_callback(fn, jax.ShapeDtypeStruct(v.shape, v.dtype), v), x)


def test_a_callback_that_closes_over_the_length_is_refused():
    for fn in (
        lambda x: by_callback(lambda v: np.asarray(v) / np.float32(len(x)), x),
        lambda x: by_callback(functools.partial(np.multiply, np.float32(len(x))), x),
    ):
        with pytest.raises(PulsifyError, match=r"(?s)different input lengths.*test_lengths\.py"):
            pulsify(fn, 4).bind(X)

    def odd_once(x):
        gain = np.full(4, 3 if len(x) == 777 else 2, np.float32)
        return by_callback(lambda v: np.asarray(v) * gain, x)

    stream, x = pulsify(odd_once, 4).bind(X).stream(), normal(777, 4)
    np.testing.assert_array_equal(stream.push(x), 2 * x[:776])
    with pytest.raises(PulsifyError, match="777"):
        stream.close()


def test_so_is_a_function_among_the_parameters_of_a_primitive():
    apply = jax.extend.core.Primitive("apply")
    apply.def_abstract_eval(lambda v, fn: v)
    with pytest.raises(PulsifyError, match="other parameters"):
        pulsify(lambda x: lax.map(lambda v: apply.bind(v, fn=lambda v: v / len(x)), x), 4).bind(X)


def padded_if_ragged(x):
    if len(x) % 4:
        x = jnp.concatenate([x, jnp.ones((4 - len(x) % 4, 4))])
    return x.reshape(-1, 16)


def shorter_of_two(x):
    a, b = jnp.repeat(x[::4], 4, 0), jnp.repeat(x[::2], 2, 0)[:-1]
    n = min(len(a) - 2, len(b))
    return a[:n] + b[:n]


def framed_by_numpy(x):
    count = math.ceil(len(x) / 2)
    return jnp.pad(x, ((0, 6), (0, 0)))[2 * np.arange(count)[:, None] + np.arange(5)]


def linear_recurrence(x):
    return associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jax.nn.sigmoid(x), x))[1]


CASES = {
    "if on the remainder": (padded_if_ragged, 0),
    "cut to the shorter": (shorter_of_two, 2),
    "numpy indices": (framed_by_numpy, 2),
    "numpy mask": (lambda x: attend(x, np.triu(np.tril(np.ones((len(x), len(x)), bool), 1), -3)), 1),
    "min of the length": (lambda x: x - x[: min(len(x), 5)].mean(0), 4),
    "associative scan": (linear_recurrence, 0),
    "rotary embedding": (lambda x: windowed(eqx.nn.RotaryPositionalEmbedding(4)(x)), 0),
    "ufunc accumulate": (lambda x: jnp.maximum.accumulate(x), 0),
    "convolve": (lambda x: jnp.convolve(x[:, 0], normal(5), "same"), 2),
    "resize, nearest": (lambda x: jax.image.resize(x, (3 * len(x), 4), "nearest"), 0),
    "resize, linear": (lambda x: jax.image.resize(x, (2 * len(x), 4), "linear"), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_streams(name):
    fn, delay = CASES[name]
    assert assert_streams(fn, X, pulse=4, lengths=[1, 4, 23, 26]).delay == delay


def test_a_large_hop_is_found_without_tracing_every_remainder():
    traces = []

    def fn(x):
        traces.append(len(x))
        return x[160 * jnp.arange(1 + (len(x) - 410) // 160)[:, None] + jnp.arange(410)].sum(1)

    model = pulsify(fn, 1920).bind(np.zeros(1920))
    assert len(traces) < 80
    assert [model.out_length(n) for n in (409, 410, 569, 570, 99_999)] == [0, 1, 1, 2, 623]


def test_same_padding_with_a_stride_needs_length_multiple():
    def fn(x):
        return lax.conv_general_dilated(x.T[None], normal(2, 4, 3), (2,), "SAME")[0].T

    with pytest.raises(PulsifyError, match="length_multiple=2"):
        pulsify(fn, 4).bind(X)
    model = assert_streams(fn, X, pulse=4, length_multiple=2)
    stream = model.stream()
    first = stream.push(X[:25])
    with pytest.raises(PulsifyError, match="multiple of 2"):
        stream.close()
    np.testing.assert_allclose(np.concatenate([first, stream.push(X[25:]), stream.close()]), fn(X), atol=1e-5)
    assert model.end(model.init(), X[:4], length=3, return_state=True)[0].flags == Flag.BAD_LENGTH


def test_a_short_stream_is_held_back_and_flagged():
    def fn(x):
        return conv(x, 2, (1, 0)) if len(x) > 9 else 2 * x

    model = assert_streams(fn, X, pulse=2, lengths=[0, 9, 10, 26])
    assert model.min_length == 10
    stream = model.stream()
    assert (len(stream.push(X[:9])), len(stream.push(X[9:10]))) == (0, 10)
    assert model.end(model.init(), X[:2], length=2, return_state=True)[0].flags == Flag.TOO_SHORT


def test_a_function_that_changes_on_long_inputs_gets_max_length():
    assert pulsify(lambda x: x * (2 if len(x) > 5000 else 3), 4).bind(X).max_length == 5000


def test_a_cut_after_ten_minutes_of_audio_is_found():
    assert pulsify(lambda x: 2 * x[: 48_000 * 600], 480).bind(X).max_length == 48_000 * 600


def test_a_branch_on_one_length_is_caught_by_the_whole_call():
    pulsed = pulsify(lambda x: x + (len(x) == 22), 4)
    pulsed(X)
    with pytest.raises(PulsifyError, match="at length 22"):
        pulsed(X[:22])


def test_bind_checks_the_examples_own_length():
    assert pulsify(lambda x: x + (len(x) == 26), 4).bind(X).min_length == 27
    with pytest.raises(PulsifyError, match=r"(?s)example's length.*len\(x\) == 2600"):
        pulsify(lambda x: x + (len(x) == 2600), 4).bind(normal(2600, 4))


@pytest.mark.parametrize("example", [26, 5000])
@pytest.mark.parametrize(
    "pad", [lambda x, n: jnp.pad(x, ((0, n), (0, 0))), lambda x, n: jnp.concatenate([x, jnp.zeros((n, 4))])]
)
def test_a_function_that_pads_short_clips_streams_long_ones(pad, example):
    def fn(x):
        return jnp.cumsum(pad(x, 1000 - len(x)) if len(x) < 1000 else x, 0)

    model = pulsify(fn, 4).bind(normal(example, 4))
    assert (model.min_length, model.max_length, model.out_axes) == (1000, None, 0)


def test_a_numpy_mask_streams_as_far_as_it_was_checked():
    def fn(x):
        return attend(x, np.triu(np.tril(np.ones((len(x), len(x)), bool)), -3))

    model = pulsify(fn, 4).bind(X)
    assert model.max_length == 2048
    with pytest.raises(PulsifyError, match=r"(?s)max_length=2048.*outside JAX.*jax\.numpy") as refusal:
        model.stream().push(normal(2052, 4))
    assert refusal.value.lines


def test_a_numpy_table_needs_max_length():
    def fn(x):
        return x + np.sin(np.arange(len(x)))[:, None]

    with pytest.raises(PulsifyError, match=r"(?s)np\.sin\(np\.arange.*jax\.numpy"):
        pulsify(fn, 4).bind(X)
    np.testing.assert_allclose(run(pulsify(fn, 4, max_length=900).bind(X).stream(), X, 3), fn(X), atol=1e-6)


def test_other_threads_and_later_calls_see_the_real_associative_scan():
    seen = []

    def look():
        seen.append("scan[" in str(jax.make_jaxpr(lambda x: linear_recurrence(x))(X)))

    def fn(x):
        if not seen:
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            look()
        return x

    pulsify(fn).bind(X)
    look()
    assert seen == [False, True, False]

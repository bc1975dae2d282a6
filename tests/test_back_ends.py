"""The native compiler and the ONNX back end against XLA, on the same functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p
from native_graphs import assert_matches, check_random, native
from onnx_graphs import in_onnx
from test_native_compiler import noise

from pulsejax._lower.flat import elementary

SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, 88.5, -200, 3e9, -3e38, np.inf, -np.inf, np.nan], np.float32)


@pytest.fixture(params=[native, in_onnx])
def run(request):
    return request.param


def assert_on(run, fn, *args, **options):
    assert_matches(fn, *args, run=run, **options)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_match_xla(run, seed):
    check_random(seed, run)


def test_elementary_functions_are_accurate_over_the_whole_range(run):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 1500), np.linspace(0, 12, 1500), np.arange(1, 99) * np.pi / 2])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(np.float32)
    names = sorted(elementary.FUNCTIONS.keys() - {"atan2", "pow", "log2"})
    everything = lambda x: [getattr(lax, name)(x) for name in names]
    with jax.enable_x64():
        expected = jax.jit(everything)(x.astype(np.float64))
    for name, found, wanted in zip(names, run(everything, x), expected):
        with np.errstate(over="ignore"):
            wanted = np.asarray(wanted).astype(np.float32)
        np.testing.assert_allclose(found, wanted, 6e-6 if name == "erfc" else 5e-7, 3e-38, err_msg=name)


def test_float64_has_its_own_accuracy(run):
    with jax.enable_x64():
        x = np.concatenate([np.geomspace(1e-200, 700, 300), -np.geomspace(1e-9, 700, 300), SPECIAL])
        everything = lambda x: [getattr(lax, name)(x) for name in elementary.IN_FLOAT64]
        for found, wanted in zip(run(everything, x), jax.jit(everything)(x)):
            np.testing.assert_allclose(found, wanted, 5e-14)
        assert_on(run, lambda x: (x @ x.T, jnp.fft.rfft(x), x.argmax(0)), noise(5, 36).astype(float), tolerance=1e-13)


def test_floats_meet_nan_and_infinity_as_in_xla(run):
    def fn(x, y):
        binary = [lax.max, lax.min, lax.div, lax.rem, lax.pow, lax.atan2, lax.lt, lax.ne, lax.ge]
        unary = [lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.rsqrt, jax.nn.relu]
        casts = [x.astype(kind) for kind in ("int32", "uint8", "int16", "uint32", "bool", "float16", "bfloat16")]
        rest = (
            x**-3,
            lax.clamp(y, x, 1.0),
            x / 3,
            jnp.searchsorted(jnp.sort(x), y),
            jnp.zeros(3).at[np.arange(225) // 105].max(x),
        )
        if run is native:  # ONNX cannot see the bits of a float
            rest += lax.nextafter(x, y), lax.reduce_precision(x, 5, 7), x.view("uint8").view("int16")
        return [f(x, y) for f in binary], [f(x) for f in unary], casts, rest

    x, y = pairs(SPECIAL)
    for k, (found, wanted) in enumerate(zip(run(fn, x, y), jax.tree.leaves(jax.jit(fn)(x, y)))):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found.astype(float), np.asarray(wanted, float), 3e-7, 1e-37, err_msg=str(k))


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint16", "uint32"])
def test_integers_wrap_and_never_trap(run, dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, -1, 2, 7, -7, 8, 31, 32, info.min, info.max]).astype(dtype)
    binary = [lax.add, lax.mul, lax.div, lax.rem, jnp.floor_divide, lax.max, lax.le, lax.bitwise_xor, jnp.dot]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, jnp.abs, lax.sign, lax.clz, lax.population_count, lax.bitwise_not, jnp.float32, jnp.sort]
    assert_on(
        run,
        lambda x, y: ([f(x, y) for f in binary], [f(x) for f in unary], (x > y).any(), x.sum(), x.prod(), x.min()),
        *pairs(values),
    )


def test_a_product_adds_up_in_its_widest_float_whatever_its_result(run):
    x, w = np.round(40 * noise(5, 7)) / 2, np.round(6 * noise(7, 2)) / 2
    kinds = [("float16", "int32"), ("float32", "int32"), ("float32", "int8"), ("int8", "float32"), ("int8", "int32")]
    assert_on(run, lambda x, w: [lax.dot(x.astype(a), w.astype(a), preferred_element_type=b) for a, b in kinds], x, w)


def test_sorting_and_selection_break_ties_as_in_xla(run):
    x = np.stack([np.tile(SPECIAL, 3), np.round(noise(45)), np.full(45, -np.inf, np.float32)])

    def fn(x):
        by_two = lax.sort((x > 0, -x, jnp.arange(x.size).reshape(x.shape)), num_keys=2)
        return jnp.argsort(x), by_two, x.argmax(1), x.argmin(0), lax.top_k(x, 3), lax.top_k(x, 40), x.max(1)

    assert_on(run, fn, x)
    assert_on(run, lambda x: (jnp.argsort(x), lax.top_k(x, 200)), np.round(noise(2, 601), 1))


@pytest.mark.parametrize("n", [1, 12, 37, 644, 1026])
def test_fourier_transforms_and_complex_numbers(run, n):
    def fn(x, z):
        spectrum = jnp.fft.rfft(x)
        inverse = jnp.fft.irfft(spectrum * jnp.exp(1j * jnp.angle(z[:, : n // 2 + 1])), n)
        _, states = lax.scan(lambda h, row: (h * (0.5 + 0.1j) + row,) * 2, z[0], z)
        return (
            spectrum,
            inverse,
            jnp.fft.ifft2(z),
            states,
            z @ z.conj().T,
            abs(z) / z,
            jnp.sqrt(z),
            jnp.log(z),
            z**2,
            jnp.expm1(z),
        )

    assert_on(run, fn, noise(3, n), noise(3, n, seed=1) + 1j * noise(3, n, seed=2))


def test_no_index_reaches_outside_an_array(run):
    def fn(x, at):
        boxes = jax.vmap(lambda i: lax.dynamic_update_slice(x, -x[:2, :3], (i, i)))(at)
        rows = lax.gather(x, at[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 9), mode="clip")
        steps = jax.vmap(lambda i: lax.while_loop(lambda k: k % 5 > 0, lambda k: k - 1, i))(at)
        return boxes, rows, steps, x.at[at].get(mode="fill"), x.at[:, at].mul(2), x.at[at].set(1), x[at[3], at[0]]

    assert_on(run, fn, noise(5, 9), np.array([-(2**31), -6, -1, 2**31 - 1, 0, 4, 5, 9], np.int32))


def test_zeros_keep_their_signs(run):
    def fn(x, y):
        chosen = jnp.where(y > 0, x, y), jnp.where(y > 0, x, 3), jax.nn.leaky_relu(x), jnp.where(x > 0, x, -2 * x)
        return [1 / z for z in (*chosen, lax.round(x), jnp.round(x), -x, jnp.pad(x, 1), jnp.sort(x), x[::-1])]

    assert_on(run, fn, *pairs(np.array([0, -0.0, 0.25, -0.25], np.float32)))


def test_zeros_keep_their_signs_under_negated_and_broadcast_conditions(run):
    def fn(x, y):
        rows = jnp.where(y[:, None] > 0, np.float32([1, 2, 3]), x[:, None])
        return [1 / z for z in (rows, jnp.where(y != 0, 5, x), jnp.where(y != 0, x, 5), jnp.where(~(y != 0), x, -x))]

    assert_on(run, fn, *pairs(np.array([0, -0.0, 0.25, -0.25], np.float32)))


def test_random_numbers_have_the_same_bits(run):
    words = np.random.default_rng(0).integers(0, 2**32, (4, 50), np.uint32)
    words[2, :6] = np.array([0, -0.0, np.inf, -np.inf, 1e-37, -3e38], np.float32).view(np.uint32)
    assert_on(run, lambda words: (threefry2x32_p.bind(*words), words[2].view(np.float32)), words, tolerance=0)

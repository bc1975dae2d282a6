"""The native compiler against XLA, on the same functions. Every run is between guard pages."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from native_graphs import TARGETS, assert_matches, check_random, native

from pulsejax._lower.flat import elementary
from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._lower.native import executable, machine
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.weights import Weights

SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, 88.5, -200, 3e9, -3e38, np.inf, -np.inf, np.nan], np.float32)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def built(fn, *args, updates=0):
    return executable.build(executable.trace(lambda *xs: jax.tree.leaves(fn(*xs)), [], args), Weights(), (), updates)


@pytest.mark.parametrize("seed", range(9))
def test_random_graphs_match_xla(seed):
    check_random(seed)


def test_elementary_functions_are_accurate_over_the_whole_range():
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 1500), np.linspace(0, 12, 1500), np.arange(1, 99) * np.pi / 2])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(np.float32)
    names = sorted(elementary.FUNCTIONS.keys() - {"atan2", "pow", "log2"})
    everything = lambda x: [getattr(lax, name)(x) for name in names]
    with jax.enable_x64():
        expected = jax.jit(everything)(x.astype(np.float64))
    for name, found, wanted in zip(names, native(everything, x), expected):
        with np.errstate(over="ignore"):
            wanted = np.asarray(wanted).astype(np.float32)
        np.testing.assert_allclose(found, wanted, 6e-6 if name == "erfc" else 5e-7, 3e-38, err_msg=name)


def test_float64_has_its_own_accuracy():
    with jax.enable_x64():
        x = np.concatenate([np.geomspace(1e-200, 700, 300), -np.geomspace(1e-9, 700, 300), SPECIAL])
        everything = lambda x: [getattr(lax, name)(x) for name in elementary.IN_FLOAT64]
        for found, wanted in zip(native(everything, x), jax.jit(everything)(x)):
            np.testing.assert_allclose(found, wanted, 5e-14)
        assert_matches(lambda x: (x @ x.T, jnp.fft.rfft(x), x.argmax(0)), noise(5, 36).astype(float), tolerance=1e-13)


def test_floats_meet_nan_and_infinity_as_in_xla():
    def fn(x, y):
        binary = [lax.max, lax.min, lax.div, lax.rem, lax.pow, lax.atan2, lax.nextafter, lax.lt, lax.ne, lax.ge]
        unary = [lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.rsqrt, jax.nn.relu]
        casts = [x.astype(kind) for kind in ("int32", "uint8", "int16", "uint32", "bool", "float16", "bfloat16")]
        rest = x**-3, lax.clamp(y, x, 1.0), lax.reduce_precision(x, 5, 7), x / 3, x.view("uint8").view("int16")
        return [f(x, y) for f in binary], [f(x) for f in unary], casts, rest

    x, y = pairs(SPECIAL)
    for k, (found, wanted) in enumerate(zip(native(fn, x, y), jax.tree.leaves(jax.jit(fn)(x, y)))):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found.astype(float), np.asarray(wanted, float), 3e-7, 1e-37, err_msg=str(k))


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint16"])
def test_integers_wrap_and_never_trap(dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, -1, 2, 7, -7, 8, 31, 32, info.min, info.max]).astype(dtype)
    binary = [lax.add, lax.mul, lax.div, lax.rem, jnp.floor_divide, lax.max, lax.le, lax.bitwise_xor, jnp.dot]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, jnp.abs, lax.sign, lax.clz, lax.population_count, lax.bitwise_not, jnp.float32, jnp.sort]
    assert_matches(lambda x, y: ([f(x, y) for f in binary], [f(x) for f in unary], (x > y).any()), *pairs(values))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_16_bit_float_converts_exactly(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        between = (wide + np.roll(wide, 1)) / 2
        between = np.where(abs(between) < 2e-38, 0, between)
        portable = Target(machine.host().triple)
        found = native(lambda x, y: (x.astype("float32"), y.astype(dtype)), x, between, target=portable)
        np.testing.assert_array_equal(found[0], wide)
        np.testing.assert_array_equal(found[1].astype(np.float32), between.astype(dtype).astype(np.float32))
    w = noise(19, 7).astype(dtype)
    assert_matches(lambda x: jax.nn.softmax(jnp.tanh(x @ w) + 1).cumsum(0), noise(5, 19).astype(dtype), tolerance=2e-2)


def test_a_product_adds_up_in_its_widest_float_whatever_its_result():
    x, w = np.round(40 * noise(5, 7)) / 2, np.round(6 * noise(7, 2)) / 2
    kinds = [("float16", "int32"), ("float32", "int32"), ("float32", "int8"), ("int8", "float32"), ("int8", "int32")]
    assert_matches(lambda x, w: [lax.dot(x.astype(a), w.astype(a), preferred_element_type=b) for a, b in kinds], x, w)


def test_sorting_and_selection_break_ties_as_in_xla():
    x = np.stack([np.tile(SPECIAL, 3), np.round(noise(45)), np.full(45, -np.inf, np.float32)])

    def fn(x):
        by_two = lax.sort((x > 0, -x, jnp.arange(x.size).reshape(x.shape)), num_keys=2)
        return jnp.argsort(x), by_two, x.argmax(1), x.argmin(0), lax.top_k(x, 3), lax.top_k(x, 40), x.max(1)

    assert_matches(fn, x)
    assert_matches(lambda x: (jnp.argsort(x), lax.top_k(x, 200)), np.round(noise(2, 601), 1))


@pytest.mark.parametrize("n", [1, 12, 37, 644])
def test_fourier_transforms_and_complex_numbers(n):
    def fn(x, z):
        spectrum = jnp.fft.rfft(x)
        inverse = jnp.fft.irfft(spectrum * jnp.exp(1j * jnp.angle(z[:, : n // 2 + 1])), n)
        _, states = lax.scan(lambda h, row: (h * (0.5 + 0.1j) + row,) * 2, z[0], z)
        return spectrum, inverse, jnp.fft.ifft2(z), states, z @ z.conj().T, abs(z) / z, jnp.sqrt(z), jnp.log(z), z**2

    assert_matches(fn, noise(3, n), noise(3, n, seed=1) + 1j * noise(3, n, seed=2))


def test_reductions_by_the_users_own_function():
    def fn(x):
        larger = lambda p, q: (jnp.maximum(p[0], q[0]), jnp.where(p[0] >= q[0], p[1], q[1]))
        steady = lax.reduce_window(x > -1, True, lax.bitwise_and, (3, 1), (2, 1), "SAME")
        return steady, lax.reduce((x, 2 * x), (-np.inf, 0.0), larger, (0,))

    assert_matches(fn, noise(7, 11))


def test_no_index_reaches_outside_an_array():
    def fn(x, at):
        boxes = jax.vmap(lambda i: lax.dynamic_update_slice(x, -x[:2, :3], (i, i)))(at)
        rows = lax.gather(x, at[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 9), mode="clip")
        steps = jax.vmap(lambda i: lax.while_loop(lambda k: k % 5 > 0, lambda k: k - 1, i))(at)
        return boxes, rows, steps, x.at[at].get(mode="fill"), x.at[:, at].mul(2), x.at[at].set(1), x[at[3], at[0]]

    assert_matches(fn, noise(5, 9), np.array([-(2**31), -6, -1, 2**31 - 1, 0, 4, 5, 9], np.int32))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.vector_bytes))
def test_large_weights_are_packed_in_16_bits_where_that_is_exact(target):
    exact, stacked = noise(150, 131).astype(jnp.bfloat16).astype(np.float32), noise(3, 131, 131) / 12
    layers = lambda x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x @ exact, stacked)[0]
    assert_matches(lambda x: (layers(x), layers(x[0]), exact.T @ x.T), noise(7, 150), tolerance=1e-4, target=target)
    for w, dtype in (exact, jnp.bfloat16), (exact * np.float32(1.001), np.float32):
        assert [x.dtype for x in built(lambda x, w=w: x @ w, noise(7, 150)).code.constants] == [dtype]


def test_a_ring_is_updated_in_place_and_read_without_a_copy():
    def step(ring, cursor, x):
        ring = lax.dynamic_update_slice(lax.dynamic_update_slice(ring, x, (cursor, 0)), x, (cursor + 500, 0))
        return ring, (cursor + 4) % 500, lax.dynamic_slice(ring, (cursor + 4, 0), (500, 16)).sum(0)

    args = noise(1000, 16), np.array(496, np.int32), noise(4, 16)
    assert_matches(step, *args, updates=2)
    assert built(step, *args, updates=2).code.scratch_bytes < 1000


def test_denormals_are_flushed_inside_and_the_callers_mode_is_kept():
    tiny = np.full(3, 1e-30, np.float32)
    assert not native(lambda x: x * 1e-10, tiny)[0].any()
    assert (tiny * np.float32(1e-10)).all()


def test_what_is_not_supported_is_named_with_its_line():
    with pytest.raises(Unsupported, match="does not run lgamma") as refusal:
        built(lambda x: lax.lgamma(x), noise(3))
    assert "lax.lgamma(x)" in refusal.value.lines[0].text


@pytest.mark.parametrize("target", [Target("aarch64-linux-gnu"), Target("x86_64-linux-gnu", "x86-64-v4", "+avx512f")])
def test_code_for_other_machines_calls_no_library(target, tmp_path):
    def fn(x):
        y = jnp.pad(jax.nn.gelu(x @ noise(40, 50), approximate=False), 300)
        return jnp.sin(y) % 3, jnp.round(y).astype("float16") ** y, y.astype(int)

    code = executable.lower(executable.trace(fn, [], [noise(9, 40)]), target, Weights()).code
    (tmp_path / "step.o").write_bytes(machine.object_code(code.text, target))
    symbols = subprocess.run(["nm", "-g", tmp_path / "step.o"], capture_output=True, text=True, check=True).stdout
    assert symbols.split()[1:] == ["T", "run"]

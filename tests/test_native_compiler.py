"""The native compiler against XLA, on the same functions. Every run is between guard pages."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from native_graphs import TARGETS, assert_matches, native

from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._lower.native import executable, machine
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.weights import Weights


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def built(fn, *args, updates=0):
    return executable.build(executable.trace(lambda *xs: jax.tree.leaves(fn(*xs)), [], args), Weights(), (), updates)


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


def test_reductions_by_the_users_own_function():
    def fn(x):
        larger = lambda p, q: (jnp.maximum(p[0], q[0]), jnp.where(p[0] >= q[0], p[1], q[1]))
        steady = lax.reduce_window(x > -1, True, lax.bitwise_and, (3, 1), (2, 1), "SAME")
        return steady, lax.reduce((x, 2 * x), (-np.inf, 0.0), larger, (0,))

    assert_matches(fn, noise(7, 11))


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

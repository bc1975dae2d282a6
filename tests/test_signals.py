"""Resampling, noise, and the shapes in which published speech models are written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal, assert_streams
from fuzz import structure
from jax import lax
from jax.extend.random import threefry2x32_p
from layers import normal

from pulsejax._define.noise import threefry
from pulsejax._index.coords import T, at_length
from pulsejax._index.fit import Fitter
from pulsejax._ir.nodes import Threefry

KEY = jax.random.key(3)
TABLE = normal(199, 2)


def state_size(model):
    return sum(x.size for x in jax.tree.leaves(model.init().buffers))


def relative_table(x):
    n = len(x)
    scores = x @ lax.dynamic_slice_in_dim(TABLE, 100 - n, 2 * n - 1).T
    scores = jnp.pad(scores, ((0, 0), (1, 0))).reshape(2 * n, n)[1:].reshape(n, -1)[:, :n]
    return jax.nn.softmax(scores, where=jnp.tri(n, dtype=bool) & ~jnp.tri(n, k=-3, dtype=bool)) @ x


def resized(method, up, down):
    return lambda x: jax.image.resize(x, (len(x) * up // down, 2), method)


# name: (function, pulse, length, length_multiple, delay, elements of state)
CASES = {
    "44.1 to 16 kHz": (lambda x: structure.resample(x, (160, 441), 440, "hold"), 441, 1000, 1, 0, 0),
    "44.1 to 48 kHz by NumPy": (lambda x: structure.resample(x, (160, 147), 0, "numpy"), 147, 400, 1, 0, 0),
    "48 to 44.1 kHz by round": (lambda x: x[jnp.arange(round(len(x) * 147 / 160)) * 160 // 147], 160, 240, 1, 0, 0),
    "3/8 by a filter": (lambda x: structure.resample(x, (3, 8), 1, "filter"), 8, 45, 1, 0, 4),
    "interp": (lambda x: structure.resample(x, (5, 3), 1, "interp"), 3, 23, 1, 0, 6),
    "searchsorted": (lambda x: structure.resample(x, (2, 5), 0, "search"), 5, 23, 1, 0, 0),
    "linear resize up": (resized("linear", 6, 1), 2, 21, 1, 3, 2),
    "linear resize down": (resized("linear", 1, 2), 4, 22, 2, 1, 6),
    "nearest resize down": (resized("nearest", 1, 3), 3, 21, 3, 0, 0),
    "reflection up to a multiple": (lambda x: structure.pad_to_a_multiple(x, 4, 2, "reflect"), 4, 21, 1, 0, 12),
    "time in the batch": (lambda x: structure.time_in_the_batch(x, "convolution"), 1, 9, 1, 0, 0),
    "time amid the batch": (lambda x: structure.time_in_the_batch(x, "flat"), 2, 9, 1, 0, 0),
    "table by dynamic_slice": (relative_table, 4, 100, 1, 0, 4),
    "copies of the right context": (lambda x: structure.attention_to_copies(x, 4, 1, -1, "where"), 4, 23, 1, 4, 40),
    "NumPy envelope": (lambda x: structure.envelope(x, 3, 6), 4, 23, 1, 0, 0),
    "kernel for each frame": (
        lambda x: structure.kernel_per_frame(x, "own") + structure.kernel_per_frame(x, "fixed"),
        4,
        9,
        1,
        0,
        0,
    ),
    "dropout": (lambda x: structure.noise(structure.noise(x, "dropout"), "rows"), 4, 13, 1, 0, 0),
    "a key for each frame": (lambda x: structure.noise(structure.noise(x, "split"), "fold_in"), 4, 13, 1, 0, 0),
    "length from a mask": (
        lambda x: x * (jnp.arange(len(x)) < jnp.ones(len(x), int).sum() - 2)[:, None],
        4,
        13,
        1,
        2,
        4,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_streams_with_its_delay_and_state(name):
    fn, pulse, length, multiple, delay, size = CASES[name]
    model = assert_pushes_equal(fn, normal(length, 2), pulse=pulse, tolerance=1e-4, length_multiple=multiple)
    assert (model.delay, state_size(model)) == (delay, size)


def test_copies_that_run_out_before_the_input_leave_gradients_finite():
    model = assert_streams(
        lambda x: structure.attention_to_copies(x, 2, 2, None, "where"),
        normal(11, 2),
        pulse=2,
        lengths=[3, 11],
        gradients=True,
    )
    assert model.delay == 2


@pytest.mark.parametrize(("kernel", "dilation", "up", "groups"), [(3, 1, 2, 2), (2, 1, 3, 1), (4, 2, 3, 1)])
def test_a_nan_reaches_only_the_frames_of_a_transposed_convolution_that_read_it(kernel, dilation, up, groups):
    x = normal(13, 2).copy()
    x[5, 0] = np.nan
    assert_pushes_equal(lambda x: structure.convolution(x, kernel, 1, dilation, up, 2, 2, groups), x)


def test_a_ratio_is_pinned_down_by_the_lengths_that_the_fitter_asks_for():
    for offset in (0, 7, 220, 440):
        size, lengths = (160 * T + offset) // 441, [7056, 6616, 7055, 5110, 4203, 6001]
        for _ in range(12):
            fit = Fitter(lengths, 441)
            found = fit([at_length(size, n) for n in lengths])
            lengths += fit.untested_lengths(2)
        assert found is size


def test_noise_counts_past_32_bits():
    positions, key = np.array([5, 2**22 - 1, 4294967, 2**31 - 9]), jax.random.key_data(KEY)
    flat = positions[:, None] * 1000 + np.arange(1000)
    expected = threefry2x32_p.bind(*key, (flat >> 32).astype(np.uint32), flat.astype(np.uint32))
    np.testing.assert_array_equal(
        threefry(Threefry(0), (4, 1000, 2), key, jnp.asarray(positions)), np.stack(expected, -1)
    )


def test_noise_of_every_width():
    def draws(x):
        bits = [jax.random.bits(KEY, x.shape, dtype) for dtype in (np.uint8, np.uint16, np.uint64)]
        return bits, jax.random.randint(KEY, x.shape, -2, 30, np.int32)

    with jax.enable_x64():
        assert_pushes_equal(draws, normal(9, 3))


def test_a_search_of_a_fixed_table_is_left_to_jax():
    model = assert_pushes_equal(lambda x: jnp.interp(x, np.linspace(-1, 1, 5), np.arange(5.0) ** 2), normal(9))
    assert "searchsorted" not in model.explain().listing()


def test_variance_of_a_complex_signal():
    assert_pushes_equal(lambda z: z.var(0), normal(13, 2) + 1j * normal(13, 2)[::-1] + 5, tolerance=1e-4)


def test_a_branch_that_is_not_taken_may_have_empty_rows():
    def fn(x):
        lag = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        seen = (lag >= 0) & (lag < 3) & (x > 5)
        return lax.cond(x[0] > 5, lambda: jax.nn.softmax(jnp.where(seen, x[:, None] * x, -1e9)) @ x, lambda: x)

    model = assert_pushes_equal(fn, normal(13))
    with pytest.raises(ValueError, match="saw no key"):
        model.stream().push(np.array([9, 0, 0, 0], np.float32))


def test_a_softmax_that_zeroes_rows_whose_scores_are_all_masked():
    def fn(x):
        lag = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        scores = x @ x.T + jnp.where((lag > 0) & (lag < 4), 0, -jnp.inf)
        return jnp.where((scores != -jnp.inf).any(-1, keepdims=True), jax.nn.softmax(scores), 0) @ x

    assert state_size(assert_pushes_equal(fn, normal(13, 2))) == 6

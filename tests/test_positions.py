"""Arithmetic on positions wraps and rounds as it does offline, or sets a limit that says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal
from jax import lax
from layers import attend, normal

from pulsejax import PulsifyError, pulsify

X = normal(13)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def t(x, dtype=None):
    return jnp.arange(len(x), dtype=dtype)


def test_large_constants_narrow_dtypes_and_signed_zeros():
    def fn(x):
        return (
            jnp.where(jnp.where(t(x) % 3 == 0, LOWEST, t(x)) < 5, x, 0),
            x + jnp.minimum(t(x), 1000) * 1e9,
            (t(x, "f") + 1e7) * 1000,
            (t(x) * 40).astype(jnp.int8) // 3,
            (t(x) - 3).astype(jnp.uint32) < 5,
            lax.div(t(x), jnp.int32(LOWEST)) + (t(x) < HIGHEST),
            t(x) * 2_000_000_011 % 7,
            (t(x, "f") + np.inf).astype(int),
            jnp.exp(1 / -t(x, "f")),
            jnp.signbit(jnp.pad(x, (2, 0), constant_values=-0.0)),
            jnp.arctan2(x * (t(x) > 3), -1.0) > 0,
            lax.div((x * 1e3).astype(jnp.int8), jnp.int8(-1)) == -128,
        )

    assert_pushes_equal(fn, X)


def test_sixty_four_bits():
    def fn(x):
        wide = jnp.pad(x, (2, 0), constant_values=2**40)
        return (
            wide,
            jnp.minimum(t(x), 2**40) + x,
            jnp.clip((t(x) > 0) - np.int64(-(2**63)), -2, 3),
            (t(x) - 3).astype(jnp.uint64) < 5,
            x[jnp.clip(x, jnp.maximum(t(x) - 2, 0), t(x))],
        )

    with jax.enable_x64(True):
        assert_pushes_equal(fn, np.array([0, 2**32, -(2**40), 3, 2**32 + 3, 5, 4, 2**62, 1]))


@pytest.mark.parametrize(
    "lags",
    [
        np.int32([LOWEST, HIGHEST, -1, 0, 2]),
        np.uint32([2**32 - 1, 2**31 + 5, 1]),
        np.float32([np.inf, np.nan, -1e20, 2]),
    ],
)
def test_data_in_an_index_may_fill_its_dtype(lags):
    def fn(x, lag):
        back = jnp.clip(lag.astype(int) if lag.dtype.kind == "f" else lag, 0, 3).astype(int)
        return x[jnp.maximum(t(x) - back, 0)], jnp.bincount(back, length=4)

    assert assert_pushes_equal(fn, X, np.resize(lags, 13)).delay == (0, None)


def test_an_index_may_compare_positions_with_the_extreme_integers():
    def fn(x):
        lags = jnp.minimum(t(x), HIGHEST) + t(x), t(x) % 5 % LOWEST
        return [x[jnp.clip(t(x) - jnp.clip(lag, -2, 3), 0, len(x) - 1)] for lag in lags]

    assert_pushes_equal(fn, X)


def test_a_divisor_may_be_zero_where_no_frame_exists_or_everywhere():
    def fn(x):
        late = jnp.pad(100 // (t(x) + 1), (0, 2))[2:]
        return late, lax.rem(100, 13 - t(x)), t(x).astype(jnp.uint8) // jnp.uint8(0)

    for found, wanted in zip(pulsify(fn, 4)(X[:13]), fn(X[:13]), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_float_positions_run_as_written_at_any_clock():
    model = pulsify(lambda x: t(x, "f") * 1e6 / 16000 + x, 4).bind(X)
    assert model.max_length > 2**30
    _, y = model.step(model.init()._replace(clock=jnp.int32(2**26)), np.zeros(4, "f"))
    np.testing.assert_allclose(y, np.full(4, 2**28 * 62.5), 1e-6)


@pytest.mark.parametrize(
    ("index", "limit", "cause"),
    [
        (lambda x: t(x) * 3000 // 3000, 2**31 // 3000, "overflows"),
        (lambda x: (t(x) * 0.5 * 2).astype(int), 2**24, "round"),
    ],
)
def test_an_index_that_fails_on_long_inputs_sets_the_limit(index, limit, cause):
    model = assert_pushes_equal(lambda x: x[index(x)], X)
    assert 0.8 * limit < model.max_length <= limit + 1
    np.testing.assert_array_equal(index(range(model.max_length)), np.arange(model.max_length))
    with pytest.raises(PulsifyError, match=rf"(?s){cause}.*test_positions\.py"):
        model.stream().push(np.zeros(model.max_length + 1, "f"))


def test_the_lowest_int64_as_an_index_beside_a_selection_by_position():
    def fn(x):
        delay = jnp.concatenate([jnp.take(t(x, np.int64), t(x) + 1), jnp.full(3, 3)])[3:]
        return x[jnp.clip(t(x) - jnp.clip(delay, -2, 3), 0, len(x) - 1)]

    with jax.enable_x64(True):
        x = np.arange(21.0)
        np.testing.assert_array_equal(pulsify(fn, 4)(x), fn(jnp.asarray(x)))
        assert_pushes_equal(fn, x)


@pytest.mark.parametrize(
    "delay",
    [
        lambda t, d: jnp.clip(t - d.astype(np.int32).astype(np.int64), -2, 3),
        lambda t, d: jnp.minimum(abs(d.astype(np.int32).astype(np.int64)), 3),
        lambda t, d: jnp.where(d > 2**31 - 1, 1, 2),
        lambda t, d: jnp.where(d <= 2**31 - 1, 1, 2),
        lambda t, d: jnp.where(d >= -(2**31), 1, 2),
    ],
)
def test_an_index_from_data_at_the_ends_of_int32(delay):
    def fn(x, d):
        return x[jnp.clip(t(x) - delay(t(x, np.int64), d).astype(np.int32), 0, len(x) - 1)]

    with jax.enable_x64(True):
        d = np.resize([1 - 2**31, 2**31 - 1, 2**31, -(2**31), 2, -1 - 2**31, 2**40], 21)
        assert_pushes_equal(fn, np.arange(21.0), d)


@pytest.mark.parametrize("square", [lambda n: n * n, jnp.square, lambda n: n**2])
def test_a_square_that_wraps_around_is_negative(square):
    n = np.int32([65535, 3, 46341, -5, 7])
    np.testing.assert_array_equal(pulsify(lambda n: square(n) // 4, 4)(n), n * n // 4)


def test_a_divisor_at_the_end_of_int32():
    assert_pushes_equal(lambda x: jnp.zeros(len(x) + 3).at[t(x) + jnp.clip(t(x) % (2**31 - 1), 0, 3)].max(x), X)


def test_a_wide_end_whose_indices_would_overflow_only_at_a_late_clock():
    def fn(x):
        x = jnp.pad(x, (1, -len(x) % 4), "reflect")
        return x - x[:2].sum()

    np.testing.assert_allclose(pulsify(fn, 4)(normal(24)), fn(normal(24)), atol=1e-6)


def test_a_mask_of_float_positions_ends_where_floats_skip_frames():
    def fn(x):
        lag = t(x, "f")[:, None] - t(x, "f")
        return attend(x, (lag >= 0) & (lag < 3))

    assert 2**23 < assert_pushes_equal(fn, normal(13, 4), tolerance=1e-4).max_length <= 2**24 + 1


def test_timestamps_that_round_by_more_than_their_window():
    def fn(x):
        seconds = t(x, "f") / 100 + 1e6
        return (abs(seconds[:, None] - seconds) < 0.025) @ x

    assert_pushes_equal(fn, normal(40))


def test_a_column_that_the_length_chooses_is_refused():
    with pytest.raises(PulsifyError, match="length"):
        pulsify(lambda x: jnp.zeros((2 * len(x), 4)).at[2 * t(x), len(x) % 4].set(x), 4).bind(X)

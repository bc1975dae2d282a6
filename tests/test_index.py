"""The integer arithmetic, against brute force."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsejax._index import expr
from pulsejax._index.coords import T, at_length, coordinates
from pulsejax._index.describe import describe
from pulsejax._index.fit import Fitter
from pulsejax._index.solve import greatest, least, possible, simplify

A, B = expr.var("a", -7, 9), expr.var("b", 0, 12)
GRID_A, GRID_B = np.meshgrid(np.arange(-7, 10), np.arange(13))
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (expr.maximum, np.maximum),
    (expr.minimum, np.minimum),
    (expr.ge, lambda a, b: 1 * (a >= b)),
    (expr.eq, lambda a, b: 1 * (a == b)),
]


def grow(children):
    by = st.integers(-5, 6).filter(bool)
    return st.one_of(
        st.builds(lambda f, x, y: (f[0](x[0], y[0]), f[1](x[1], y[1])), st.sampled_from(BINARY), children, children),
        st.builds(
            lambda f, x, c: (f(x[0], c), f(x[1], c)),
            st.sampled_from([operator.floordiv, operator.mod, operator.mul]),
            children,
            by,
        ),
        st.builds(lambda x, c: (expr.truncate(x[0], c), np.trunc(x[1] / c).astype(int)), children, by),
    )


LEAVES = st.sampled_from([(A, GRID_A), (B, GRID_B)]) | st.integers(-9, 9).map(lambda c: (c, np.full(GRID_A.shape, c)))
EXPRESSIONS = st.recursive(LEAVES, grow, max_leaves=6)


def on_grid(e):
    return np.broadcast_to(expr.evaluate(e, {A.atom: GRID_A, B.atom: GRID_B}), GRID_A.shape)


@settings(max_examples=400)
@given(EXPRESSIONS, EXPRESSIONS)
def test_values_bounds_and_proofs_hold(pair, condition):
    e, values = pair
    flag, holds = expr.ge(condition[0], 1), condition[1] >= 1
    np.testing.assert_array_equal(on_grid(e), values)
    assert expr.bounds(e)[0] <= values.min() <= values.max() <= expr.bounds(e)[1]
    assert expr.substitute(e, {A: 3, B: 5}) == values[5, 10]
    if holds.any():
        assert possible(flag)
        assert least(e, flag) <= values[holds].min() <= values[holds].max() <= greatest(e, flag)
        np.testing.assert_array_equal(on_grid(simplify(e, flag))[holds], values[holds])


@pytest.mark.parametrize(("chunk", "back"), list(itertools.product([1, 3, 14], [0, 5])))
def test_a_chunk_window_is_bounded_exactly(chunk, back):
    n, j = expr.unbounded("n", 0), expr.unbounded("j")
    i = chunk * n + expr.var("u", 0, chunk - 1)
    mask = expr.within(i // chunk - j // chunk, 0, back + 1)
    assert (least(j - chunk * n, mask), greatest(j - chunk * n, mask)) == (-back * chunk, chunk - 1)


def test_fitted_sizes_hold_at_lengths_that_were_not_seen():
    rules = [lambda t: -(-t // 4), lambda t: -t % 4, lambda t: (-(-t // 4) - 3) // 2 + 1, lambda t: t * (2 * t - 1)]
    fit = Fitter([512, 505, 511, 300, 433, 398, 267, 484], pulse=8)
    for rule in rules:
        fitted = fit([rule(n) for n in fit.lengths])
        assert [at_length(fitted, n) for n in range(20, 60)] == [rule(n) for n in range(20, 60)]
    assert fit([3, 141, 59, 26, 535, 89, 793, 238]) is None


@pytest.mark.parametrize(
    "build",
    [
        lambda n: np.tril(np.ones((n, n))),
        lambda n: np.where(abs(np.subtract.outer(np.arange(n), np.arange(n))) < 3, 0, -np.inf),
        lambda n: np.subtract.outer((np.arange(n) + 1) // 3, (np.arange(n) + 1) // 3) == 1,
        lambda n: np.clip(np.add.outer(np.arange(n), np.arange(n)) - 2, 0, n - 1),
    ],
)
def test_a_numpy_matrix_is_described_for_every_length(build):
    lengths = [64, 57, 63, 41]
    pattern = describe([build(n) for n in lengths], (T, T), Fitter(lengths, 8))
    assert set(expr.leaves(pattern.formula)) <= {x.atom for x in (T, *coordinates((T, T)))}
    assert all(pattern.gives(build(n), (T, T), n) for n in (5, 200))


@pytest.mark.parametrize(
    "array",
    [
        np.eye(2, dtype=bool),
        np.arange(300).astype(np.int8),
        np.arange(4000).astype(np.float16),
        np.array([2**63 + 1, 2**63 + 2, 2**63 + 1], np.uint64),
        -np.arange(9.0),
        -1e9 * np.tri(9),
        np.array([0.0, -0.0, np.nan] * 4),
        np.arange(9) + 0j,
        np.array([1j, 2, np.nan] * 4),
    ],
)
def test_a_pattern_equals_its_array_before_any_cast(array):
    pattern = describe([array], array.shape, Fitter([0], 1))
    if array.dtype == np.float16:  # it rounds from 2,049 on
        assert pattern is None
        return
    rendered = pattern.render(array.shape, array.shape, 0)
    np.testing.assert_array_equal(rendered, array)
    np.testing.assert_array_equal(np.signbit(rendered.real), np.signbit(array.real))


def test_a_complex_number_that_follows_the_length_is_described():
    lengths = [64, 57, 63, 41]
    pattern = describe([np.array(n, np.complex64) for n in lengths], (), Fitter(lengths, 8))
    assert pattern.formula is T and pattern.gives(np.array(2**30 + 1, np.complex64), (), 2**30 + 1)
    assert not pattern.gives(np.array(9 + 1j, np.complex64), (), 9)

"""Whether a result differs from offline by more than rounding can explain.

Most results are within a few roundings of offline. For the rest, the offline program runs again and again, one
operation at a time, with an error of one rounding wherever another order of evaluation could make one. A value is
right if it lies within the spread of those runs, so the tolerance follows the conditioning of each element, and a
comparison that rounding can flip may go either way.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_RUNS = 48
_ERROR = 1.5  # the most roundings by which one operation may be off
_MARGIN = 2  # how many spreads a value may lie outside the runs
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_EXACT = set(
    """abs argmax argmin broadcast_in_dim ceil clamp concatenate conj copy cummax cummin dynamic_slice
    dynamic_update_slice eq floor gather ge gt imag iota is_finite le lt max min ne neg pad real reduce_max reduce_min
    reduce_window_max reduce_window_min reshape rev round scatter select_n sign slice sort split squeeze stack
    stop_gradient top_k transpose unstack""".split()
)
_CORRECTLY_ROUNDED = {"add", "sub", "mul", "rem", "convert_element_type"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_SUMS = {"reduce_sum", "cumsum", "cumlogsumexp", "reduce_window_sum", *_PRODUCTS}
_SATURATING = {"tanh", "logistic", "erf"}  # XLA's own variants of these differ on where they reach 1
_EITHER_ZERO = {"max", "min", "clamp", "reduce_max", "reduce_min", *_SUMS}


def _is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _on_host(x):
    return x if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)


def _widened(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _is_turn(name, x):
    """An angle for each pair of frames. Offline rounds it, and a recurrence, which turns step by step, does not."""
    return name in ("sin", "cos") and x.ndim > 1 and x.shape[-1] == x.shape[-2] > 2


def _squared_product(eqn, jaxpr):
    if eqn.primitive.name == "integer_pow" and eqn.params["y"] == 2 and _is_inexact(eqn.outvars[0].aval):
        products = (e for e in jaxpr.eqns if e.primitive.name == "dot_general")
        return next((e for e in products if e.outvars[0] is eqn.invars[0]), None)
    return None


class _Run:
    """One evaluation. `masks` makes zero times anything zero, which is the contract's one permitted difference."""

    def __init__(self, rng=None, wide=False, masks=False):
        self.rng, self.wide, self.masks = rng, wide, masks

    def evaluate(self, jaxpr, consts, args):
        """Values are pairs of an array and whether it depends on the data."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*((_on_host(c), False) for c in consts), *args]))

        def read(v):
            return (np.asarray(v.val, v.aval.dtype), False) if isinstance(v, core.Literal) else known[v]

        for eqn in jaxpr.eqns:
            operands = [read(v) for v in eqn.invars]
            if eqn.primitive.name in _CALLS:
                body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
                results = self.evaluate(getattr(body, "jaxpr", body), getattr(body, "consts", ()), operands)
            else:
                reads_data = any(is_data for _, is_data in operands)
                results = [(y, reads_data) for y in self._apply(eqn, operands, reads_data)]
            if self.rng and (product := _squared_product(eqn, jaxpr)):
                factors = [read(v)[0] for v in product.invars]
                results = [(self._expanded(product, factors, y), is_data) for y, is_data in results]
            known.update(zip(eqn.outvars, results))
        return [read(v) for v in jaxpr.outvars]

    def _apply(self, eqn, operands, reads_data):
        name = eqn.primitive.name
        # Arithmetic on positions has one right answer, and an index that is made from it must be that one.
        rounds = name not in _EXACT and (reads_data or name not in _CORRECTLY_ROUNDED)
        arrays = [self._jittered(x) if rounds and (is_data or _is_turn(name, x)) else x for x, is_data in operands]
        results = self._bind(eqn, arrays)
        if self.masks and _is_inexact(results[0]):
            results[0] = self._masked(eqn, arrays, results[0])
        if self.rng and name in _PRODUCTS and jnp.issubdtype(results[0].dtype, jnp.floating):
            results[0] = self._flushed(self._fused(eqn, arrays, results[0]), max(arrays[0].shape, default=1))
        if self.rng and name in _EITHER_ZERO and _is_inexact(results[0]):
            results[0] = np.where((results[0] == 0) & (self.rng.random() < 0.5), -results[0], results[0])
        return [self._jittered(y, at_the_bound=name in _SATURATING) for y in results] if rounds else results

    def _bind(self, eqn, arrays):
        params, dtype = eqn.params, eqn.outvars[0].aval.dtype if eqn.outvars else None
        if self.wide and eqn.primitive.name in _SUMS and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            params = params | ({"preferred_element_type": None} if eqn.primitive.name in _PRODUCTS else {})
            return [np.asarray(eqn.primitive.bind(*(x.astype(np.float32) for x in arrays), **params)).astype(dtype)]
        results = eqn.primitive.bind(*map(jnp.asarray, arrays), **params)
        return [_on_host(y) for y in (results if eqn.primitive.multiple_results else [results])]

    def _jittered(self, x, at_the_bound=False):
        if self.rng is None or not _is_inexact(x):
            return x
        share = self.rng.choice([-1, 1], x.shape) if at_the_bound else self.rng.uniform(-1, 1, x.shape)
        error = _ERROR * float(jnp.finfo(x.dtype).eps) * share
        if x.dtype.kind == "c":
            error = error * np.exp(2j * np.pi * self.rng.random(x.shape))
        moved = _widened(x) * (1 + error)
        if x.dtype.itemsize < 4:  # these have subnormals, which round to a fixed step
            moved += (x != 0) * float(jnp.finfo(x.dtype).smallest_subnormal) * self.rng.uniform(-1, 1, x.shape)
        moved = np.asarray(moved).astype(x.dtype)
        return np.where(np.isfinite(moved), moved, x)

    def _expanded(self, product, arrays, y):
        """A recurrence multiplies the square of a sum out, so it rounds by the size of the terms before they cancel."""
        size = _widened(self._bind(product, [abs(x).astype(x.dtype) for x in arrays])[0]) ** 2
        moved = (_widened(y) + float(jnp.finfo(y.dtype).eps) * size * self.rng.uniform(-1, 1, y.shape)).astype(y.dtype)
        return np.where(np.isfinite(moved), moved, y)

    def _flushed(self, y, terms):
        """Each term may underflow by itself, or only as part of a sum."""
        if y.dtype.itemsize < 4:  # these add up in a wider type
            return y
        return (y + terms * float(jnp.finfo(y.dtype).tiny) * self.rng.uniform(-1, 1, y.shape)).astype(y.dtype)

    def _fused(self, eqn, arrays, y):
        """Finite terms that overflow both ways sum to NaN, or with a fused multiply-add to either infinity."""
        if np.isfinite(y).all():
            return y
        signs = self._bind(eqn, [np.where(np.isfinite(x), np.sign(x), np.nan).astype(x.dtype) for x in arrays])[0]
        terms = self._bind(eqn, [(x != 0).astype(x.dtype) for x in arrays])[0]
        is_open = ~np.isfinite(y) & (abs(signs) < terms)
        return np.where(is_open, y.dtype.type(self.rng.choice([np.nan, np.inf, -np.inf])), y)

    def _masked(self, eqn, arrays, y):
        name = eqn.primitive.name
        if name not in ("mul", "add", *_PRODUCTS) or np.isfinite(y).all():
            return y
        a, b = arrays
        if name == "mul":
            return np.where(np.isnan(y) & ((a == 0) | (b == 0)), np.zeros_like(y), y)
        if name == "add":
            return np.where(~np.isfinite(y) & (np.fmin(a, b) <= -1e4), np.fmin(a, b), y)

        def product(a, b):
            return self._bind(eqn, [a.astype(arrays[0].dtype), b.astype(arrays[1].dtype)])[0]

        def meets(a, b):
            return product(a, b) != 0

        finite, y = product(*(np.where(np.isfinite(x), x, np.zeros_like(x)) for x in arrays)), np.zeros_like(y)
        for odd in (np.nan, np.inf, -np.inf):
            in_a, in_b = (np.isnan(x) if np.isnan(odd) else x == odd for x in arrays)
            y = np.where(meets(in_a, ~(b <= 0)) | meets(~(a <= 0), in_b), y + y.dtype.type(odd), y)
            y = np.where(meets(in_a, b < 0) | meets(a < 0, in_b), y - y.dtype.type(odd), y)
        return np.where(y == 0, finite, y)


def _equal(a, b):
    return (a == b) | ((a != a) & (b != b))


def _near(found, expected):
    if not _is_inexact(expected):
        return found == expected
    info, a, b = jnp.finfo(expected.dtype), _widened(found), _widened(expected)
    sizes = abs(b[np.isfinite(b)])
    roundings = 32 if info.bits >= 32 else 1
    tolerance = roundings * float(info.eps) * (abs(b) + (np.median(sizes) if sizes.size else 0)) + float(info.tiny)
    return _equal(a, b) | (np.isfinite(b) & (abs(a - b) <= tolerance))


def _within(found, runs):
    def real(y, ys):
        finite = np.where(np.isfinite(ys), ys, np.nan)
        low, high = np.fmin.reduce(finite), np.fmax.reduce(finite)
        margin = _MARGIN * (high - low)
        return _equal(y, ys).any(0) | ((high > low) & np.isfinite(y) & (y >= low - margin) & (y <= high + margin))

    y, ys = _widened(found), _widened(np.stack(runs))
    if found.dtype.kind == "c":  # the parts of a complex infinity are arbitrary
        return (real(y.real, ys.real) & real(y.imag, ys.imag)) | (~np.isfinite(y) & ~np.isfinite(ys).all(0))
    return real(y, ys) & ((ys != ys[0]).any(0) | _is_inexact(found))


def difference(found, expected, fn, args):
    """How the arrays `found` differ from `expected`, which `fn(*args)` gave, or None if rounding explains it."""
    for k, (y, wanted) in enumerate(zip(found, expected, strict=True)):
        if (y.shape, y.dtype) != (wanted.shape, wanted.dtype):
            return f"output {k} is {y.dtype}{list(y.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    right = [_near(y, wanted) for y, wanted in zip(found, expected)]
    if all(ok.all() for ok in right):
        return None
    traced, runs, rng = jax.make_jaxpr(fn)(*args), [[y] for y in expected], np.random.default_rng(0)
    for n in range(_RUNS):
        # The first runs have no jitter. They differ from `expected` where XLA fuses or simplifies.
        run = _Run(rng if n >= 4 else None, wide=n % 2 == 1, masks=n % 4 >= 2)
        for k, (y, _) in enumerate(run.evaluate(traced.jaxpr, traced.consts, [(x, True) for x in args])):
            runs[k].append(y)
            right[k] = right[k] | _near(found[k], y) | _within(found[k], runs[k])
        if all(ok.all() for ok in right):
            return None
    k = next(k for k, ok in enumerate(right) if not ok.all())
    wrong = np.argwhere(~right[k])
    at = tuple(wrong[0].tolist())
    return f"output {k}: {len(wrong)} of {right[k].size} differ, first at {at}: {found[k][at]}, not {expected[k][at]}"

"""Operations on each element alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._index.coords import Shape
from pulsejax._index.expr import INF, bounds, cells, eq, within
from pulsejax._index.solve import as_floor
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, aligned, rule
from pulsejax._plan.ops import Index, Map
from pulsejax._plan.values import Meaning, Value
from pulsejax._trace.graph import Eqn
from pulsejax._trace.run import rebind

_EXACTLY_HELD = 2**21  # below this, a few float32 roundings stay under one half


@rule(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log
    log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta""",
    "Streams, element by element.",
    symbolic=True,
)
def _pointwise(b: Builder, eqn: Eqn, *operands: Value) -> Value:
    (out,) = eqn.outputs
    if eqn.name == "convert_element_type" and operands[0].dtype == out.dtype:
        return operands[0]

    return elementwise(b, eqn.name, lambda *xs: rebind(eqn, xs)[0], operands, out.shape, out.dtype, eqn)


def elementwise(
    b: Builder,
    name: str,
    fn: Callable[..., Any],
    operands: Sequence[Value],
    shape: Shape,
    dtype: Any,
    eqn: Eqn | None = None,
) -> Value:
    """The pointwise primitive called `name`, with its meaning."""

    def evaluate(*numbers: Any) -> Any:
        def run() -> Any:
            with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
                scalars = [np.asarray(number).astype(x.dtype) for number, x in zip(numbers, operands, strict=True)]
                return np.asarray(fn(*scalars)).astype(float).item()

        return b.once((name, str(eqn and eqn.params), *(x.dtype for x in operands), *map(repr, numbers)), run)

    def infer(result: Value) -> Meaning:
        if not all(meaning.is_float(x.dtype) or meaning.is_integral(x.dtype) for x in (result, *operands)):
            return Meaning()
        meanings = [x.meaning for x in operands]
        if any(x.axes and not x.data for x in operands):  # offsets or limits of positions, held in a constant array
            meanings = [
                m if x.timed or m.form is None else m._replace(form=b.refine(m.form))
                for x, m in zip(operands, meanings, strict=True)
            ]
        integral = all(meaning.is_integral(x.dtype) for x in operands)
        inferred = meaning.Pointwise(name, result, meanings, evaluate, integral, b.long_input)
        if inferred.meaning.form is None and name == "convert_element_type" and meaning.is_integral(dtype):
            return _bounded_cell(result, operands[0])
        if inferred.assumed_small is not None:
            small = within(inferred.assumed_small, -_EXACTLY_HELD, _EXACTLY_HELD)
            if len(result.axes) < 2 and (form := inferred.meaning.form) is not None and cells(form):
                b.provisos[result.number] = small
            else:
                b.require(small, shape)
        return inferred.meaning

    op = Map(lambda _, *xs: fn(*xs), [aligned(x, shape) for x in operands], params=eqn or name)
    return b.add(op, shape, dtype, infer)


def _bounded_cell(result: Value, operand: Value) -> Meaning:
    lo, hi = _range(operand, 12)
    lo, hi = lo - abs(lo) * 1e-6, hi + abs(hi) * 1e-6  # XLA may fuse or reorder the arithmetic
    least, most = meaning.dtype_bounds(result.dtype)
    if result.dtype == bool or not max(least, -(2**31)) <= lo <= hi <= min(most, 2**31 - 1):
        return Meaning()
    return Meaning(meaning.own_cell(result, (min(math.trunc(lo), 0), max(math.trunc(hi), 0))))  # NaN converts to 0


def _range(value: Value, depth: int) -> tuple[float, float]:
    """Bounds on a float that becomes an index, such as `clip(delay, 0, 8)` or `8 * sigmoid(x)`."""
    if (number := meaning.uniform(value)) is not None:
        return number, number
    if meaning.is_integral(value.dtype) and value.meaning.form is not None:
        return bounds(value.meaning.form)
    if depth == 0 or not value.op.needs:
        return -INF, INF
    eqn = value.op.params if isinstance(value.op, Map) else None
    name = eqn.name if isinstance(eqn, Eqn) else None
    if name in ("logistic", "tanh", "sin", "cos", "sign", "erf"):
        return 0 if name == "logistic" else -1, 1
    if not value.op.moves and name not in _MONOTONIC and name != "abs":
        return -INF, INF
    ranges = [_range(need.value, depth - 1) for need in value.op.needs]
    if value.op.moves:
        return min(0, *(lo for lo, _ in ranges)), max(0, *(hi for _, hi in ranges))
    if name == "abs":
        return 0, max(map(abs, ranges[0]))
    if name == "div" and ranges[1][0] <= 0 <= ranges[1][1]:
        return -INF, INF
    with np.errstate(all="ignore"):
        corners = _MONOTONIC[str(name)](*np.meshgrid(*(np.array(r, float) for r in ranges))).astype(value.dtype)
    return (-INF, INF) if np.isnan(corners).any() else (float(corners.min()), float(corners.max()))


_MONOTONIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.array([np.floor(x), np.ceil(x)]),
    "clamp": lambda lo, x, hi: np.clip(x, lo, hi),
    "convert_element_type": lambda x: x,
}


@rule("select_n select_if_vmap", "Streams. Each case is needed only where it is chosen.", symbolic=True)
def _select(b: Builder, eqn: Eqn, which: Value, *cases: Value) -> Value:
    return select(b, which, cases)


def select(b: Builder, which: Value, cases: Any) -> Value:
    form, shape = which.meaning.form, cases[0].shape
    assert form is not None
    conditions = [eq(form, k) for k in range(len(cases))]
    if isinstance(form, int):
        return cases[form]
    if which.timed and not cells(form):
        chosen = b.choose(shape, list(zip(conditions, cases, strict=True)), eager=True)
        if isinstance(chosen.op, Index) and (plain := as_floor(chosen.op.formula)) is not chosen.op.formula:
            return b.index(plain, shape, chosen.dtype)
        return chosen
    needs = [aligned(x, shape)._replace(when=when) for when, x in zip(conditions, cases, strict=True)]
    op = Map(lambda _, *xs: jax.lax.select_n(*xs), [aligned(which, shape), *needs], params="select")
    return b.add(op, shape, cases[0].dtype, meaning.moved(needs))


def through(b: Builder, fn: Any, x: Value) -> Value:
    """`x` through a function that changes its derivative but not its value."""
    return b.add(Map(lambda _, tile: fn(tile), [aligned(x, x.shape)], moves=True), x.shape, x.dtype)


@rule("stop_gradient", "Streams.", symbolic=True)
def _stop_gradient(b: Builder, eqn: Eqn, x: Value) -> Value:
    return through(b, jax.lax.stop_gradient, x)


@rule(
    """copy device_put layout_constraint name nonbatchable nontraceable optimization_barrier reshard sharding_constraint
    stage with_memory_space_constraint xla_metadata_value""",
    "Dropped: a hint that changes no value.",
    moves=True,
)
def _hint(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    return list(operands)

"""Operations on each element alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._define.compute import compute
from pulsejax._facts import floats, infer, integers
from pulsejax._index.coords import Shape, T
from pulsejax._index.expr import both, bounds, cells, either, eq, mentions, of_atom, substitute
from pulsejax._index.solve import as_floor
from pulsejax._ir.monoids import is_float
from pulsejax._ir.nodes import Masking, Node, Primitive, made, traced
from pulsejax._ir.ops import Index, Map
from pulsejax._ir.values import Facts, Value, aligned
from pulsejax._plan.builder import Builder, Table
from pulsejax._trace.graph import Eqn, Var

rule = Table()

_MOST_DOUBTS = 3
_FOLLOWED = (
    "accuracy exponent_bits mantissa_bits new_dtype rounding_method sharding weak_type y".split()
)  # by the facts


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
    if any(param is not None and key not in _FOLLOWED for key, param in eqn.params.items()):
        return b.add(Map(tuple(aligned(x, out.shape) for x in operands), traced(eqn)), out.shape, out.dtype)
    node = traced(eqn)
    if (
        eqn.name == "mul"
        and is_float(out.dtype)
        and all((x.shape, x.dtype) == (out.shape, out.dtype) for x in operands)
    ):
        masks = [k for k, x in enumerate(eqn.inputs) if _is_converted_mask(x)]
        node = Masking("mul", (), eqn, masks[-1]) if masks else node
    return elementwise(b, node, operands, out.shape, out.dtype)


def _is_converted_mask(x: Var) -> bool:
    return x.eqn is not None and x.eqn.name == "convert_element_type" and x.eqn.inputs[0].dtype == bool


def elementwise(b: Builder, node: Primitive, operands: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    """A pointwise primitive, with its facts."""

    def evaluate(*numbers: float) -> float:
        def run() -> float:
            with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
                scalars = [np.asarray(number).astype(x.dtype) for number, x in zip(numbers, operands, strict=True)]
                return np.asarray(compute(node, (), dtype, scalars)).item()

        params = str(node.eqn and node.eqn.params)
        return b.once((node.name, params, dtype, *(x.dtype for x in operands), *map(repr, numbers)), run)

    def written_out(facts: Facts) -> Facts:
        if facts.ramp is not None:
            return facts._replace(ramp=facts.ramp._replace(form=b.refine(facts.ramp.form)))
        return facts if facts.integer is None else facts._replace(integer=b.refine(facts.integer))

    # A constant array that meets positions holds their offsets or limits.
    meets_positions = any(x.axes and not x.data for x in operands)
    facts = [written_out(x.facts) if meets_positions and not x.timed else x.facts for x in operands]
    op = Map(tuple(aligned(x, shape) for x in operands), node)
    y = b.add(op, shape, dtype, lambda result: infer.pointwise(node.name, result, facts, evaluate, b.scope))
    compares_floats = node.name in integers.COMPARISONS and floats.has_ramps(operands[0].dtype)
    return _only_near_the_end(b, y) if compares_floats and len(y.axes) == 1 and not y.data else y


def _only_near_the_end(b: Builder, compared: Value) -> Value:
    """Floats that are compared with the length are computed only where it is too close to call, so only those wait."""
    form = integers.exact(compared, b.scope)
    flags = [of_atom(atom) for atom in cells(form)]
    if not (mentions(form, T) and 0 < len(flags) <= _MOST_DOUBTS and all(bounds(flag) == (0, 1) for flag in flags)):
        return compared
    truths = itertools.product((0, 1), repeat=len(flags))
    outcomes = [substitute(form, dict(zip(flags, values, strict=True))) for values in truths]
    surely, perhaps = both(*outcomes), either(*outcomes)
    doubtful = both(perhaps, 1 - surely)
    return b.choose(compared.shape, [(doubtful, compared), (1 - doubtful, b.index(surely, compared.shape, bool))])


@rule("select_n select_if_vmap", "Streams. Each case is needed only where it is chosen.", symbolic=True, knows="")
def _select(b: Builder, eqn: Eqn, which: Value, *cases: Value) -> Value:
    return select(b, which, cases)


def select(b: Builder, which: Value, cases: Sequence[Value]) -> Value:
    form, shape = integers.exact(which, b.scope), cases[0].shape
    if isinstance(form, int) and 0 <= form < len(cases):
        return cases[form]
    conditions = [eq(form, k) for k in range(len(cases))]
    if which.timed and not cells(form):
        chosen = b.choose(shape, list(zip(conditions, cases, strict=True)), kept=True)
        is_integer = isinstance(chosen.op, Index) and chosen.facts.integer is chosen.op.formula
        if (
            isinstance(chosen.op, Index)
            and is_integer
            and (plain := as_floor(chosen.op.formula)) is not chosen.op.formula
        ):
            return b.index(plain, shape, chosen.dtype)
        return chosen
    needs = [aligned(x, shape)._replace(when=when) for when, x in zip(conditions, cases, strict=True)]
    return b.add(Map((aligned(which, shape), *needs), made("select_n")), shape, cases[0].dtype, infer.moved(needs))


def through(b: Builder, node: Node, x: Value) -> Value:
    """`x` through a node that changes its derivative but not its value."""
    return b.add(Map((aligned(x, x.shape),), node, copies=True), x.shape, x.dtype)


@rule("stop_gradient", "Streams.", symbolic=True)
def _stop_gradient(b: Builder, eqn: Eqn, x: Value) -> Value:
    return through(b, made("stop_gradient"), x)


@rule(
    """copy device_put layout_constraint name nonbatchable nontraceable optimization_barrier reshard sharding_constraint
    stage with_memory_space_constraint xla_metadata_value""",
    "Dropped: a hint that changes no value.",
    moves=True,
)
def _hint(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    return list(operands)

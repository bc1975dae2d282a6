"""Make values, each with its facts."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from pulsejax._define.constants import evaluate_constants
from pulsejax._errors import PulsifyError, Reason
from pulsejax._facts import floats, infer, integers, masks
from pulsejax._facts.scope import Scope
from pulsejax._index.coords import Shape, T, at, coordinates, inside, time_axes
from pulsejax._index.describe import Pattern, describe
from pulsejax._index.expr import INF, Atom, Size, both, cells, eq, has_product, leaves, mentions, rewrite, var
from pulsejax._index.fit import Fitter
from pulsejax._index.solve import greatest, least, simplify
from pulsejax._ir import ops
from pulsejax._ir.monoids import is_float, is_integral
from pulsejax._ir.nodes import Accumulator, Fill, Node, Pick, made
from pulsejax._ir.ops import Argument, Choose, Elapsed, Final, Index, IndexData, Literal, Map, Recurrence, View
from pulsejax._ir.steps import Check, frames_per_pulse
from pulsejax._ir.values import Facts, Need, Op, Value, aligned, all_of, ancestors
from pulsejax._trace.domain import Limit
from pulsejax._trace.graph import Eqn, Var

Made = TypeVar("Made")

_MOST_PALETTE_CASES = 8


class Maker:
    def __init__(self, scope: Scope, weights: Sequence[Any]) -> None:
        self.scope, self.domain = scope, scope.domain
        self.values: list[Value] = []
        self.eqn: Eqn | None = None  # the one that new values come from
        self.pinned: dict[int, np.ndarray] = {}  # the arguments whose values the plan has looked at
        self.tangled: set[Value] = set()  # values moved from a reshape that mixes time into other axes
        self.checks: dict[Value, Check] = {}  # what the run must watch, if the value is used
        self.branches: dict[Value, list[tuple[Value, int]]] = {}  # the choices of `cond` under which a value is used
        self.joined: dict[
            Size, Shape
        ] = {}  # the sizes of axes on which streams follow each other, and of those streams
        self.twins: dict[Value, Value] = {}  # values on such axes, with the streams interleaved
        self.opened: dict[Value, Value] = {}  # calls that are kept whole, and the same arithmetic written out
        self.uncomputed: dict[Value, tuple[Size, PulsifyError]] = {}  # where a value must not be read, and why
        self.factoring = False  # whether reductions over the whole past become recurrences where they can
        self.could_factor = False  # whether there was one to try
        self._weights = weights
        self._known: dict[Hashable, Any] = {}

    def refusal(self, problem: str, reason: Reason, advice: str) -> PulsifyError:
        return PulsifyError(problem, reason, [self.eqn.line if self.eqn else None], advice)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def given(self, shape: Shape) -> Size:
        """What holds of every element of an array."""
        return both(self.domain.condition, inside(coordinates(shape), shape))

    def add(self, op: Op, shape: Shape, dtype: Any, facts: Facts | Callable[[Value], Facts] | None = None) -> Value:
        operands, has_time = [need.value for need in op.needs], bool(time_axes(shape))
        is_source = isinstance(op, (Recurrence, Elapsed)) or (isinstance(op, Argument) and has_time)
        data = is_source or any(x.data for x in operands)
        timed = data or has_time or any(x.timed for x in operands) or isinstance(op, (Index, View, Choose))
        late = ops.is_summary(op) or any(x.late for x in operands)
        value = Value(op, tuple(shape), dtype, len(self.values), self.eqn, timed, data, late)
        self.values.append(value)
        if facts is None:
            facts = infer.moved(op.needs) if op.moves else Facts()
        value.facts = infer.tidied(facts(value) if callable(facts) else facts, value, self.scope)
        if timed and not isinstance(op, Index) and (form := self._as_positions(value)) is not None:
            value.op, value.data, value.late = ops.index(form), False, False
        return value

    def _as_positions(self, value: Value) -> Size | None:
        """The expression that may stand in for the user's arithmetic."""
        form, ramp = value.facts.integer, value.facts.ramp
        if ramp is not None and ramp.scale == 1 and _subtracts_the_length(value):
            form = ramp.form
        if form is None or cells(form) or has_product(form) or not integers.fits_grid(form, value, self.scope):
            return None
        if ramp is None:
            return form
        length = floats.exact_length(ramp, self.scope)
        is_exact = self.scope.relies_on(length, value.line, floats.ROUNDS, is_needed=True)
        return form if is_exact and self.scope.can_evaluate(form, value.shape) else None

    def literal(self, array: Any) -> Value:
        is_opaque = isinstance(array, jax.core.Tracer) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        if array.size != 1 or is_opaque:
            # Engines read it after bind, and by then the caller may have written into a NumPy array.
            kept = lambda: Literal((), np.array(array) if isinstance(array, np.ndarray) else array, array)
            return self.once(id(array), lambda: self.add(kept(), array.shape, array.dtype))
        array = np.array(array)
        return self.once(
            (array.shape, array.dtype, array.tobytes()),
            lambda: self.add(Literal((), array), array.shape, array.dtype, infer.of_scalar(array.flat[0], self.scope)),
        )

    def scalar(self, number: Any, dtype: Any) -> Value:
        return self.literal(np.asarray(number, dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Value:
        return self.add(Map((), Fill()), shape, dtype)

    def facts_of_positions(self, form: Size, shape: Shape, dtype: Any) -> Facts:
        if floats.has_ramps(dtype):
            return Facts(ramp=floats.of_integers(form, shape, dtype, self.scope))
        return Facts(form if is_integral(dtype) else None)

    def index(self, form: Size, shape: Shape, dtype: Any = np.int32) -> Value:
        return self.add(ops.index(form), shape, np.dtype(dtype), self.facts_of_positions(form, shape, np.dtype(dtype)))

    def computed(self, formula: Size, shape: Shape, dtype: Any = np.int32) -> Value:
        """An integer expression, which may have cells in it, as an array."""
        (plain,), data = self.with_data([formula], shape)
        return self.add(ops.index(plain, shape, data), shape, np.dtype(dtype), Facts(formula))

    def pointwise(self, node: Node | str, *operands: Value, dtype: Any = None) -> Value:
        """A node, or a primitive by name, on operands that are scalars or broadcast against each other."""
        shapes = [x.shape for x in operands if x.shape]
        shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
        op = Map(tuple(aligned(x, shape) for x in operands), made(node) if isinstance(node, str) else node)
        return self.add(op, shape, np.dtype(dtype or operands[0].dtype))

    def cast(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == dtype else self.pointwise("convert_element_type", x, dtype=dtype)

    def results(self, bundle: Value, outputs: Sequence[Var | Value]) -> list[Value]:
        """The items of a bundle, whose shape is the time axes that they share."""

        def pick(k: int, out: Var | Value) -> Value:
            where = [coordinates(out.shape)[axis] for axis in time_axes(out.shape)]
            if tuple(out.shape[axis] for axis in time_axes(out.shape)) != bundle.shape:
                raise self.refusal("this call's results do not all follow time.", Reason.NO_RULE, "Split the call.")
            return self.add(Map((Need(bundle, tuple(where)),), Pick(k)), out.shape, out.dtype)

        return [pick(k, out) for k, out in enumerate(outputs)]

    def view(self, source: Value, shape: Shape, where: Sequence[Size], zeroed: bool = False) -> Value:
        where = tuple(simplify(self.refine(e), self.given(shape)) for e in where)
        if (shape, where) == (source.shape, source.coords):
            return source
        if not source.timed and not source.facts.cases and _is_opaque(source) and _may_be_mask(source, shape):
            source.facts = self.described(source)
        plain, data = self.with_data(where, shape)
        view = ops.view(source, shape, plain, zeroed, data)
        return self.once((View, source, shape, where, zeroed), lambda: self.add(view, shape, source.dtype))

    def choose(self, shape: Shape, branches: Sequence[tuple[Size, Value]], kept: bool = False) -> Value:
        """The conditions are disjoint and cover every position. The values broadcast to `shape`."""
        needs = [aligned(x, shape)._replace(when=simplify(when, self.given(shape))) for when, x in branches]
        needs = [need for need in needs if need.when != 0] or needs[:1]
        if len(needs) == 1 and needs[0].value.shape == shape:
            return needs[0].value
        return self.add(Choose(tuple(needs), kept), shape, branches[0][1].dtype)

    def recur(self, accumulator: Accumulator, operands: Sequence[Value], size: Size, carry: Sequence[Any]) -> Value:
        """The bundle of a recurrence's results."""
        if frames_per_pulse(size, 1) <= 0:
            raise self.refusal(
                "this runs along an axis whose size depends on the input's length but does not grow with it.",
                Reason.FUTURE,
                "Pad that axis to a fixed size.",
            )
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry]
        return self.add(ops.recurrence(accumulator, operands, size, types), (size,), None)

    def final(self, running: Value, shape: Shape, dtype: Any, index: int = 0, others: Sequence[Value] = ()) -> Value:
        return self.add(Final(tuple(map(all_of, (running, *others))), index), shape, dtype)

    def with_data(self, formulas: Sequence[Size], shape: Shape) -> tuple[Shape, IndexData]:
        """Replace the cells in `formulas` by variables, and give for each the value that it stands for."""
        found = list(dict.fromkeys(atom for e in formulas for atom in cells(e)))
        table = {atom: var(f"d{k}", atom.lo, atom.hi) for k, atom in enumerate(found)}
        data = []
        for atom, variable in table.items():
            used = [any(mentions(e, x) for e in atom.args) for x in coordinates(shape)]
            own = tuple(n if use else 1 for n, use in zip(shape, used, strict=True))
            source = self.values[atom.name]
            data.append((variable, self.add(ops.view(source, own, atom.args), own, source.dtype, Facts())))
        return tuple(rewrite(e, table.get) for e in formulas), tuple(data)

    def require(self, condition: Size, shape: Shape, cause: str, advice: str) -> None:
        """End the stream before `condition` first fails at some position, if it only does so on long inputs."""
        fails = both(self.given(shape), 1 - condition)
        if self.domain.shortest < (first := least(T, fails)) < INF and greatest(T, fails) == INF:
            self.scope.shorten(first - 1, Limit(cause, self.eqn.line if self.eqn else None, advice))

    def concrete(self, value: Value) -> np.ndarray | None:
        """The elements of a constant, if they are known now. The plan then holds for these weights only."""
        sources = [x.op for x in ancestors([value]) if isinstance(x.op, (Argument, Literal))]
        arrays = [op.array if isinstance(op, Literal) else self._weights[op.position] for op in sources]
        if value.timed or not all(isinstance(x, (np.ndarray, jax.Array)) and not _is_traced(x) for x in arrays):
            return None
        with jax.ensure_compile_time_eval():
            return np.asarray(evaluate_constants([value], self._weights)[0])

    def pin(self, value: Value) -> None:
        arguments = (x.op for x in ancestors([value]) if isinstance(x.op, Argument))
        self.pinned |= {op.position: np.array(self._weights[op.position]) for op in arguments}

    def described(self, value: Value) -> Facts:
        """The facts of a constant, found by looking at its elements."""
        return self.once(("described", value), lambda: self._describe(value))

    def _describe(self, value: Value) -> Facts:
        if not (is_float(value.dtype) or is_integral(value.dtype)) or (array := self.concrete(value)) is None:
            return value.facts
        pattern = describe([array], value.shape, Fitter([0], 1))
        if pattern is None and is_integral(value.dtype):
            pattern = Pattern(integers.own_cell(value, (int(array.min()), int(array.max()))))
        if pattern is None or pattern.divisor != 1:
            return value.facts
        self.pin(value)
        if pattern.palette is not None:
            facts = _facts_of_palette(pattern.formula, pattern.palette)
        elif is_integral(value.dtype):
            facts = Facts(pattern.formula)
        else:  # whole numbers, and stored, so exactly these in any float dtype
            facts = self.facts_of_positions(pattern.formula, value.shape, np.dtype(np.float64))
        return infer.tidied(facts, value, self.scope)

    def refine(self, e: Size) -> Size:
        """`e` for use as an index or a mask, with what the constant arrays in it hold written out."""

        def look(atom: Atom) -> Size | None:
            if atom.kind != "cell" or (array := self.values[atom.name]).timed:
                return None
            form = self.described(array).integer
            is_new = form is not None and form is not array.facts.integer
            return at(form, array.shape, atom.args) if form is not None and is_new else None

        return rewrite(e, look) if any(not self.values[atom.name].timed for atom in cells(e)) else e

    def patterned(self, v: Var) -> Value:
        """A constant that varies with the length."""
        pattern = v.constant
        formula, palette, divisor = pattern.formula, pattern.palette, pattern.divisor
        if palette is not None:
            looked_up = self.view(self.literal(palette), v.shape, [formula])
            if is_float(v.dtype) and len(palette) <= _MOST_PALETTE_CASES:
                looked_up.facts = _facts_of_palette(formula, palette)
            return looked_up
        if divisor == 1:
            return self.index(formula, v.shape, v.dtype)
        wide = np.dtype(np.float32) if v.dtype.itemsize < 4 else v.dtype
        ratio = self.pointwise("div", self.index(formula, v.shape, wide), self.index(divisor, (), wide))
        if isinstance(divisor, int) and floats.has_ramps(wide):
            ratio.facts = Facts(ramp=floats.of_integers(formula, v.shape, wide, self.scope, divisor))
        return self.cast(ratio, v.dtype)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _facts_of_palette(formula: Size, palette: np.ndarray) -> Facts:
    numbers = palette.astype(float).tolist() if is_float(palette.dtype) else []
    return Facts(cases=masks.merged([masks.known(eq(formula, k), x) for k, x in enumerate(numbers)]))


def _is_opaque(value: Value) -> bool:
    facts = value.facts
    form = facts.integer if facts.ramp is None else facts.ramp.form
    return form is None or bool(cells(form))


def _may_be_mask(stored: Value, shape: Shape) -> bool:
    """Whether a constant that is read along time could be a stored mask: a square, or something read as one."""
    square = len(stored.shape) > 1 and stored.shape[-1] == stored.shape[-2]
    return len(time_axes(shape)) > 1 or (square and bool(time_axes(shape)))


def origin(value: Value) -> Value:
    """What a value is a copy or a cast of."""
    while len(value.op.needs) == 1 and (value.op.moves or ops.is_made_by(value, "convert_element_type")):
        value = value.operands[0]
    return value


def _subtracts_the_length(value: Value) -> bool:
    """Whether floats count from the end, as relative positions do. Only as one expression can T cancel later.

    An expression never gives -0.0, and neither does a sum with, or a difference from, a plain position.
    """
    if not (value.axes and ops.is_made_by(value, "add", "sub")):
        return False
    forms = [x.facts.ramp.form for x in value.operands if x.facts.ramp is not None]
    signed = value.operands if ops.is_made_by(value, "add") else value.operands[:1]
    return any(leaves(form) == {T.atom} for form in forms) and any(isinstance(origin(x).op, Index) for x in signed)


def is_positive_zero(value: Value) -> bool:
    """Whether every element is the zero that buffers start from."""
    if masks.uniform(value) != 0:
        return False
    op = origin(value).op
    is_plain = isinstance(op, Literal) and not np.asarray(op.array).tobytes().strip(b"\0")
    return is_plain or isinstance(op, Index) or is_integral(value.dtype)

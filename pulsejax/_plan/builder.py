"""Translate a graph, equation by equation, into values. The rule table lives here; the rules fill it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import Shape, T, at, coordinates, inside, time_axes
from pulsejax._index.describe import Pattern, describe
from pulsejax._index.expr import INF, Atom, Size, both, cells, eq, has_product, mentions, rewrite, var
from pulsejax._index.fit import Fitter
from pulsejax._index.solve import greatest, least, simplify
from pulsejax._plan import meaning, tangle
from pulsejax._plan.constants import evaluate_constants
from pulsejax._plan.frame import frames_per_pulse
from pulsejax._plan.ops import Argument, Choose, Index, IndexData, Literal, Map
from pulsejax._plan.values import Meaning, Need, Op, Value, ancestors
from pulsejax._plan.view import View
from pulsejax._trace.graph import Eqn, Graph, Var, param_varies
from pulsejax._trace.run import run_eqn, unsized
from pulsejax._trace.sample import Domain


class Rule(NamedTuple):
    translate: Callable[..., Value | Sequence[Value]]
    summary: str  # what streams and what does not, for the manual's table
    moves: bool = False  # it only moves data, so it may follow a reshape that mixes time into other axes
    symbolic: bool = False  # it also sees constants, to keep what they mean


RULES: dict[str, Rule] = {}


def rule(names: str, summary: str, *, moves: bool = False, symbolic: bool = False) -> Callable[[Any], Any]:
    """Register `translate(builder, eqn, *operands)` for the primitives in `names`."""

    def register(translate: Any) -> Any:
        RULES.update(dict.fromkeys(names.split(), Rule(translate, summary, moves, symbolic or moves)))
        return translate

    return register


class Builder:
    def __init__(self, domain: Domain, weights: Sequence[Any] = ()) -> None:
        self.domain, self.longest = domain, domain.longest
        self.values: list[Value] = []
        self.eqn: Eqn | None = None
        self.pinned: dict[int, np.ndarray] = {}  # the arguments whose values the plan has looked at
        self.tangled: set[Value] = set()  # values moved from a reshape that mixes time into other axes
        self.long_input = 2**24  # a length at which int32 can still index every axis
        self.provisos: dict[int, Size] = {}  # by cell: what must hold for the bounds that forms put on it
        self._weights = weights
        self._known: dict[Hashable, Any] = {}

    def refusal(self, problem: str, reason: Reason, advice: str) -> PulsifyError:
        return PulsifyError(problem, reason, [self.eqn.line if self.eqn else None], advice)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def add(self, op: Op, shape: Shape, dtype: Any, known: Meaning | Callable[[Value], Meaning] | None = None) -> Value:
        operands = [need.value for need in op.needs]
        data = op.remembers or any(x.data for x in operands) or (isinstance(op, Argument) and bool(time_axes(shape)))
        timed = (
            data or bool(time_axes(shape)) or any(x.timed for x in operands) or isinstance(op, (Index, View, Choose))
        )
        value = Value(op, tuple(shape), dtype, len(self.values), self.eqn, timed, data)
        self.values.append(value)
        if known is None:
            known = meaning.moved(op.needs) if op.moves else Meaning()
        value.meaning = meaning.tidy(known(value) if callable(known) else known)
        form, _, scale, rounded = value.meaning
        if form is None and meaning.is_integral(dtype):
            value.meaning = Meaning(meaning.own_cell(value))
        elif timed and form is not None and scale == 1 and rounded is None and not cells(form):
            if not has_product(form):
                value.op, value.data = Index(form), False
        return value

    def literal(self, array: Any) -> Value:
        if (
            array.size != 1
            or isinstance(array, jax.core.Tracer)
            or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        ):
            return self.once(id(array), lambda: self.add(Literal(array), array.shape, array.dtype))
        array = np.asarray(array)
        key = (array.shape, array.dtype, array.tobytes())
        return self.once(
            key, lambda: self.add(Literal(array), array.shape, array.dtype, meaning.of_scalar(array.flat[0]))
        )

    def index(self, form: Size, shape: Shape, dtype: Any = np.int32) -> Value:
        return self.add(Index(form), shape, np.dtype(dtype), Meaning(form))

    def computed(self, formula: Size, shape: Shape) -> Value:
        """An integer expression, which may have cells in it, as an array."""
        (plain,), data = self.with_data([formula], shape)
        return self.add(Index(plain, shape, data), shape, np.dtype(np.int32), Meaning(formula))

    def pointwise(self, fn: Callable[..., Any], *operands: Value, dtype: Any = None) -> Value:
        """`fn` of operands that are scalars, or have one rank and broadcast against each other."""
        shapes = [x.shape for x in operands if x.shape]
        shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
        op = Map(lambda _, *tiles: fn(*tiles), [aligned(x, shape) for x in operands])
        return self.add(op, shape, np.dtype(dtype or operands[0].dtype))

    def results(self, bundle: Value, outputs: Sequence[Var | Value]) -> list[Value]:
        """The items of a bundle, whose shape is the time axes that they share."""

        def pick(k: int, out: Var | Value) -> Value:
            where = [coordinates(out.shape)[axis] for axis in time_axes(out.shape)]
            if tuple(out.shape[axis] for axis in time_axes(out.shape)) != bundle.shape:
                raise self.refusal("this call's results do not all follow time.", Reason.NO_RULE, "Split the call.")
            return self.add(Map(lambda _, tiles: tiles[k], [Need(bundle, tuple(where))]), out.shape, out.dtype)

        return [pick(k, out) for k, out in enumerate(outputs)]

    def view(self, source: Value, shape: Shape, where: Sequence[Size], zeroed: bool = False) -> Value:
        given = both(self.domain.condition, inside(coordinates(shape), shape))
        where = tuple(simplify(self.refine(e), given) for e in where)
        if (shape, where) == (source.shape, source.coords):
            return source
        if not source.timed and not source.meaning.cases and self._is_opaque(source) and _may_be_mask(source, shape):
            source.meaning = self.described(source)
        plain, data = self.with_data(where, shape)
        view = View(source, shape, plain, zeroed, data)
        return self.once((View, source, shape, where, zeroed), lambda: self.add(view, shape, source.dtype))

    def choose(self, shape: Shape, branches: Sequence[tuple[Size, Value]], eager: bool = False) -> Value:
        """The conditions are disjoint and cover every position. The values broadcast to `shape`."""
        given = both(self.domain.condition, inside(coordinates(shape), shape))
        needs = [aligned(x, shape)._replace(when=simplify(when, given)) for when, x in branches]
        needs = [need for need in needs if need.when != 0] or needs[:1]
        if len(needs) == 1 and needs[0].value.shape == shape:
            return needs[0].value
        return self.add(Choose(needs, eager), shape, branches[0][1].dtype)

    def with_data(self, formulas: Sequence[Size], shape: Shape) -> tuple[Shape, IndexData]:
        """Replace the cells in `formulas` by variables, and give for each the value that it stands for."""
        found = list(dict.fromkeys(atom for e in formulas for atom in cells(e)))
        table = {atom: var(f"d{k}", atom.lo, atom.hi) for k, atom in enumerate(found)}
        data = []
        for atom, variable in table.items():
            used = [any(mentions(e, x) for e in atom.args) for x in coordinates(shape)]
            own = tuple(n if use else 1 for n, use in zip(shape, used, strict=True))
            source = self.values[atom.name]
            data.append((variable, self.add(View(source, own, atom.args), own, source.dtype, Meaning())))
        return tuple(rewrite(e, table.get) for e in formulas), data

    def require(self, condition: Size, shape: Shape) -> None:
        """End the stream before `condition` first fails at some position, if it only does so on long inputs."""
        fails = both(self.domain.condition, inside(coordinates(shape), shape), 1 - condition)
        if self.domain.shortest < (first := least(T, fails)) < INF and greatest(T, fails) == INF:
            self.longest = min(self.longest, first - 1)

    def _is_opaque(self, value: Value) -> bool:
        return value.meaning.form is None or bool(cells(value.meaning.form))

    def described(self, value: Value) -> Meaning:
        """The meaning of a constant, found by looking at its elements."""
        return self.once(("described", value), lambda: self._describe(value))

    def _describe(self, value: Value) -> Meaning:
        sources = [x.op for x in ancestors([value]) if isinstance(x.op, (Argument, Literal))]
        arrays = [op.array if isinstance(op, Literal) else self._weights[op.position] for op in sources]
        if not all(isinstance(x, (np.ndarray, jax.Array)) and not isinstance(x, jax.core.Tracer) for x in arrays):
            return value.meaning
        with jax.ensure_compile_time_eval():
            array = np.asarray(evaluate_constants([value], self._weights)[0])
        pattern = describe([array], value.shape, Fitter([0], 1))
        if pattern is None and meaning.is_integral(value.dtype):
            pattern = Pattern(meaning.own_cell(value, (int(array.min()), int(array.max()))))
        if pattern is None or pattern.divisor != 1:
            return value.meaning
        self.pinned |= {op.position: np.array(self._weights[op.position]) for op in sources if isinstance(op, Argument)}
        if pattern.palette is None:
            return Meaning(pattern.formula)
        numbers = pattern.palette.tolist() if meaning.is_float(value.dtype) else []
        return meaning.tidy(
            Meaning(cases=tuple(meaning.known(eq(pattern.formula, k), x) for k, x in enumerate(numbers)))
        )

    def refine(self, e: Size) -> Size:
        """`e` for use as an index or a mask, with what the constant arrays in it hold written out."""
        for atom in cells(e):
            if atom.name in self.provisos:
                self.require(self.provisos.pop(atom.name), self.values[atom.name].shape)

        def look(atom: Atom) -> Size | None:
            if atom.kind != "cell" or (array := self.values[atom.name]).timed:
                return None
            form = self.described(array).form
            is_new = form is not None and form is not array.meaning.form
            return at(form, array.shape, atom.args) if form is not None and is_new else None

        return rewrite(e, look) if any(not self.values[atom.name].timed for atom in cells(e)) else e

    def settled(self, value: Value) -> Value:
        return self.once(("settled", value), lambda: tangle.untangle(self, value)) if value in self.tangled else value

    def translate(self, graph: Graph, args: Sequence[Value]) -> list[Value]:
        env = dict(zip(graph.inputs, args, strict=True))
        caller = self.eqn
        for size in {n for eqn in graph.eqns for v in eqn.outputs for n in v.shape}:
            self.long_input = min(self.long_input, 2**29 // max(math.ceil(frames_per_pulse(size, 1)), 1))

        def read(v: Var) -> Value:
            if v not in env:
                env[v] = self._pattern(v) if isinstance(v.constant, Pattern) else self.literal(v.constant)
            return env[v]

        for eqn in graph.eqns:
            self.eqn = eqn
            env.update(zip(eqn.outputs, self.apply(eqn, [read(v) for v in eqn.inputs]), strict=True))
        results = [self.settled(read(v)) for v in graph.outputs]
        self.eqn = caller
        return results

    def apply(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        key = (eqn.name, tuple(operands), tuple(eqn.params.items()))
        try:
            hash(key)
        except TypeError:
            return self._apply(eqn, operands)
        return self.once(key, lambda: self._apply(eqn, operands))

    def _apply(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        found = RULES.get(eqn.name)
        if all(0 in v.shape for v in eqn.outputs):
            return [self.zeros(v.shape, v.dtype) for v in eqn.outputs]
        if not eqn.varies and not (found and found.symbolic):
            return self.whole(eqn, [self.settled(x) for x in operands])
        if found is None:
            raise self.refusal(
                f"pulsejax does not know how {eqn.name} treats the time axis.",
                Reason.NO_RULE,
                "Write it with other operations, or describe it with pulsejax.register_rule.",
            )
        mixed = any(x in self.tangled for x in operands)
        if mixed and (refolded := tangle.on_interleaved(self, eqn, operands)):
            return refolded
        if mixed and not found.moves:
            return self.apply(eqn, [self.settled(x) for x in operands])
        first = len(self.values)
        results = found.translate(self, eqn, *operands)
        results = [results] if isinstance(results, Value) else list(results)
        self.tangled.update(x for x in ancestors(results, lambda x: x not in operands) if mixed and x.number >= first)
        return results

    def whole(self, eqn: Eqn, operands: Sequence[Value]) -> list[Value]:
        """An equation that has no time axis anywhere: on constants, edges or summaries."""
        assert not param_varies(tuple(eqn.params.values()))
        needs = [Need(x, coordinates(x.shape, "r")) for x in operands]
        if len(eqn.outputs) > 1:
            bundle = self.add(Map(lambda _, *xs: tuple(run_eqn(eqn, xs, unsized)), needs), (), None)
            return self.results(bundle, eqn.outputs)
        op = Map(lambda _, *xs: run_eqn(eqn, xs, unsized)[0], needs)
        return [self.add(op, eqn.outputs[0].shape, eqn.outputs[0].dtype)]

    def zeros(self, shape: Shape, dtype: Any) -> Value:
        return self.add(Map(lambda shape: jax.lax.full(shape, 0, dtype), []), shape, dtype)

    def _pattern(self, v: Var) -> Value:
        formula, palette, divisor = v.constant
        if palette is not None:
            looked_up = self.view(self.literal(palette), v.shape, [formula])
            if meaning.is_float(v.dtype) and len(palette) <= 8:
                cases = tuple(meaning.known(eq(formula, k), float(x)) for k, x in enumerate(palette))
                looked_up.meaning = meaning.tidy(Meaning(cases=cases))
            return looked_up
        if divisor == 1:
            return self.index(formula, v.shape, v.dtype)
        ratio = self.pointwise(jax.lax.div, self.index(formula, v.shape, v.dtype), self.index(divisor, (), v.dtype))
        if isinstance(divisor, int):
            ratio.meaning = Meaning(formula, (), divisor, formula if divisor & (divisor - 1) else None)
        return ratio


def _may_be_mask(stored: Value, shape: Shape) -> bool:
    """Whether a constant that is read along time could be a stored mask: a square, or something read as one."""
    square = len(stored.shape) > 1 and stored.shape[-1] == stored.shape[-2]
    return len(time_axes(shape)) > 1 or (square and bool(time_axes(shape)))


def aligned(x: Value, shape: Shape) -> Need:
    """The need of a pointwise result of `shape` for an operand that broadcasts to it."""
    return Need(x, tuple(0 if n == 1 else i for n, i in zip(x.shape, coordinates(shape), strict=False)))

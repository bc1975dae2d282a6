"""How a nest runs: which axis fills the vector lanes, and what tile stays in registers.

Costs are in issue slots, of which a core has about two a cycle for arithmetic, and two for loads.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pulsejax._lower.flat.arithmetic import slots
from pulsejax._lower.flat.expressions import Apply, Expr, nodes
from pulsejax._lower.native.loads import Reduce, loads
from pulsejax._lower.native.steps import Nest, Store
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.views import Shape, View

NEAR = 4  # up to this stride, a vector is one wide load and a shuffle
LARGE_BYTES = 2**16  # such weights are shared between programs, prefetched, and stored in 16 bits if exact
LARGE_PANEL = 2  # their panels are this many vectors wide whatever the tile, which is what lets programs share them
_SCATTERED = NEAR + 1
_LATENCY = 8  # independent sums that it takes to keep the multipliers busy
_UNROLL = 4
_WIDE_BYTES = 2**16
_LONG_CHAIN = 13  # slots of pointwise work, each of which waits for the one before
_FIRST_CACHE_BYTES = 2**14


class Sweep(NamedTuple):
    """How one reduction runs. `is_across` puts the lanes on its own last axis."""

    is_across: bool
    partials: int  # separate sums for each point
    unroll: int


class Schedule(NamedTuple):
    cost: float
    lanes: int  # of a full vector
    lane_axis: int
    tile: Shape
    sweeps: tuple[Sweep, ...]


class _Access(NamedTuple):
    steps: Shape  # by axis: 0 if it stays put, 1 if contiguous, up to _SCATTERED
    is_large: bool = False
    is_wide: bool = False  # a product's operand that is too large for the first cache, and is not laid out for it

    def cost(self, axis: int, width: int) -> float:
        step = self.steps[axis]
        if step == 0 or width == 1:
            return 2 if self.is_large else 1
        if step == 1:
            return 2 if self.is_large else width.bit_count() + (1 if self.is_wide else 0)
        return 2 * width if step == _SCATTERED else 2 * step


class _Work(NamedTuple):
    """All that the cost of a nest, or of a reduction's term, depends on."""

    shape: Shape
    arithmetic: int
    accesses: tuple[_Access, ...]


def is_packable(view: View) -> bool:
    """Whether it reads a constant that can be laid out anew without growing."""
    spread = view.footprint * math.prod(lookup.most + 1 for lookup in view.lookups)
    is_regular = not any(view.jumps(axis) for axis in range(len(view.shape)))
    return view.buffer.values is not None and is_regular and spread <= view.buffer.size


def is_large(view: View) -> bool:
    return is_packable(view) and view.footprint * view.dtype.itemsize >= LARGE_BYTES


def _loaded(view: View, is_packed: bool) -> _Access:
    if is_packed:
        return _Access(tuple(1 if stride else 0 for stride in view.strides), is_large(view))
    steps = [2 if stride == -1 else stride for stride in view.strides]
    return _Access(tuple(s if 0 <= s <= NEAR and not view.jumps(a) else _SCATTERED for a, s in enumerate(steps)))


def interleaved(nest: Nest) -> list[list[Store]]:
    """Its stores, with those that fill neighbouring elements in turn put together, such as complex parts."""
    groups: list[list[Store]] = []
    for store in nest.stores:
        last = groups[-1][-1].view if groups else None
        if last is not None and store.view == last._replace(offset=last.offset + 1):
            groups[-1].append(store)
        else:
            groups.append([store])
    return groups


def _stored(group: Sequence[Store]) -> _Access:
    return _Access(tuple(min(s, 1) if s in (0, len(group)) else _SCATTERED for s in group[0].view.strides))


def _arithmetic(exprs: Sequence[Expr]) -> int:
    return sum(slots(x.op) for x in exprs if isinstance(x, Apply))


def _is_wide(view: View) -> bool:
    return not is_packable(view) and min(view.footprint, view.buffer.size) * view.dtype.itemsize >= _WIDE_BYTES


def _term(reduction: Reduce) -> _Work:
    is_product = reduction.op == "add" and isinstance(reduction.term, Apply) and reduction.term.op == "mul"
    arithmetic = _arithmetic(nodes([reduction.term])) + (0 if is_product else slots(reduction.op))
    views = [x.view for x in loads([reduction.term])]
    accesses = tuple(_loaded(view, is_packable(view))._replace(is_wide=_is_wide(view)) for view in views)
    return _Work(reduction.shape, arithmetic, accesses)


def schedule(nest: Nest, target: Target, lane_axis: int | None = None) -> Schedule:
    stores = [_stored(group) for group in interleaved(nest) for _ in group]
    loaded = [_loaded(view, view.is_constant and is_packable(view)) for view in nest.pointwise]
    outside = _Work(nest.shape, _arithmetic(nest.nodes), (*stores, *stores, *loaded))  # a store takes two slots
    lanes = target.vector_bytes // max(4, *(x.dtype.itemsize for x in nest.nodes))
    free = [axis for axis in range(len(nest.shape)) if axis not in nest.ordered_axes]
    if not free:
        return Schedule(nest.size * _per_vector(outside, 0, 1), lanes, 0, (1,) * len(nest.shape), ())
    choices = tuple(free) if lane_axis is None else (free[lane_axis],)
    plan = _best(outside, tuple(map(_term, nest.reductions)), choices, lanes, target.registers)
    return _with_wider_vectors(plan, nest.shape) if is_long_chain(nest) and not nest.reductions else plan


def is_long_chain(nest: Nest) -> bool:
    """Whether it has a function such as tanh. That runs best by itself, with all the registers."""
    return any(isinstance(x, Apply) and slots(x.op) >= _LONG_CHAIN for x in nest.nodes)


def _with_wider_vectors(plan: Schedule, shape: Shape) -> Schedule:
    """LLVM splits them into several chains, whose instructions alternate."""
    n = shape[plan.lane_axis]
    lanes = next((k * plan.lanes for k in (4, 2) if n % (k * plan.lanes) == 0 or n >= 8 * k * plan.lanes), None)
    if lanes is None:
        return plan
    return plan._replace(lanes=lanes, tile=tuple(lanes if axis == plan.lane_axis else 1 for axis in range(len(shape))))


def _per_vector(work: _Work, axis: int, width: int) -> float:
    return max(work.arithmetic, sum(access.cost(axis, width) for access in work.accesses))


@functools.lru_cache(maxsize=4096)
def _best(outside: _Work, terms: tuple[_Work, ...], choices: Shape, lanes: int, registers: int) -> Schedule:
    def candidates() -> Iterator[Schedule]:
        shape = outside.shape
        for axis in reversed(choices):
            width, count = min(lanes, shape[axis]), -(-shape[axis] // lanes)
            each = _per_vector(outside, axis, width)
            for vectors, row_axis, rows in _tiles(outside, terms, axis, count, each, registers):
                tile = [1] * len(shape)
                tile[row_axis], tile[axis] = rows, min(vectors * lanes, shape[axis])
                sweeps = [_sweep(term, axis, width, vectors, row_axis, rows, lanes) for term in terms]
                per_tile = 3 + vectors * rows * each + sum(cost for cost, _ in sweeps)
                cost = per_tile * math.prod(-(-n // size) for n, size in zip(shape, tile, strict=True))
                yield Schedule(cost, lanes, axis, tuple(tile), tuple(sweep for _, sweep in sweeps))

    return min(candidates(), key=lambda candidate: candidate.cost)


def _tiles(
    outside: _Work, terms: Sequence[_Work], axis: int, count: int, each: float, registers: int
) -> Iterator[tuple[int, int, int]]:
    """Vectors along the lanes' axis, another axis, and rows along that."""
    yield 1, axis, 1
    if not terms:
        yield from ((vectors, axis, 1) for vectors in range(2, min(count, 4) + 1) if vectors * each <= 32)
        return
    has_panels = any(access.is_large and access.steps[axis] for term in terms for access in term.accesses)
    for vectors in range(1, min(count, _LATENCY) + 1):
        if has_panels and vectors % LARGE_PANEL and vectors < count:
            continue
        yield vectors, axis, 1
        for row_axis, n in enumerate(outside.shape):
            for rows in range(2, min(n, 12) + 1) if row_axis != axis else ():
                if vectors * rows + min(vectors, rows) + 1 <= registers:
                    yield vectors, row_axis, rows


def _sweep(
    term: _Work, axis: int, width: int, vectors: int, row_axis: int, rows: int, lanes: int
) -> tuple[float, Sweep]:
    depth, inner, points = math.prod(term.shape), term.shape[-1], vectors * rows
    partials = max(1, min(_LATENCY // points, 4, inner // 4))
    reading = sum(
        access.cost(axis, width) * (vectors if access.steps[axis] else 1) * (rows if access.steps[row_axis] else 1)
        for access in term.accesses
    )
    from_afar = sum(vectors for access in term.accesses if access.is_large and access.steps[axis])
    step = max(points * term.arithmetic, reading, _LATENCY / partials) + 0.2 * reading + 0.5 * from_afar + 0.5
    unroll = inner if inner * (points * term.arithmetic + reading) <= 64 else partials if points == 1 else _UNROLL
    along = depth * step, Sweep(False, partials, unroll)
    if points > 1 or (from_afar and width == lanes):  # memory gives several panels much faster than several rows
        return along
    count = -(-inner // lanes)
    partials = max(1, min(_LATENCY // width, 4, count // 2))
    reading = sum(access.cost(-1, min(lanes, inner)) * (width if access.steps[axis] else 1) for access in term.accesses)
    step = max(width * term.arithmetic, reading, _LATENCY / partials) + 0.2 * reading + 0.5
    return min(along, (depth // inner * count * step + 4 * width + 8, Sweep(True, partials, partials)))


def loop_order(nest: Nest, plan: Schedule) -> list[int]:
    """Outermost first. A panel of a large operand is finished with before the next is read."""
    axes = sorted(range(len(nest.shape)), key=lambda axis: axis == plan.lane_axis)
    operands = [x.view for x in loads(r.term for r in nest.reductions) if x.view.varies(plan.lane_axis)]
    largest = max(operands, key=lambda view: view.footprint, default=None)
    if largest is None or min(largest.footprint * largest.dtype.itemsize, largest.buffer.nbytes) < _FIRST_CACHE_BYTES:
        return list(range(len(axes))) if nest.ordered_axes else axes
    return sorted(axes, key=lambda axis: not largest.varies(axis))

"""The closed set of operations on values. Each is data, with its `needs`; `_plan/tiles.py` has its `tile`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from pulsejax._index.coords import Shape, T, at, coordinates, inside, time_axes
from pulsejax._index.expr import Size, both, eq, lt, mentions, unbounded, var, within
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Accumulator, Combine, Contract, Fold, Node, Primitive, Rank
from pulsejax._ir.values import Need, Op, Value, all_of

KEY = unbounded("key", 0)  # the position on a time axis that is reduced

# Variables that stand for the data in an index, and the values that hold that data.
IndexData: TypeAlias = tuple[tuple[Size, Value], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Argument(Op):
    """The function's array argument number `position`, streamed or not."""

    position: int


@dataclasses.dataclass(frozen=True, eq=False)
class Literal(Op):
    array: np.ndarray | jax.Array
    original: object = None  # the traced array that it was made from


@dataclasses.dataclass(frozen=True, eq=False)
class Index(Op):
    """An expression in the value's coordinates and T: a position value, unless it also has `data` in it."""

    formula: Size
    data: IndexData = ()

    @property
    def eager(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Op):
    """`node` on operands whose time axes line up with the result's."""

    node: Node
    copies: bool = False

    @property
    def moves(self) -> bool:
        return self.copies


@dataclasses.dataclass(frozen=True, eq=False)
class Choose(Op):
    """Each element from the one operand whose condition holds at its position."""

    kept: bool = False

    @property
    def moves(self) -> bool:
        return True

    @property
    def eager(self) -> bool:
        return self.kept


@dataclasses.dataclass(frozen=True, eq=False)
class View(Op):
    """`source[where]`. Off the ends of a time axis it is zero if `zeroed`, and otherwise must not be used."""

    source: Value
    where: Shape
    zeroed: bool
    data: IndexData

    @property
    def moves(self) -> bool:
        return not self.data

    @property
    def eager(self) -> bool:
        return False


class Taps(NamedTuple):
    """Position t of the result's `axis` reads the positions `t * stride + k * dilation`, for k below `count`."""

    axis: int
    count: int = 1  # type: ignore[assignment]
    stride: int = 1
    dilation: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Sliding(Op):
    """`node` on windows. `taps` describes, by axis, every time axis of the operands and any that are plain."""

    node: Node
    taps: Mapping[int, Taps]


@dataclasses.dataclass(frozen=True, eq=False)
class Reduce(Op):
    """`node` over the time axis, of `size`, that the operands index by KEY. Outside `live` terms change nothing."""

    monoid: Monoid
    node: Fold | Contract | Rank
    size: Size
    live: Size
    fill: float | None = None  # the highest finite mask fill that a maximum leaves out


@dataclasses.dataclass(frozen=True, eq=False)
class Scatter(Op):
    """`target.at[where].<combine>(updates)`, for the updates at which `when` holds. Both are in their coordinates."""

    combine: Combine
    where: Shape
    when: Size
    data: IndexData


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """A bundle of results of which each frame may depend on all earlier ones, through a `carry`."""

    accumulator: Accumulator
    carry: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Final(Op):
    """Result number `index` of its first operand, a recurrence: after the last frame, or else `so_far`."""

    index: int = 0
    so_far: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Elapsed(Op):
    """How much of T has arrived. Like `Final.so_far` it changes from step to step, so only checks may use it."""


Groups: TypeAlias = Sequence[tuple[Sequence[int], Sequence[int]]]  # operand and result axes with the same elements


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(Op):
    """A reshape that cannot be computed by tiles, and so never reaches a plan.

    If it is `[B, T, F] -> [B * T * F]`, `interleaved` holds the same rows in the order `[T * B * F]`, and `folded` is
    (B, F).
    """

    source: Value
    groups: Groups
    interleaved: Value | None
    folded: tuple[int, int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Spectrum(Op):
    """The Fourier transform of `kind` along time. Only its inverse reads it, so it never reaches a plan."""

    kind: str


@dataclasses.dataclass(frozen=True, eq=False)
class Segments(Op):
    """A band of the sums or products of a stream's frames after `before`, up to the position on `axis`.

    Only a decay reads it, so it never reaches a plan.
    """

    monoid: Monoid
    axis: int
    before: Size


def _data_needs(data: IndexData, index: Shape, when: Size = 1) -> tuple[Need, ...]:
    return tuple(Need(x, tuple(0 if n == 1 else i for n, i in zip(x.shape, index, strict=True)), when) for _, x in data)


def index(formula: Size, shape: Shape = (), data: IndexData = ()) -> Index:
    data = tuple((variable, x) for variable, x in data if mentions(formula, variable))
    return Index(_data_needs(data, coordinates(shape)), formula, data)


def view(source: Value, shape: Shape, where: Shape, zeroed: bool = False, data: IndexData = ()) -> View:
    when = both(*(within(where[axis], 0, source.shape[axis]) for axis in source.axes)) if zeroed else 1
    return View((Need(source, where, when), *_data_needs(data, coordinates(shape))), source, where, zeroed, data)


def sliding(node: Node, operands: Sequence[Value], shape: Shape, taps: Mapping[int, Taps]) -> Sliding:
    """Operands that have no time axis, such as a kernel, are needed whole."""
    xs = coordinates(shape)
    places = {a: xs[t.axis] * t.stride + var(f"w{a}", 0, t.count - 1) * t.dilation for a, t in taps.items()}
    needs = []
    for x in operands:
        known = {a: e for a, e in places.items() if x.axes and (a in x.axes) == (taps[a].axis in time_axes(shape))}
        needs.append(Need(x, tuple(known.get(a, r) for a, r in enumerate(all_of(x).where))))
    return Sliding(tuple(needs), node, taps)


def reduction(
    monoid: Monoid, node: Fold | Contract | Rank, needs: Sequence[Need], size: Size, live: Size, fill: float | None
) -> Reduce:
    return Reduce(
        tuple(need._replace(when=both(lt(KEY, size), live)) for need in needs), monoid, node, size, live, fill
    )


def scatter(combine: Combine, target: Value, updates: Value, where: Shape, when: Size, data: IndexData) -> Scatter:
    source = coordinates(updates.shape, "r")
    # Other axes only matter if the length decides where an update lands on them.
    axes = [axis for axis, e in enumerate(where) if axis in target.axes or mentions(e, T)]
    hits = [eq(at(where[axis], updates.shape, source), target.coords[axis]) for axis in axes]
    lands = both(inside(source, updates.shape), at(when, updates.shape, source), *hits)
    needs = Need(target, target.coords), Need(updates, source, lands), *_data_needs(data, source, lands)
    return Scatter(needs, combine, where, when, data)


def recurrence(
    accumulator: Accumulator, operands: Sequence[Value], size: Size, carry: Sequence[jax.ShapeDtypeStruct]
) -> Recurrence:
    (t,) = coordinates((size,))
    needs = (Need(x, tuple(t if a in x.axes else r for a, r in enumerate(all_of(x).where))) for x in operands)
    return Recurrence(tuple(needs), accumulator, tuple(carry))


def is_summary(op: Op) -> bool:
    """Whether it is known only once the stream has ended."""
    return isinstance(op, Final) and not op.so_far


def is_per_frame(value: Value) -> bool:
    """Whether each frame is the same function of that frame of its operands, as when time is a convolution's batch."""
    if isinstance(op := value.op, Sliding):
        return all(taps.count == taps.stride == 1 for taps in op.taps.values() if taps.axis in value.axes)
    return isinstance(op, Map)


def primitive_of(value: Value) -> Primitive | None:
    """The primitive that makes each frame of `value` from the same frame of its operands, if one does."""
    op = value.op
    return op.node if isinstance(op, Map) and isinstance(op.node, Primitive) else None


def is_made_by(value: Value, *names: str) -> bool:
    primitive = primitive_of(value)
    return primitive is not None and primitive.name in names


def is_skew(value: Value) -> bool:
    """Whether it reads a band along its diagonals, as `diag_gather` does."""
    op, times = value.op, [value.coords[axis] for axis in value.axes]
    if not isinstance(op, View) or len(op.source.axes) < 2:
        return False
    return any(sum(mentions(e, t) for t in times) > 1 for e in op.where)

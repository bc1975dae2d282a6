"""A step: tiles in the order that they are computed, each named by a key and made by a node."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from pulsejax._index.coords import Shape, T, coordinates, time_axes
from pulsejax._index.expr import Expr, Size, both, eventually, leaves, slope, substitute, unbounded, var, within
from pulsejax._ir.nodes import Node
from pulsejax._ir.values import Value
from pulsejax._trace.domain import Domain

UNBOUNDED = 2**27  # a reach of this many frames counts as having no bound


@enum.unique
class Flag(enum.IntFlag):
    """What only the run can show. Once set in `state.flags`, a flag stays set."""

    EMPTY_ROW = 1
    TOO_LONG = 2
    TOO_SHORT = 4
    BAD_LENGTH = 8
    FILL_OUTWEIGHED = 16
    OUT_OF_RANGE = 32
    BAD_LEAD = 64
    BELOW_FILL = 128
    NEEDS_64_BITS = 256


class Check(NamedTuple):
    """`flag` is set if any element of `value` is."""

    value: Value
    flag: Flag


class Span(NamedTuple):
    start: Size
    size: int


Spans: TypeAlias = tuple[Span, ...]  # one for each time axis


class Read(NamedTuple):
    """A tile of a value. Elements that do not exist are arbitrary, or zero if `zeroed`."""

    value: Value
    spans: Spans = ()
    zeroed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.sized(*(span.size for span in self.spans))


class Grid(NamedTuple):
    """An int32 expression at every point of a tile. `data` gives the tiles that its data variables stand for."""

    formula: Size
    shape: tuple[int, ...] = ()
    data: tuple[tuple[Size, Read], ...] = ()


class Store(enum.StrEnum):
    CARRY = "carry"  # what a recurrence hands from frame to frame
    HEAD = "head"  # a stream's first frames; a cache is a head as long as max_length
    HISTORY = "history"  # its latest frames


class Kept(NamedTuple):
    """A piece of the stream's state, as the step finds it."""

    value: Value
    kind: Store


class Written(NamedTuple):
    """A piece of state as the step leaves it."""

    kept: Kept


@dataclasses.dataclass(frozen=True, eq=False)
class Temporary:
    """What a rewrite computes on the way to other tiles."""

    shape: tuple[int, ...]


Key: TypeAlias = Read | Grid | Kept | Written | Temporary


class Tile(NamedTuple):
    node: Node
    inputs: tuple[Key, ...] = ()


Tiles: TypeAlias = Mapping[Key, Tile]


def result_type(key: Key) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype that a node is asked for. Those of state follow from its inputs."""
    if isinstance(key, Read):
        return key.shape, key.value.dtype
    return key.shape if isinstance(key, (Grid, Temporary)) else (), None


def inputs_of(tile: Tile) -> Iterator[Key]:
    """A tile's inputs, each grid after the tiles of its data."""
    for key in tile.inputs:
        if isinstance(key, Grid):
            yield from (read for _, read in key.data)
        yield key


def frames_per_pulse(size: Size, pulse: int) -> Fraction:
    return (slope(eventually(size, T), T) or Fraction(0)) * pulse


class Blocks(NamedTuple):
    """A step's frames in blocks of `size` parts, of which a pulse has `parts`. The last block starts at part `last`."""

    parts: int
    size: int
    last: int

    @property
    def offset(self) -> Size:
        """The part at which a block starts."""
        return var("block", 0, self.last)


@dataclasses.dataclass(frozen=True)
class Tick:
    """The circumstances of a step: its clock, how wide it is, and whether the stream's end is known."""

    pulse: int
    domain: Domain
    capacity: int | None  # the bound on T, if the user allowed keeping that many frames
    width: int = 1  # in pulses
    last: int | None = None  # at the end of a stream: the most real input frames that this step may hold
    earliest: int = 0  # negative for the frames that exist before any input does
    blocks: Blocks | None = None

    @functools.cached_property
    def clock(self) -> Expr:
        """The pulses before this step."""
        return unbounded("n", self.earliest)

    @functools.cached_property
    def rest(self) -> Size:
        """The real input frames of a last step."""
        return var("rest", 0, self.last or 0)

    @functools.cached_property
    def given(self) -> Size:
        return 1 if self.last is None else self.resolve(self.domain.condition)

    def rate(self, size: Size) -> Fraction:
        return frames_per_pulse(size, self.pulse)

    def reached(self, rate: Fraction) -> Size:
        """Where the step, or its block, starts on an axis with `rate` frames per pulse."""
        if self.blocks is None:
            return rate.numerator * self.clock // rate.denominator
        rate /= self.blocks.parts
        return rate.numerator * (self.blocks.parts * self.clock + self.blocks.offset) // rate.denominator

    def block_of(self, size: Size) -> Span:
        assert self.blocks is not None
        return Span(self.reached(self.rate(size)), int(self.rate(size) * self.blocks.size / self.blocks.parts))

    def resolve(self, e: Size) -> Size:
        """`e` in this step. Before the end, the planner has shown that every T gives what a huge T gives."""
        return eventually(e, T) if self.last is None else substitute(e, {T: self.pulse * self.clock + self.rest})

    def positions(self, shape: Shape, spans: Spans) -> Shape:
        """The coordinates of a tile's elements, in the tile's own coordinates `u`."""
        placed = dict(zip(time_axes(shape), spans, strict=True))
        sizes = tuple(placed[axis].size if axis in placed else n for axis, n in enumerate(shape))
        return tuple(u + placed[axis].start if axis in placed else u for axis, u in enumerate(coordinates(sizes, "u")))

    def exists(self, shape: Shape, spans: Spans) -> Size:
        xs = self.positions(shape, spans)
        return self.resolve(both(*(within(xs[axis], 0, shape[axis]) for axis in time_axes(shape))))

    def is_static(self, grid: Grid) -> bool:
        """Whether the grid is the same at every step."""
        return leaves(grid.formula) <= {atom for u in coordinates(grid.shape, "u") for atom in leaves(u)}


class Step(NamedTuple):
    """Keys that are not among the tiles come from outside: constants, inputs, grids and state."""

    tick: Tick
    tiles: Tiles
    outputs: tuple[Read | None, ...]
    checks: tuple[tuple[Read, Flag], ...]

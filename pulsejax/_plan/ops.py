"""The operations that leave every frame where it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._index.coords import Shape, at, coordinates
from pulsejax._index.expr import Size, mentions
from pulsejax._plan.frame import Frame
from pulsejax._plan.values import Grid, Need, Op, Read, Spans, Tile, Value

# Variables that stand for the data in an index, and the values that hold that data.
IndexData = Sequence[tuple[Size, Value]]


def data_needs(data: IndexData, index: Shape, when: Size = 1) -> list[Need]:
    return [Need(x, tuple(0 if n == 1 else i for n, i in zip(x.shape, index, strict=True)), when) for _, x in data]


def data_reads(data: IndexData, axes: Sequence[int], spans: Spans) -> tuple[tuple[Size, Read], ...]:
    return tuple((d, Read(x, tuple(spans[axes.index(axis)] for axis in x.axes))) for d, x in data)


class Argument(Op):
    """The function's array argument number `position`, streamed or not."""

    def __init__(self, position: int) -> None:
        self.position = position


class Literal(Op):
    def __init__(self, array: Any) -> None:
        self.array = array


class Index(Op):
    """An expression in the value's coordinates and T: a position value, unless it also has `data` in it."""

    eager = False

    def __init__(self, formula: Size, shape: Shape = (), data: IndexData = ()) -> None:
        self.formula, self.data = formula, [(d, x) for d, x in data if mentions(formula, d)]
        self.needs = data_needs(self.data, coordinates(shape))

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        shape = value.tile_shape(spans)
        formula = frame.resolve(at(self.formula, value.shape, frame.positions(value.shape, spans)))
        grid = Grid(formula, shape, data_reads(self.data, value.axes, spans))
        return Tile([grid], lambda grid: jnp.broadcast_to(grid.astype(value.dtype), shape))


class Map(Op):
    """`apply(shape, *tiles)`, where each operand's time axes line up with the result's."""

    def __init__(
        self, apply: Callable[..., Any], needs: Sequence[Need], *, moves: bool = False, params: Any = None
    ) -> None:
        self.apply, self.needs, self.moves = apply, needs, moves
        self.params = params  # for a lowering that recognises the operation

    def reads(self, value: Value, spans: Spans, zeroed: bool = False) -> list[Read]:
        placed = {value.coords[axis]: span for axis, span in zip(value.axes, spans, strict=True)}
        return [Read(x, tuple(placed[where[axis]] for axis in x.axes), zeroed) for x, where, _ in self.needs]

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        return Tile(self.reads(value, spans), functools.partial(self.apply, value.tile_shape(spans)))

    def zeroed_tile(self, value: Value, frame: Frame, spans: Spans) -> Tile | None:
        if not (self.moves and all(len(need.value.axes) == len(value.axes) for need in self.needs)):
            return None
        return Tile(self.reads(value, spans, zeroed=True), functools.partial(self.apply, value.tile_shape(spans)))


class Choose(Map):
    """Each element from the one operand whose condition holds at its position."""

    def __init__(self, needs: Sequence[Need], eager: bool = False) -> None:
        self.needs, self.moves, self.eager, self.params = needs, True, eager, None

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        shape, xs = value.tile_shape(spans), frame.positions(value.shape, spans)
        branches = []
        for k, (need, read) in enumerate(zip(self.needs, self.reads(value, spans), strict=True)):
            when = frame.resolve(at(need.when, value.shape, xs))
            if when != 0 and (value, k) not in frame.unused:
                branches.append((Grid(when, shape), read))
        if not branches:
            return Tile([], lambda: jnp.zeros(shape, value.dtype))

        def compute(result: Any, *others: Any) -> Any:
            for flags, operand in zip(others[::2], others[1::2], strict=True):
                result = where(flags, operand, result)
            return jnp.broadcast_to(result, shape)

        return Tile([branches[-1][1], *(key for branch in branches[:-1] for key in branch)], compute)

    def zeroed_tile(self, value: Value, frame: Frame, spans: Spans) -> None:
        return None


def where(flags: Any, a: Any, b: Any) -> Any:
    """`a` where the integer grid `flags` is set. Unlike `jnp.where` it traces in one step and promotes nothing."""
    if isinstance(flags, np.ndarray) and flags.all():
        return a
    dtype = getattr(a, "dtype", None) or b.dtype
    shape = np.broadcast_shapes(flags.shape, np.shape(a), np.shape(b))
    a, b = (_spread(x, shape) if hasattr(x, "shape") else lax.full(shape, x, dtype) for x in (a, b))
    return lax.select(_spread(flags != 0, shape), a, b)


def _spread(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))

"""The variables that every expression is written in."""

import functools
from collections.abc import Sequence

from pulsejax._index.expr import INF, Expr, Size, both, evaluate, eventually, lt, substitute, unbounded, var

Shape = tuple[Size, ...]

T = unbounded("T", 0)  # the stream's length


@functools.lru_cache(maxsize=4096)
def coordinates(shape: Shape, letter: str = "x") -> Shape:
    """One variable per axis, ranging over it. An axis of size 1 has the coordinate 0."""
    return tuple(var(f"{letter}{k}", 0, INF if isinstance(n, Expr) else max(n - 1, 0)) for k, n in enumerate(shape))


def time_axes(shape: Shape) -> tuple[int, ...]:
    """The axes whose size depends on the stream's length."""
    return tuple(axis for axis, n in enumerate(shape) if isinstance(n, Expr))


def inside(index: Sequence[Size], shape: Shape) -> Size:
    """That `index`, known not to be negative, ends before each time axis does."""
    return both(*(lt(index[axis], shape[axis]) for axis in time_axes(shape)))


def at(e: Size, shape: Shape, index: Sequence[Size]) -> Size:
    """`e`, written in the coordinates of `shape`, at `index`."""
    return substitute(e, dict(zip(coordinates(shape), index, strict=True)))


def flat_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for i, n in zip(index, shape, strict=True):
        flat = flat * n + i
    return flat


def at_length(e: Size, length: int) -> int:
    return evaluate(e, {T.atom: length})


def unending(e: Size) -> Size:
    """What a step takes `e` to be while the end is unknown. Any T left in it makes it wait for the end anyway."""
    return substitute(eventually(e, T), {T: 0})

"""Find the expression in its coordinates that gives every element of an array."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._index.coords import Shape, T, at_length, coordinates, time_axes
from pulsejax._index.expr import Size, bounds, clip, combine, eq, evaluate, ge, leaves, select
from pulsejax._index.fit import Fitter

_MOST_PIECES = 12
_LONGEST_PERIOD = 128


class Pattern(NamedTuple):
    """An array whose elements are `formula / divisor`, or `palette[formula]`."""

    formula: Size
    palette: np.ndarray | None = None
    divisor: Size = 1

    def render(self, shape: tuple[int, ...], symbolic: Shape, length: int) -> np.ndarray:
        grids = zip(coordinates(symbolic), np.indices(shape, sparse=True), strict=True)
        known = {atom: grid for x, grid in grids for atom in leaves(x)}
        index = np.broadcast_to(evaluate(self.formula, known | {T.atom: length}), shape)
        if self.palette is not None:
            return np.take(self.palette, index, mode="clip")
        return index if self.divisor == 1 else index / max(at_length(self.divisor, length), 1)

    def gives(self, array: np.ndarray, symbolic: Shape, length: int) -> bool:
        rendered = self.render(array.shape, symbolic, length).astype(array.dtype)
        return bool(((rendered == array) | ((rendered != rendered) & (array != array))).all())


def describe(arrays: Sequence[np.ndarray], shape: Shape, fit: Fitter) -> Pattern | None:
    """The pattern of an array that was seen once at each of the fitter's lengths."""
    for pattern in _candidates(arrays, shape, fit):
        if all(pattern.gives(array, shape, n) for array, n in zip(arrays, fit.lengths, strict=True)):
            return pattern
    return None


def _is_whole(array: np.ndarray) -> bool:
    if array.dtype.kind == "c":
        return False
    wide = array.astype(float)
    return bool(((np.abs(wide) < 2**31) & (wide == np.round(wide))).all())


def _candidates(arrays: Sequence[np.ndarray], shape: Shape, fit: Fitter) -> Iterator[Pattern]:
    largest = max(arrays, key=np.size)
    if largest.size == 0:
        yield Pattern(0)
        return
    palette, codes = None, largest
    if all(_is_whole(array) for array in arrays):
        codes = largest.astype(np.int64)
        if all(array.size for array in arrays):
            yield from map(Pattern, _affine([array.astype(np.int64) for array in arrays], coordinates(shape), fit))
    else:
        if largest.dtype.kind == "f" and all(array.size and np.isfinite(array).all() for array in arrays):
            yield from _fractions([array.astype(float) for array in arrays], coordinates(shape), fit)
        palette, codes = np.unique(largest, return_inverse=True)
        codes = codes.reshape(largest.shape)
    varying = [axis for axis in range(codes.ndim) if np.diff(codes, axis=axis).any()]
    core = codes[tuple(slice(None) if axis in varying else 0 for axis in range(codes.ndim))]
    xs = [coordinates(shape)[axis] for axis in varying]
    formulas = [int(core)] if not xs else _line(core, xs[0]) if len(xs) == 1 else _band(core, *xs[:2])
    yield from (Pattern(formula, palette) for formula in formulas)
    if palette is not None and len(time_axes(shape)) == 1:
        yield from _tiled(largest, shape)


def _affine(arrays: Sequence[np.ndarray], xs: Shape, fit: Fitter) -> Iterator[Size]:
    """A linear function of the coordinates, then the same one clipped."""
    largest = max(arrays, key=np.size)
    centre = tuple((n - 1) // 2 for n in largest.shape)
    steps = [
        int(largest[(*centre[:axis], i + 1, *centre[axis + 1 :])] - largest[centre]) if n > 1 else 0
        for axis, (i, n) in enumerate(zip(centre, largest.shape, strict=True))
    ]
    uneven: list[tuple[Size, int]] = []
    for axis, x in enumerate(xs):  # a few offsets on an axis of fixed size need not be evenly spaced
        profile = largest[(*centre[:axis], slice(None), *centre[axis + 1 :])] - largest[centre]
        if bounds(x)[1] < _MOST_PIECES and (formula := _pieces(profile, x)) is not None:
            uneven, steps[axis] = [*uneven, (formula, 1)], 0
    centres = [tuple((n - 1) // 2 for n in array.shape) for array in arrays]
    origin = fit([int(array[c]) - int(np.dot(steps, c)) for array, c in zip(arrays, centres, strict=True)])
    if origin is not None:
        linear = combine([(origin, 1), *uneven, *zip(xs, steps, strict=True)])
        yield linear
        lo, hi = fit([array.min() for array in arrays]), fit([array.max() for array in arrays])
        if lo is not None and hi is not None:
            yield clip(linear, lo, hi)


def _fractions(arrays: Sequence[np.ndarray], xs: Shape, fit: Fitter) -> Iterator[Pattern]:
    """`1 / T`, `T - 0.5`, `arange(T) / rate` and the like."""
    values = max(arrays, key=np.size).ravel()
    if not xs and all(0 < array < 1 for array in arrays):
        if (divisor := fit([round(1 / float(array)) for array in arrays])) is not None:
            yield Pattern(1, divisor=divisor)
    step = np.abs(np.diff(values[:2], prepend=0)).max()
    for scale in {2, round(1 / max(step, 1e-6))} - {0, 1}:
        if np.abs(values).max() * scale < 2**31:
            scaled = [np.round(array * scale).astype(np.int64) for array in arrays]
            yield from (Pattern(formula, divisor=scale) for formula in _affine(scaled, xs, fit))


def _pieces(values: np.ndarray, x: Size) -> Size | None:
    """A few linear pieces through `values`, the first and last going on for ever."""
    formula: Size = 0
    start = 0
    for _ in range(_MOST_PIECES):
        steps = np.diff(values[start:])
        step = int(steps[0]) if len(steps) > 1 and steps[0] == steps[1] else 0
        piece = int(values[start]) + step * (x - start)
        formula = select(ge(x, start), piece, formula) if start else piece
        breaks = np.flatnonzero(steps != step)
        if not len(breaks):
            return formula
        start += int(breaks[0]) + 1
    return None


def _line(values: np.ndarray, x: Size) -> Iterator[Size]:
    if (formula := _pieces(values, x)) is not None:
        yield formula
    for cycle in range(2, min(len(values) // 3, 4096) + 1):
        rise = values[cycle] - values[0]
        if values[2 * cycle] - values[cycle] == rise and (values[cycle:] - values[:-cycle] == rise).all():
            if (formula := _pieces(values[:cycle], x % cycle)) is not None:
                yield int(rise) * (x // cycle) + formula
            return


def _band(values: np.ndarray, i: Size, j: Size) -> Iterator[Size]:
    """A matrix that repeats down its diagonal: by lag, by lag between chunks, or row by row within a short cycle."""
    if values.ndim != 2:
        return
    rows = len(values)
    for cycle in range(1, min(min(values.shape) // 2, _LONGEST_PERIOD) + 1):
        if (values[cycle, cycle:] != values[0, :-cycle]).any():
            continue
        if (values[cycle:, cycle:] != values[:-cycle, :-cycle]).any():
            continue
        chunks = values[::cycle, ::cycle]
        by_lag = np.concatenate([chunks[:0:-1, 0], chunks[0]])
        if (formula := _pieces(by_lag, j // cycle - i // cycle + len(chunks) - 1)) is not None:
            yield formula
        total: Size = 0
        for row in range(cycle):
            behind = values[row + cycle : rows : cycle, :cycle][::-1].ravel()
            part = _pieces(np.concatenate([behind, values[row]]), j - cycle * (i // cycle) + len(behind))
            if part is None:
                return
            total = select(eq(i % cycle, row), part, total)
        yield total
        return


def _tiled(array: np.ndarray, shape: Shape) -> Iterator[Pattern]:
    """Arbitrary values that repeat along time."""
    (axis,) = time_axes(shape)
    frames = np.moveaxis(array, axis, 0)
    for cycle in range(1, len(frames) // 3 + 1):
        if np.array_equal(frames[cycle], frames[0]) and np.array_equal(frames[cycle:], frames[:-cycle]):
            index = [x % cycle if a == axis else x for a, x in enumerate(coordinates(shape))]
            yield table(np.moveaxis(frames[:cycle], 0, axis), index)
            return


def table(array: np.ndarray, index: Sequence[Size]) -> Pattern:
    """`array[index]`."""
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    return Pattern(combine(list(zip(index, strides, strict=True))), array.ravel())

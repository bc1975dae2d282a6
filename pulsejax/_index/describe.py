"""Find the expression in its coordinates that gives every element of an array."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._index.coords import Shape, T, at_length, coordinates, time_axes
from pulsejax._index.expr import Expr, Size, bounds, clip, combine, eq, evaluate, ge, leaves, minimum, select
from pulsejax._index.fit import Fitter

_MOST_PIECES = 12
_LONGEST_PERIOD = 128
_MOST_CYCLES = 64  # that look right at their first elements, and are then compared in full
_BLOCK = 2**17  # elements that are checked at once, since a formula takes many int64 arrays of that size


class Pattern(NamedTuple):
    """An array whose elements are `formula / divisor`, or `palette[formula]`.

    The formula equals the elements as numbers, not merely after a cast, and its zeros are positive. Only floats round:
    a quotient does, and so does a number that is the same everywhere, such as the length that a mean divides by.
    """

    formula: Size
    palette: np.ndarray | None = None
    divisor: Size = 1

    def render(self, shape: tuple[int, ...], symbolic: Shape, length: int) -> np.ndarray:
        index = self._formula_at([np.arange(n) for n in shape], symbolic, length)
        if self.palette is not None:
            return np.broadcast_to(np.take(self.palette, index, mode="clip"), shape)
        return np.broadcast_to(index if self.divisor == 1 else index / max(at_length(self.divisor, length), 1), shape)

    def gives(self, array: np.ndarray, symbolic: Shape, length: int, may_round: bool = True) -> bool:
        """Whether this is `array`. Without `may_round`, a whole number must be exact even in a float."""
        ranges = [np.arange(n) for n in array.shape]
        if array.size <= _BLOCK:
            return self._gives_block(array, self._formula_at(ranges, symbolic, length), length, may_round)
        axis = int(np.argmax(array.shape))
        for part in np.array_split(ranges[axis], min(array.size // _BLOCK, array.shape[axis])):
            index = self._formula_at([*ranges[:axis], part, *ranges[axis + 1 :]], symbolic, length)
            if not self._gives_block(array.take(part, axis), index, length, may_round):
                return False
        return True

    def _formula_at(self, ranges: Sequence[np.ndarray], symbolic: Shape, length: int) -> np.ndarray:
        grids = zip(coordinates(symbolic), np.ix_(*ranges), strict=True)
        known = {atom: grid for x, grid in grids for atom in leaves(x)}
        return np.asarray(evaluate(self.formula, known | {T.atom: length}))

    def _gives_block(self, block: np.ndarray, index: np.ndarray, length: int, may_round: bool) -> bool:
        if self.palette is not None:
            return _same_elements(np.take(self.palette, index, mode="clip"), block)
        if _is_integral(block):
            return self.divisor == 1 and bool((index == block).all())
        parts = [index.astype(float), np.array(max(at_length(self.divisor, length), 1), float)]
        with np.errstate(over="ignore"):
            held = [part.astype(block.dtype).real.astype(float) for part in parts]
            quotient = np.asarray(parts[0] / parts[1]).astype(block.dtype)
        if leaves(self.formula) <= {T.atom} and (may_round or self.divisor != 1):
            is_held = all(np.isfinite(part).all() for part in held)
        else:
            is_held = all(map(np.array_equal, held, parts))
        return is_held and _same_elements(quotient, block)


def describe(arrays: Sequence[np.ndarray], shape: Shape, fit: Fitter) -> Pattern | None:
    """The pattern of an array that was seen once at each of the fitter's lengths."""
    for pattern in _candidates(arrays, shape, fit):
        if all(pattern.gives(array, shape, n, may_round=False) for array, n in zip(arrays, fit.lengths, strict=True)):
            return pattern
    return None


def _is_integral(array: np.ndarray) -> bool:
    return np.can_cast(array.dtype, np.int64) or array.dtype.kind == "u"


def _bits(array: np.ndarray) -> np.ndarray:
    """The elements as values that are equal only if their bits are: NaN equals NaN, and -0.0 is not 0.0."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def _same_elements(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and bool((_bits(np.asarray(a)) == _bits(np.asarray(b))).all())


def _as_real(array: np.ndarray) -> np.ndarray | None:
    """The elements as plain numbers that a formula could give: real, finite, and no negative zero."""
    if _is_integral(array):
        return array
    if array.dtype.kind == "c":
        return None if _bits(array.imag).any() else _as_real(array.real)
    wide = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    return wide if np.isfinite(wide).all() and not (np.signbit(wide) & (wide == 0)).any() else None


def _is_whole(array: np.ndarray) -> bool:
    in_range = array.size == 0 or -(2**31) < float(array.min()) <= float(array.max()) < 2**31
    return in_range and (_is_integral(array) or bool((array == np.round(array)).all()))


def _palette(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct elements in rising order, and each element's place among them."""
    distinct = np.unique(_bits(array))
    values = distinct.view(array.dtype)
    order = np.argsort(values.real.astype(float), kind="stable")
    return values[order], np.argsort(order)[np.searchsorted(distinct, _bits(array))]


def _candidates(arrays: Sequence[np.ndarray], shape: Shape, fit: Fitter) -> Iterator[Pattern]:
    largest = max(arrays, key=np.size)
    if largest.size == 0:
        yield Pattern(0)
        return
    reals = [real for array in arrays if (real := _as_real(array)) is not None]
    are_real, are_filled = len(reals) == len(arrays), all(array.size for array in arrays)
    if are_real and all(map(_is_whole, reals)):
        palette, codes = None, max(reals, key=np.size).astype(np.int64)
        if are_filled:
            yield from map(Pattern, _affine(reals, coordinates(shape), fit))
    else:
        if are_real and are_filled and not _is_integral(largest):
            yield from _fractions(reals, coordinates(shape), fit)
        palette, codes = _palette(largest)
    varying = [axis for axis in range(codes.ndim) if (codes != codes.take([0], axis)).any()]
    core = codes[tuple(slice(None) if axis in varying else 0 for axis in range(codes.ndim))]
    xs = [coordinates(shape)[axis] for axis in varying]
    formulas = [int(core)] if not xs else _line(core, xs[0]) if len(xs) == 1 else _band(core, *xs[:2])
    yield from (Pattern(formula, palette) for formula in formulas)
    if palette is not None and len(time_axes(shape)) == 1:
        yield from _tiled(largest, codes, shape)
    if len(time_axes(shape)) == 1 and are_filled:
        yield from _tiled_between_edges(arrays, shape, fit)


def _affine(arrays: Sequence[np.ndarray], xs: Shape, fit: Fitter) -> Iterator[Size]:
    """A linear function of the coordinates, then the same one clipped."""
    largest = max(arrays, key=np.size)
    centre = tuple((n - 1) // 2 for n in largest.shape)
    steps = [
        int(largest[(*centre[:axis], i + 1, *centre[axis + 1 :])]) - int(largest[centre]) if n > 1 else 0
        for axis, (i, n) in enumerate(zip(centre, largest.shape, strict=True))
    ]
    uneven: list[tuple[Size, int]] = []
    for axis, x in enumerate(xs):  # a few offsets on an axis of fixed size need not be evenly spaced
        profile = largest[(*centre[:axis], slice(None), *centre[axis + 1 :])].astype(np.int64) - int(largest[centre])
        if bounds(x)[1] < _MOST_PIECES and (formula := _pieces(profile, x)) is not None:
            uneven, steps[axis] = [*uneven, (formula, 1)], 0
    centres = [tuple((n - 1) // 2 for n in array.shape) for array in arrays]
    origin = fit([int(array[c]) - int(np.dot(steps, c)) for array, c in zip(arrays, centres, strict=True)])
    if origin is not None:
        linear = combine([(origin, 1), *uneven, *zip(xs, steps, strict=True)])
        yield linear
        lo, hi = fit([int(array.min()) for array in arrays]), fit([int(array.max()) for array in arrays])
        if lo is not None and hi is not None:
            yield clip(linear, lo, hi)


def _fractions(arrays: Sequence[np.ndarray], xs: Shape, fit: Fitter) -> Iterator[Pattern]:
    """`1 / T`, `T - 0.5`, `arange(T) / rate` and the like."""
    values = max(arrays, key=np.size).ravel()
    largest = float(np.abs(values).max())
    if not xs and all(0 < array < 1 for array in arrays):
        if (divisor := fit([round(1 / float(array)) for array in arrays])) is not None:
            yield Pattern(1, divisor=divisor)
    step = np.abs(np.diff(values[:2].astype(float), prepend=0)).max()
    for scale in {2, round(1 / max(step, 1e-6))} - {0, 1}:
        if largest * scale < 2**31:
            scaled = [np.round(array.astype(float) * scale) for array in arrays]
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


def _likely_cycles(values: np.ndarray, cycles: np.ndarray) -> list[int]:
    """The shortest of the `cycles` over which `values` rise by the same amount at a sample of places.

    The places are spread out, and include both sides of the first change, which long runs of one value would hide.
    """
    if len(cycles) == 0:
        return []
    steps = np.diff(values)
    change = int(np.argmax(steps != steps[0]))
    for place in (change, change + 1, *np.linspace(0, len(values) - 1, 32, dtype=int)):
        start = np.where(place >= cycles, place - cycles, place)
        cycles = cycles[values[start + cycles] - values[start] == values[cycles] - values[0]]
    return cycles[:_MOST_CYCLES].tolist()


def _line(values: np.ndarray, x: Size) -> Iterator[Size]:
    if (formula := _pieces(values, x)) is not None:
        yield formula
    for cycle in _likely_cycles(values, np.arange(2, min(len(values) // 3, 4096) + 1)):
        rise = values[cycle] - values[0]
        if (values[cycle:] - values[:-cycle] == rise).all():
            if (formula := _pieces(values[:cycle], x % cycle)) is not None:
                yield int(rise) * (x // cycle) + formula
            # Indices that resample: one floor, whose offset is the least that reaches every element.
            yield (int(rise) * x + int((cycle * values[:cycle] - rise * np.arange(cycle)).max())) // cycle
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


def _tiled(array: np.ndarray, codes: np.ndarray, shape: Shape) -> Iterator[Pattern]:
    """Arbitrary values that repeat along time. Equal elements have equal `codes`."""
    (axis,) = time_axes(shape)
    frames, codes = np.moveaxis(array, axis, 0), np.moveaxis(codes, axis, 0).reshape(array.shape[axis], -1)
    digests = codes @ np.arange(1, codes.shape[1] + 1)
    cycles = np.arange(1, len(frames) // 3 + 1)
    for cycle in _likely_cycles(digests, cycles[digests[cycles] == digests[0]]):
        if np.array_equal(codes[cycle:], codes[:-cycle]):
            index = [x % cycle if a == axis else x for a, x in enumerate(coordinates(shape))]
            yield table(np.moveaxis(frames[:cycle], 0, axis), index)
            return


def _tiled_between_edges(arrays: Sequence[np.ndarray], shape: Shape, fit: Fitter) -> Iterator[Pattern]:
    """Values that repeat along time after a head and before a tail, as the envelope of overlapping windows does."""
    (axis,) = time_axes(shape)
    frames = [np.ascontiguousarray(np.moveaxis(array, axis, 0)) for array in arrays]
    rows = [x.reshape(len(x), -1).view(np.uint8) for x in frames]
    longest = int(np.argmax([len(x) for x in rows]))
    third = len(rows[longest]) // 3
    middle = rows[longest][third : 2 * third]
    if third < 2:
        return
    digests = middle @ np.arange(1, middle.shape[1] + 1) ** 2
    cycles = np.arange(1, third // 2 + 1)
    likely = _likely_cycles(digests, cycles[digests[cycles] == digests[0]])
    cycle = next((n for n in likely if np.array_equal(middle[n:], middle[:-n])), None)
    if cycle is None:
        return
    breaks = [np.flatnonzero((x[cycle:] != x[:-cycle]).any(axis=1)) for x in rows]
    head = int(breaks[longest][breaks[longest] < third].max(initial=-1)) + 1
    ends = [int(late[0]) + cycle if len(late := found[found >= head]) else None for found in breaks]
    t, pieces = coordinates(shape)[axis], [frames[longest][: head + cycle]]
    place = select(ge(t, head), head + (t - head) % cycle, t)
    if tails := [x[end:] for x, end in zip(frames, ends, strict=True) if end is not None]:
        start = fit.where([end is not None for end in ends])([end for end in ends if end is not None])
        if not isinstance(start, Expr):
            return
        pieces.append(max(tails, key=len))
        place = select(ge(t, start), head + cycle + minimum(t - start, len(pieces[1]) - 1), place)
    index = [place if a == axis else x for a, x in enumerate(coordinates(shape))]
    yield table(np.moveaxis(np.concatenate(pieces), 0, axis), index)


def table(array: np.ndarray, index: Sequence[Size]) -> Pattern:
    """`array[index]`."""
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    return Pattern(combine(list(zip(index, strides, strict=True))), array.ravel())

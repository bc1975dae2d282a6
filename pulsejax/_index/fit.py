"""Find the expression in T behind integers that were seen at a few lengths."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pulsejax._index.coords import T, at_length
from pulsejax._index.expr import Expr, Size, atoms, combine, maximum, minimum, of_atom, period, slope


class Fitter:
    """Fits one integer after another, each from the terms of earlier ones and at most one new floor."""

    def __init__(self, lengths: Sequence[int], pulse: int, hints: Sequence[int] = ()) -> None:
        self.lengths, self.pulse, self.hints = tuple(lengths), pulse, hints
        self._found: dict[tuple[int, ...], Size | None] = {self.lengths: T}
        self._terms: list[Expr] = [T]
        self._bases: list[Expr] = [T]

    def where(self, present: Sequence[bool]) -> "Fitter":
        """A fitter for some of the lengths only, which shares this one's terms."""
        if all(present):
            return self
        partial = Fitter(list(itertools.compress(self.lengths, present)), self.pulse, self.hints)
        partial._terms, partial._bases = self._terms, self._bases
        return partial

    def __call__(self, values: Sequence[int]) -> Size | None:
        key = tuple(map(int, values))
        if len(set(key)) == 1:
            return key[0]
        if self._found.get(key) is None:
            kinds = self._from_terms, self._with_new_floor, self._shorter_or_longer, self._quadratic
            candidates = itertools.chain.from_iterable(kind(key) for kind in kinds)
            found = self._found[key] = next(candidates, None)
            if isinstance(found, Expr) and slope(found, T) is not None:
                self._terms += [of_atom(a) for a, _ in found.terms if of_atom(a) not in self._terms]
                if slope(found, T):
                    self._bases.append(found)
        return self._found[key]

    def untested_lengths(self, jumps: int) -> list[int]:
        """Lengths that would pin each floor down: the two sides of a few of its jumps in a row."""
        wanted: list[int] = []
        for term in self._terms:
            for floor in (of_atom(a) for a in atoms(term) if a.kind == "div"):
                cycle, start = period(floor, T), min(self.lengths)
                jump = _first_jump(floor, start, start + cycle)
                seen = {n % (jumps * cycle) for n in (*self.lengths, *wanted)}
                sides = (jump + k * cycle - side for k in range(jumps) for side in (1, 0))
                wanted += [n for n in sides if n % (jumps * cycle) not in seen]
        return wanted

    def _column(self, e: Size) -> np.ndarray:
        return np.array([at_length(e, n) for n in self.lengths], float)

    def _solve(self, values: tuple[int, ...], terms: Sequence[Size]) -> Iterator[Size]:
        matrix = np.stack([self._column(term) for term in terms], axis=1)
        target = np.array(values, float)
        factors = np.linalg.lstsq(matrix - matrix[0], target - target[0], rcond=None)[0]
        e = combine([(term, round(factor)) for term, factor in zip(terms, factors, strict=True)])
        e += values[0] - at_length(e, self.lengths[0])
        if all(at_length(e, n) == value for n, value in zip(self.lengths, values, strict=True)):
            yield e

    def _from_terms(self, values: tuple[int, ...]) -> Iterator[Size]:
        for count in (1, 2):
            for terms in itertools.combinations(reversed(self._terms), count):
                yield from self._solve(values, terms)
        for base in reversed(self._bases):
            yield from self._solve(values, (base,))
        for first, second in itertools.combinations(reversed(self._bases[-8:]), 2):
            yield from self._solve(values, (first, second))

    def _shorter_or_longer(self, values: tuple[int, ...]) -> Iterator[Size]:
        """As when branches that round differently are cut, or padded, to one length."""
        for first, second in itertools.combinations(reversed(self._bases[-24:]), 2):
            if slope(first - second, T) == 0:
                for extreme in (minimum(first, second), maximum(first, second)):
                    for others in ((), (first,), (second,)):
                        yield from self._solve(values, (extreme, *others))

    def _quadratic(self, values: tuple[int, ...]) -> Iterator[Size]:
        for term in reversed(self._terms):
            yield from self._solve(values, (term * term, term))

    def _with_new_floor(self, values: tuple[int, ...]) -> Iterator[Size]:
        bases = list({base - base.const: base for base in self._bases}.values())[::-1][:6]
        bases += [term for term in self._terms[::-1] if term not in bases]
        for fits_pulse in (True, False):
            for with_base, base in itertools.product((False, True), bases):
                rate = (slope(base, T) or 0) * self.pulse
                if fits_pulse:
                    divisors = [d for d in range(2, int(rate) + 1) if rate % d == 0]
                else:
                    divisors = [d for d in dict.fromkeys([*range(2, 33), *self.hints]) if rate % d]
                for divisor in divisors:
                    for offset in self._offsets(values, base, divisor, with_base):
                        floor = (base + offset) // divisor
                        yield from self._solve(values, [floor, base] if with_base else [floor])

    def _offsets(self, values: tuple[int, ...], base: Expr, divisor: int, with_base: bool) -> list[int]:
        """The likeliest offset of those at which `(base + offset) // divisor` explains the values, if any does."""
        column = self._column(base)
        floors = (column + np.arange(divisor)[:, None]) // divisor
        others = [np.ones_like(column), column - column[0]] if with_base else [np.ones_like(column)]
        known, _ = np.linalg.qr(np.stack(others, axis=1))
        floors, target = (x - x @ known @ known.T for x in (floors, np.array(values, float)))
        factors = np.round(floors @ target / np.maximum((floors**2).sum(axis=1), 1e-9))
        fitting = np.flatnonzero((factors != 0) & (np.abs(factors[:, None] * floors - target).max(axis=1) < 1e-3))
        usual = [int(offset) for offset in fitting if offset in (0, divisor - 1)]
        return usual[:1] or [int(offset) for offset in fitting[len(fitting) // 2 :][:1]]


def _first_jump(floor: Expr, lo: int, hi: int) -> int:
    before = at_length(floor, lo)
    while hi - lo > 1:
        middle = (lo + hi) // 2
        lo, hi = (middle, hi) if at_length(floor, middle) == before else (lo, middle)
    return hi

"""Find the expression in T behind integers that were seen at a few lengths."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from pulsejax._index.coords import T, at_length
from pulsejax._index.expr import Expr, Size, atoms, combine, evaluate, maximum, minimum, of_atom, period, slope


class Fitter:
    """Fits one integer after another, each from the terms of earlier ones and at most one new floor."""

    def __init__(self, lengths: Sequence[int], pulse: int, hints: Sequence[int] = ()) -> None:
        self.lengths, self.pulse, self.hints = tuple(lengths), pulse, hints
        self._found: dict[tuple[int, ...], Size | None] = {self.lengths: T}
        self._terms: list[Expr] = [T]
        self._bases: list[Expr] = [T]
        self._ratios: set[Size] = set()

    def where(self, present: Sequence[bool]) -> "Fitter":
        """A fitter for some of the lengths only, which shares this one's terms."""
        if all(present):
            return self
        partial = Fitter(list(itertools.compress(self.lengths, present)), self.pulse, self.hints)
        partial._terms, partial._bases, partial._ratios = self._terms, self._bases, self._ratios
        return partial

    def __call__(self, values: Sequence[int]) -> Size | None:
        key = tuple(map(int, values))
        if len(set(key)) == 1:
            return key[0]
        if self._found.get(key) is None:
            kinds = self._from_terms, self._with_new_floor, self._shorter_or_longer, self._quadratic, self._at_a_ratio
            candidates = itertools.chain.from_iterable(kind(key) for kind in kinds)
            found = self._found[key] = next(candidates, None)
            if isinstance(found, Expr) and slope(found, T) is not None:
                self._terms += [of_atom(a) for a, _ in found.terms if of_atom(a) not in self._terms]
                if slope(found, T):
                    self._bases.append(found)
        return self._found[key]

    def untested_lengths(self, jumps: int, modulus: int = 1, remainder: int = 0) -> list[int]:
        """Lengths that would pin each floor down: the two sides of a few of its jumps in a row."""
        wanted: list[int] = []
        for term in self._terms:
            for floor in (of_atom(a) for a in atoms(term) if a.kind == "div"):
                cycle, start = period(floor, T), min(self.lengths)
                jump = _first_jump(floor, start, start + cycle)
                pair = [jump - 1, jump]
                if abs((slope(floor, T) or Fraction(0)).numerator) > 1:  # most of its jumps leave the offset some slack
                    cycle = math.lcm(cycle, modulus)
                    pair = _tightest(floor, np.arange(start + (remainder - start) % modulus, start + cycle, modulus))
                seen = {n % (jumps * cycle) for n in (*self.lengths, *wanted)}
                sides = (n + k * cycle for k in range(jumps) for n in pair)
                wanted += [n for n in sides if n % (jumps * cycle) not in seen]
                if floor in self._ratios and max(self.lengths) < 3 * start:  # nearby, any curve passes for some ratio
                    wanted += [n + -(-3 * start // cycle) * cycle for n in pair]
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

    def _at_a_ratio(self, values: tuple[int, ...]) -> Iterator[Size]:
        """`(p * base + offset) // q`, the length after resampling. First the ratios that suit the pulse."""
        bases = [T, *(base for base in self._bases[:0:-1][:6] if slope(base, T))]
        factors = dict.fromkeys([math.gcd(*(value - values[0] for value in values)), 1])
        suited = [(base, int(abs(slope(base, T) or Fraction(0)) * self.pulse)) for base in bases]
        others = [(base, divisor) for divisor in (*range(2, 33), *self.hints) for base in bases]
        for (base, divisor), factor in itertools.product(suited + others, factors):
            column, counts = self._column(base).astype(np.int64), np.array(values) // factor
            first, last = np.argmin(column), np.argmax(column)
            nearest = round((counts[last] - counts[first]) * divisor / max(column[last] - column[first], 1))
            for numerator in (nearest, nearest - 1, nearest + 1) if divisor > 1 and nearest else ():
                common = math.gcd(numerator, divisor)
                p, q = numerator // common, divisor // common
                slack = q * counts - p * column
                if offsets := range(slack.max(), slack.min() + q):
                    usual = [offset for offset in offsets if offset % q in (0, q - 1)]
                    floor = (p * base + (usual[0] if usual else offsets[len(offsets) // 2])) // q
                elif q % 2 == 0:  # round() takes a tie to the even side
                    floor = (p * base + 3 * q // 2 - 1) // (2 * q) + (p * base + q // 2) // (2 * q)
                else:
                    continue
                self._ratios.update(map(of_atom, atoms(floor)))
                yield from self._solve(values, [floor])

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


def _tightest(floor: Expr, lengths: np.ndarray) -> list[int]:
    """The lengths at which the floor drops the most and the least."""
    dividend, divisor = floor.atom.args
    remainders = evaluate(dividend - divisor * floor, {T.atom: lengths})
    return [int(lengths[np.argmax(remainders)]), int(lengths[np.argmin(remainders)])]


def _first_jump(floor: Expr, lo: int, hi: int) -> int:
    before = at_length(floor, lo)
    while hi - lo > 1:
        middle = (lo + hi) // 2
        lo, hi = (middle, hi) if at_length(floor, middle) == before else (lo, middle)
    return hi

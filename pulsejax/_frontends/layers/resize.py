"""Interpolation along one axis. Positions are exact fractions where they can be, so they do not drift with time."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pulsejax._frontends.layers.indexing import along, on_axis

HALF = Fraction(1, 2)
# Whether a position rounds up, given how far it lies past a sample.
ROUNDS_UP = {
    "floor": None,
    "ceil": lambda past: past > 0,
    "round_prefer_floor": lambda past: past > 0.5,
    "round_prefer_ceil": lambda past: past >= 0.5,
}


def fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, if there is one."""
    simple = Fraction(float(number)).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(number) else Fraction(float(number))


class Grid(NamedTuple):
    """Output `i` of `size` lies at `(i + before) * step + after` in the input."""

    size: int
    step: Fraction
    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)
    in_float32: bool = False

    @classmethod
    def centred(cls, size: int, step: Fraction) -> "Grid":
        return cls(size, step, HALF, -HALF)

    @classmethod
    def cornered(cls, size: int, length: int) -> "Grid":
        return cls(size, Fraction(length - 1, size - 1) if size > 1 else Fraction(0))

    def locate(self, index: Any) -> tuple[Any, Any]:
        """For an array of outputs: the sample at or before each, and how far past it the output lies."""
        start = self.before * self.step + self.after
        unit = math.lcm(self.step.denominator, start.denominator)
        if self.in_float32 or (self.size * self.step + abs(start) + 1) * unit >= 2**31:
            step, before, after = map(np.float32, (self.step, self.before, self.after))
            position = (index.astype(np.float32) + before) * step + after
            return (position // 1).astype(np.int32), position % 1
        position = index * int(self.step * unit) + int(start * unit)
        return position // unit, position % unit / unit


def _read(x: Array, axis: int, index: Array) -> Array:
    return x[along(axis, x, jnp.clip(index, 0, x.shape[axis] - 1))]


def nearest(x: Array, axis: int, grid: Grid, rounding: str = "floor") -> Array:
    def sources(index: Any) -> Any:
        (sample, past), rounds_up = grid.locate(index), ROUNDS_UP[rounding]
        return sample if rounds_up is None else sample + rounds_up(past)

    factor = grid.step.denominator
    is_whole_factor = grid.step.numerator == 1 and grid.size == factor * x.shape[axis] and not grid.in_float32
    if is_whole_factor and not sources(np.array([0, factor - 1])).any():
        return jnp.repeat(x, factor, axis)
    return _read(x, axis, sources(jnp.arange(grid.size)))


def linear(x: Array, axis: int, grid: Grid) -> Array:
    sample, past = grid.locate(jnp.arange(grid.size))
    past = on_axis(past.astype(x.dtype), axis, x.ndim)
    return _read(x, axis, sample) * (1 - past) + _read(x, axis, sample + 1) * past


def cubic(x: Array, axis: int, grid: Grid, slope: float = -0.75) -> Array:
    """Keys' cubic convolution, whose kernel has this `slope` one sample from its centre."""
    sample, past = grid.locate(jnp.arange(grid.size))
    past = on_axis(past.astype(x.dtype), axis, x.ndim)
    near = lambda d: ((slope + 2) * d - (slope + 3)) * d * d + 1
    far = lambda d: slope * (d - 1) * (d - 2) ** 2
    weights = [far(1 + past), near(past), near(1 - past), far(2 - past)]
    first, *others = (weight * _read(x, axis, sample + k) for k, weight in enumerate(weights, -1))
    return sum(others, first)

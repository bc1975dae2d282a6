"""Fourier transforms as small products: Cooley and Tukey's split, down to sizes whose matrices are cheap."""

import math
import operator

import numpy as np
from jax import lax

from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.rules.complex_numbers import bilinear, with_imaginary
from pulsejax._lower.native.translate import COMPLEX, Parts, Unsupported, rule
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn

_LARGEST_DIRECT, _LARGEST_PRIME = 32, 2048


def _roots(rows: int, columns: int, n: int, sign: int, dtype: np.dtype, scale: float = 1) -> Parts:
    turns = np.outer(np.arange(rows), np.arange(columns)) % n / n
    roots = np.exp(sign * 2j * np.pi * turns)
    roots = np.where(turns * 4 % 1 == 0, roots.round(), roots) * scale  # so that a real spectrum's ends are real
    return constant(roots.real, dtype), constant(roots.imag, dtype)


def _transform(b: Builder, eqn: Eqn, x: Parts, axis: int, sign: int, scale: float = 1) -> Parts:
    shape, dtype = x[0].shape, x[0].dtype
    n, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    first = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
    if n <= _LARGEST_DIRECT or first == 1:
        if n > _LARGEST_PRIME:
            raise Unsupported(f"an FFT whose size has the prime factor {n}", eqn.line)

        def product(part: View, matrix: View) -> View:
            places = [len(shape) if a == axis else a for a in range(len(shape))]
            operands = part.broadcast((*shape, n), places), matrix.broadcast((*shape, n), [axis, len(shape)])
            return b.reduce("add", operator.mul, operands, 1)

        return bilinear(b, product, x, _roots(n, n, n, sign, dtype, scale))
    # Input `second * i + j` reaches output `k + first * m` through a transform over i, a twiddle, and one over j.
    second = n // first
    grid = (*before, first, second, *after)
    x = _transform(b, eqn, tuple(b.reshape(part, grid) for part in x), axis, sign)
    twiddles = tuple(part.broadcast(grid, [axis, axis + 1]) for part in _roots(first, second, n, sign, dtype))
    x = bilinear(b, lambda p, q: b.apply("mul", p, q), x, twiddles)
    x = _transform(b, eqn, tuple(part.moved(axis + 1, axis) for part in x), axis, sign, scale)
    return tuple(b.reshape(part, shape) for part in x)


def _whole_spectrum(b: Builder, half: Parts, n: int) -> Parts:
    """Of a real signal. Its first and middle bins count as real, whatever they hold."""
    real, imaginary = half
    axis, inner = len(real.shape) - 1, (n - 1) // 2
    zero = constant(0, real.dtype).broadcast((*real.shape[:-1], 1))
    middle, kept = zero.sliced(axis, 0, 1 - n % 2), imaginary.sliced(axis, 1, inner)
    mirrored = real.sliced(axis, inner, inner, -1), b.apply("neg", kept.flipped(axis))
    return b.concatenate([real, mirrored[0]], axis), b.concatenate([zero, kept, middle, mirrored[1]], axis)


@rule(COMPLEX, "fft")
def _fft(b: Builder, eqn: Eqn, x: Parts) -> list[Parts]:
    kind, lengths = eqn.params["fft_type"], eqn.params["fft_lengths"]
    last = len(x[0].shape) - 1
    axes = range(last + 1 - len(lengths), last + 1)
    if kind in (lax.FftType.FFT, lax.FftType.RFFT):
        for axis in reversed(axes):
            x = with_imaginary(_transform(b, eqn, x, axis, -1))
            if kind == lax.FftType.RFFT and axis == last:
                x = tuple(part.sliced(last, 0, lengths[-1] // 2 + 1) for part in x)
        return [x]
    for axis, n in zip(axes, lengths, strict=True):
        x = _whole_spectrum(b, x, n) if kind == lax.FftType.IRFFT and axis == last else x
        x = _transform(b, eqn, x, axis, 1, 1 / n)
    return [x[:1] if kind == lax.FftType.IRFFT else x]

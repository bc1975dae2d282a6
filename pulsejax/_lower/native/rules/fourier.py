"""Fourier transforms as small products: Cooley and Tukey's split, down to sizes whose matrices are cheap."""

import operator

import numpy as np
from jax import lax

from pulsejax._lower.flat.complex_numbers import bilinear, times
from pulsejax._lower.flat.expressions import Expr, where
from pulsejax._lower.flat.graphs import Unsupported, rule
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.translate import COMPLEX, Parts
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn

_RADIX, _LARGEST_DIRECT, _LARGEST_PRIME = 16, 20, 512


def _roots(steps: np.ndarray, n: int, sign: int) -> np.ndarray:
    """Quarter turns are exact, so that the ends of a real signal's spectrum are real."""
    roots = np.exp(sign * 2j * np.pi * (steps % n) / n)
    return np.where(4 * steps % n == 0, roots.round(), roots)


def _table(values: np.ndarray, dtype: np.dtype) -> Parts:
    return constant(values.real, dtype), constant(values.imag, dtype)


def _transform(b: Builder, eqn: Eqn, x: Parts, axis: int, sign: int, scale: float = 1) -> Parts:
    shape, dtype = x[0].shape, x[0].dtype
    n, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    factors = [k for k in range(2, n) if n % k == 0]
    if n <= _LARGEST_DIRECT or not factors:
        if n > _LARGEST_PRIME:
            raise Unsupported(f"an FFT whose size has the prime factor {n}", eqn)

        def product(part: View, matrix: View) -> View:
            places = [len(shape) if a == axis else a for a in range(len(shape))]
            operands = part.broadcast((*shape, n), places), matrix.broadcast((*shape, n), [axis, len(shape)])
            return b.reduce("add", operator.mul, operands, 1)

        return bilinear(b.apply, product, x, _table(scale * _roots(np.outer(range(n), range(n)), n, sign), dtype))
    # Input `second * i + j` reaches output `k + first * m` through a transform over i, a twiddle, and one over j.
    # The first transform leaves k innermost, so no pass has to transpose.
    first = max((k for k in factors if k <= _RADIX), default=factors[0])
    second = n // first
    x = tuple(b.reshape(part, (*before, first, second, *after)).moved(axis + 1, axis) for part in x)
    x = _transform(b, eqn, x, axis + 1, sign)
    twiddles = _table(_roots(np.outer(range(second), range(first)), n, sign), dtype)
    x = b.map_all(times, *x, *(part.broadcast(x[0].shape, [axis, axis + 1]) for part in twiddles))
    return tuple(b.reshape(part, shape) for part in _transform(b, eqn, x, axis, sign, scale))


def _untangled(b: Builder, x: Parts, sign: int) -> Parts:
    """Between the spectrum of a real signal, and that of its even and odd samples taken as one complex signal."""
    bins, dtype = x[0].shape[-1], x[0].dtype
    turned = sign * 1j * _roots(np.arange(bins), 2 * (bins - 1), sign)

    def mixed(*xs: Expr) -> tuple[Expr, Expr]:
        own, mirrored = times(*xs[:4]), times(xs[4], -xs[5], *xs[6:])
        return own[0] + mirrored[0], own[1] + mirrored[1]

    mirror = (part.flipped(-1) for part in x)
    return b.map_all(mixed, *x, *_table((1 + turned) / 2, dtype), *mirror, *_table((1 - turned) / 2, dtype))


def _of_real(b: Builder, eqn: Eqn, x: View) -> Parts:
    n, axis = x.shape[-1], len(x.shape) - 1
    if n % 2 or n <= _LARGEST_DIRECT:
        return tuple(part.sliced(axis, 0, n // 2 + 1) for part in _transform(b, eqn, (x,), axis, -1))
    half = _transform(b, eqn, (x.sliced(axis, 0, n // 2, 2), x.sliced(axis, 1, n // 2, 2)), axis, -1)
    return _untangled(b, tuple(b.concatenate([part, part.sliced(axis, 0, 1)], axis) for part in half), -1)


def _to_real(b: Builder, eqn: Eqn, x: Parts, n: int) -> View:
    """The first and middle bins count as real, whatever they hold."""
    axis, inner = len(x[0].shape) - 1, (n - 1) // 2
    is_real = constant(2 * np.arange(n // 2 + 1) % n == 0)
    real, imaginary = x[0], b.map(lambda is_real, part: where(is_real, 0, part), is_real, x[1])
    if n % 2 or n <= _LARGEST_DIRECT:
        mirrors = real.sliced(axis, inner, inner, -1), b.apply("neg", imaginary.sliced(axis, inner, inner, -1))
        whole = tuple(b.concatenate(pair, axis) for pair in zip((real, imaginary), mirrors, strict=True))
        return _transform(b, eqn, whole, axis, 1, 1 / n)[0]
    half = tuple(part.sliced(axis, 0, n // 2) for part in _untangled(b, (real, imaginary), 1))
    samples = [b.reshape(part, (*part.shape, 1)) for part in _transform(b, eqn, half, axis, 1, 2 / n)]
    return b.reshape(b.concatenate(samples, axis + 1), (*real.shape[:-1], n))


@rule(COMPLEX, "fft")
def _fft(b: Builder, eqn: Eqn, x: Parts) -> list[Parts]:
    kind, lengths = eqn.params["fft_type"], eqn.params["fft_lengths"]
    is_forward = kind in (lax.FftType.FFT, lax.FftType.RFFT)
    axes = list(enumerate(lengths, len(x[0].shape) - len(lengths)))
    if kind == lax.FftType.RFFT:
        x = _of_real(b, eqn, x[0])
    for axis, n in axes if kind in (lax.FftType.FFT, lax.FftType.IFFT) else axes[:-1]:
        x = _transform(b, eqn, x, axis, -1) if is_forward else _transform(b, eqn, x, axis, 1, 1 / n)
    return [(_to_real(b, eqn, x, lengths[-1]),) if kind == lax.FftType.IRFFT else x]

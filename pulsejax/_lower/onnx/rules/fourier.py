"""Fourier transforms. ONNX Runtime's DFT is slow, so a short one is a product with its matrix."""

import functools

import numpy as np
from jax import lax

from pulsejax._lower.flat.complex_numbers import bilinear
from pulsejax._lower.flat.expressions import FLOAT64
from pulsejax._lower.flat.graphs import rule
from pulsejax._lower.onnx.builder import Builder, Tensor
from pulsejax._lower.onnx.elements import applied, converted
from pulsejax._lower.onnx.rules.windows import matmul
from pulsejax._lower.onnx.translate import COMPLEX, Parts, parts
from pulsejax._trace.graph import Eqn

_LARGEST_MATRIX = 1024


def _times(b: Builder, x: Parts, matrix: np.ndarray) -> Parts:
    factors = tuple(b.constant(part.astype(x[0].dtype)) for part in (matrix.real, matrix.imag))
    return bilinear(functools.partial(applied, b), functools.partial(matmul, b), x, factors)


def _dft(b: Builder, x: Parts, is_inverse: bool) -> Parts:
    """In float64, since ONNX Runtime loses digits unless the size is a power of two."""
    shape, n = x[0].shape, x[0].shape[-1]
    pairs = b.concatenate([b.reshape(converted(b, part, FLOAT64), (x[0].size // n, n, 1)) for part in x], 2)
    y = b.op("DFT", [pairs], (*pairs.shape[:2], 2), inverse=int(is_inverse), axis=1)
    return tuple(converted(b, b.reshape(part, shape), x[0].dtype) for part in b.split(y, [1, 1], 2))


def _of_complex(b: Builder, x: Parts, is_inverse: bool) -> Parts:
    if (n := x[0].shape[-1]) > _LARGEST_MATRIX:
        return _dft(b, x, is_inverse)
    return _times(b, x, np.fft.ifft(np.eye(n)) if is_inverse else np.fft.fft(np.eye(n)))


def _of_real(b: Builder, x: Tensor) -> Parts:
    if (n := x.shape[-1]) > _LARGEST_MATRIX:
        return tuple(b.slice(part, {len(x.shape) - 1: range(n // 2 + 1)}) for part in _dft(b, (x,), False))
    return _times(b, (x,), np.fft.rfft(np.eye(n)))


def _to_real(b: Builder, x: Parts, n: int) -> Tensor:
    """The first and middle bins count as real, whatever they hold."""
    (real, imaginary), axis, inner = x, len(x[0].shape) - 1, range(1, (n + 1) // 2)
    if not inner:
        return _times(b, (real,), np.fft.irfft(np.eye(n // 2 + 1), n))[0]
    imaginary = b.slice(imaginary, {axis: inner})
    if n <= _LARGEST_MATRIX:
        bins = np.eye(n // 2 + 1)
        return _times(b, (b.concatenate([real, imaginary], axis),), np.fft.irfft([*bins, *1j * bins[inner]], n))[0]
    (zero,) = parts(b, np.zeros((*real.shape[:-1], 1), real.dtype))
    mirrors = b.slice(real, {axis: inner[::-1]}), applied(b, "neg", b.slice(imaginary, {axis: range(len(inner))[::-1]}))
    middle = [] if n % 2 else [zero]
    whole = b.concatenate([real, mirrors[0]], axis), b.concatenate([zero, imaginary, *middle, mirrors[1]], axis)
    return _dft(b, whole, True)[0]


@rule(COMPLEX, "fft")
def _fft(b: Builder, eqn: Eqn, x: Parts) -> list[Parts]:
    kind, lengths, rank = eqn.params["fft_type"], eqn.params["fft_lengths"], len(x[0].shape)
    if kind == lax.FftType.RFFT:
        x = _of_real(b, x[0])
    for axis in range(rank - len(lengths), rank if kind in (lax.FftType.FFT, lax.FftType.IFFT) else rank - 1):
        moved = tuple(b.move(part, axis, -1) for part in x)
        x = tuple(
            b.move(part, -1, axis) for part in _of_complex(b, moved, kind in (lax.FftType.IFFT, lax.FftType.IRFFT))
        )
    return [(_to_real(b, x, lengths[-1]),) if kind == lax.FftType.IRFFT else x]

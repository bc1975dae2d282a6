"""ATen's signal processing: Fourier transforms, framing and interpolation."""

import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pulsejax._frontends.layers import indexing, resize, spectral, windows
from pulsejax._frontends.torch.rule import Out, Rule, table


def _fourier(transform: Callable[..., Array]) -> Rule:
    return lambda out, x, size, axes, norm: transform(x, size, axes, norm)


def _centred_window(window: Array | None, size: int, window_size: int | None, dtype: Any) -> Array:
    window = jnp.ones(window_size or size, jnp.finfo(dtype).dtype) if window is None else window
    before = (size - len(window)) // 2
    return indexing.pad(window, [(before, size - len(window) - before)])


def _stft(out: Out, x: Array, size: int, hop: int | None, window_size: Any, window: Any, *settings: Any) -> Array:
    normalized, _, _, align_to_window = settings
    if align_to_window:
        raise NotImplementedError("align_to_window")
    window, norm = _centred_window(window, size, window_size, x.dtype), "ortho" if normalized else None
    is_complex = jnp.issubdtype(out.dtype, jnp.complexfloating)
    z = spectral.stft(x, window, hop or size // 4, out.shape[x.ndim - 1] != size, norm).swapaxes(-1, -2)
    return z if is_complex else spectral.as_pairs(z)


def _istft(out: Out, z: Array, size: int, hop: int | None, window_size: Any, window: Any, *settings: Any) -> Array:
    center, normalized, _, _, is_complex = settings
    window, norm = _centred_window(window, size, window_size, z.dtype), "ortho" if normalized else None
    total, envelope = spectral.istft(z.swapaxes(-1, -2), window, hop or size // 4, not is_complex, norm)
    start = size // 2 if center else 0
    crop = [(-start, out.shape[-1] + start - len(envelope))]
    return indexing.pad(total, crop) / indexing.pad(envelope, crop, value=1)


def _steps(out: Out, x: Array, scales: Any) -> Iterator[tuple[int, int, Fraction]]:
    """Each axis that changes, its new size, and the distance between its new samples."""
    for axis in range(2, x.ndim):
        step = 1 / resize.fraction(scales[axis - 2]) if scales else Fraction(x.shape[axis], out.shape[axis])
        if (step, out.shape[axis]) != (1, x.shape[axis]):
            yield axis, out.shape[axis], step


def _nearest(offset: Fraction, out: Out, x: Array, _: Any, scales: Any) -> Array:
    for axis, size, step in _steps(out, x, scales):
        # At some ratios PyTorch's float32 picks the sample before the exact one. There, round as it does.
        grid, index = resize.Grid(size, step, offset), np.arange(4096 * min(step.denominator, 16))
        rounded = grid._replace(in_float32=True)
        x = resize.nearest(x, axis, grid if (grid.locate(index)[0] == rounded.locate(index)[0]).all() else rounded)
    return x


def _smooth(interpolate: Callable[..., Array], out: Out, x: Array, _: Any, corners: bool, scales: Any) -> Array:
    for axis, size, step in _steps(out, x, scales):
        if interpolate is resize.linear and size == x.shape[axis]:
            continue  # PyTorch copies, whatever the scale
        x = interpolate(
            x, axis, resize.Grid.cornered(size, x.shape[axis]) if corners else resize.Grid.centred(size, step)
        )
    return x


_FOURIER = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn".split()
RULES = table(
    {
        **{f"fft_{name}": _fourier(getattr(jnp.fft, name)) for name in _FOURIER},
        **{f"upsample_nearest{rank}d.vec": functools.partial(_nearest, Fraction(0)) for rank in (1, 2, 3)},
        **{f"_upsample_nearest_exact{rank}d.vec": functools.partial(_nearest, resize.HALF) for rank in (1, 2, 3)},
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": functools.partial(
            _smooth, resize.linear
        ),
        "upsample_bicubic2d.vec": functools.partial(_smooth, resize.cubic),
        "unfold": lambda out, x, axis, size, hop: jnp.moveaxis(
            windows.frames(x, axis, size, hop), axis % x.ndim + 1, -1
        ),
        "stft": _stft,
        "istft": _istft,
    }
)

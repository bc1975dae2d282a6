"""ONNX's signal processing: Fourier transforms and interpolation."""

import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers import resize, spectral
from pulsejax._frontends.onnx.rule import DISPUTED, Rule, number, require


def _samples(x: Array) -> Array:
    return spectral.as_complex(x) if x.shape[-1] == 2 else x[..., 0]


def _dft(x: Array, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int) -> Array:
    default = 1 if opset < 20 else -2
    axis = (default if axis is None else number(axis)) % x.ndim
    if inverse and onesided:
        return jnp.fft.irfft(_samples(x), number(length), axis)[..., None].astype(x.dtype)
    if inverse or (x.shape[-1] == 2 and not onesided):
        z = (jnp.fft.ifft if inverse else jnp.fft.fft)(_samples(x), number(length), axis)
    else:
        z = jnp.fft.rfft(_samples(x), number(length), axis)
    if not (inverse or onesided or x.shape[-1] == 2):  # half the work, and the spectrum is exactly symmetric
        inner = lax.slice_in_dim(z, 1, ((number(length) or x.shape[axis]) + 1) // 2, axis=axis)
        z = jnp.concatenate([z, jnp.flip(inner, axis).conj()], axis)
    return spectral.as_pairs(z).astype(x.dtype)


def _stft(x: Array, hop: Any, window: Array | None = None, size: Any = None, *, onesided: int = 1) -> Array:
    if window is None and size is None:
        raise NotImplementedError("neither window nor frame_length")
    window = jnp.ones(number(size), x.dtype) if window is None else window
    return spectral.as_pairs(spectral.stft(_samples(x), window, number(hop), bool(onesided))).astype(x.dtype)


def _grid(transformation: str, length: int, size: int, scale: Fraction) -> resize.Grid:
    if transformation == "align_corners":
        if length * scale != size:
            raise NotImplementedError(f"align_corners at a size that is rounded, {DISPUTED},")
        return resize.Grid.cornered(size, length)
    if transformation == "asymmetric":
        return resize.Grid(size, 1 / scale)
    if transformation == "pytorch_half_pixel" and size == 1:
        return resize.Grid(size, Fraction(0))
    grid = resize.Grid.centred(size, 1 / scale)
    if transformation == "half_pixel_symmetric":
        return grid._replace(after=grid.after + (length - size / scale) / 2)
    return grid


def _resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Any = None,
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> Array:
    transformations = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric".split()
    if opset < 11:
        raise NotImplementedError(f"opset {opset}, whose rounding is not specified,")
    require(
        mode=(mode, "nearest", "linear", "cubic"),
        coordinate_transformation_mode=(coordinate_transformation_mode, *transformations),
        nearest_mode=(nearest_mode, *resize.ROUNDS_UP),
        antialias=(antialias, 0),
        exclude_outside=(exclude_outside, 0),
        keep_aspect_ratio_policy=(keep_aspect_ratio_policy, "stretch"),
    )
    if mode != "nearest" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError(f"mode={mode!r} on integers")
    for k, axis in enumerate(axes or range(x.ndim)):
        length = x.shape[axis]
        scale = Fraction(sizes[k], length) if sizes else resize.fraction(scales[k])
        if scale != 1:
            grid = _grid(coordinate_transformation_mode, length, math.floor(length * scale), scale)
            if mode == "nearest":
                x = resize.nearest(x, axis, grid, nearest_mode)
            else:
                x = resize.linear(x, axis, grid) if mode == "linear" else resize.cubic(x, axis, grid, cubic_coeff_a)
    return x


def _upsample(x: Array, scales: list[float], *, mode: str = "nearest") -> Array:
    return _resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor", opset=11
    )


RULES = {
    "Upsample": Rule(_upsample, "scales"),
    "DFT": Rule(_dft, "length axis"),
    "STFT": Rule(_stft, "hop size"),
    "Resize": Rule(_resize, "scales sizes"),
}

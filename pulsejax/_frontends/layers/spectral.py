"""The short-time Fourier transform, between [..., samples] and [..., frames, bins]."""

import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers.windows import frames, overlap_add


def as_complex(pairs: Array) -> Array:
    return lax.complex(pairs[..., 0], pairs[..., 1])


def as_pairs(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], -1)


def stft(x: Array, window: Array, hop: int, onesided: bool, norm: str | None = None) -> Array:
    transform = jnp.fft.rfft if onesided else jnp.fft.fft
    return transform(frames(x, -1, len(window), hop) * window, norm=norm)


def istft(z: Array, window: Array, hop: int, real: bool, norm: str | None) -> tuple[Array, Array]:
    """The overlapped frames, and the window's envelope. Crop both before dividing: its ends may be zero."""
    size, count = len(window), z.shape[-2]
    pieces = jnp.fft.irfft(z[..., : size // 2 + 1], size, norm=norm) if real else jnp.fft.ifft(z, norm=norm)
    length = size + hop * (count - 1)
    envelope = overlap_add(jnp.broadcast_to(window * window.conj(), (count, size)), 0, length, hop)
    return overlap_add(pieces * window, -2, length, hop), envelope

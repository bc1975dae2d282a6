"""A few numbers that stand for large arrays. Unlike a digest, they change little when the arrays are only rounded."""

import functools
import hashlib
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Sketch = list[float]  # the size that a difference is measured against, and then projections

_BLOCK, _PROJECTIONS = 2**16, 4


def noise(label: str, count: int) -> np.ndarray:
    """Uniform between 0 and 1, and the same under every version of everything."""
    return (np.frombuffer(hashlib.shake_128(label.encode()).digest(2 * count), "<u2") + 0.5) / 2**16


def on_host(x: ArrayLike) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def as_bytes(x: ArrayLike) -> np.ndarray:
    return np.ascontiguousarray(on_host(x)).reshape(-1).view(np.uint8)


@functools.cache
def _directions() -> np.ndarray:
    return 4 * noise("directions", _PROJECTIONS * _BLOCK).reshape(_PROJECTIONS, _BLOCK) - 2


def sketch(arrays: Iterable[np.ndarray], floor: float = 0.0) -> Sketch:
    """Elements count as at least `floor` in size, so that a result which is all rounding error matches itself."""
    squares, projections = 0.0, np.zeros(_PROJECTIONS)
    for k, array in enumerate(arrays):
        is_complex = jnp.issubdtype(array.dtype, jnp.complexfloating)
        flat = np.stack([array.real, array.imag], -1).ravel() if is_complex else array.ravel()
        for start in range(0, flat.size, _BLOCK):
            # Huge numbers, such as a mask's fill, must not drown the others.
            with np.errstate(invalid="ignore"):
                block = np.arcsinh(flat[start : start + _BLOCK].astype(np.float64))
            block = np.nan_to_num(block, copy=False, nan=0.7, posinf=1.3, neginf=-1.3)
            squares += float(block @ block) + floor**2 * block.size
            projections += (0.5 + noise(f"{k} {start}", _PROJECTIONS)) * (_directions()[:, : block.size] @ block)
    return [float(f"{number:.10g}") for number in (math.sqrt(squares), *projections)]


def distance(ours: Sketch, theirs: Sketch) -> float:
    """About the norm of the arrays' difference, relative to their own."""
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return gap and gap / max(ours[0], theirs[0])

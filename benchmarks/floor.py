"""The least time that a step can take on this machine, from limits measured now."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import options, timing
from benchmarks.models.layers import noise

_QUEUED = 16  # on an accelerator, calls in flight at once, which hides their launch


def floor(size: int, flops: int) -> float:
    """Seconds to read `size` bytes or to do `flops`, whichever is longer. An accelerator also needs one dispatch."""
    # Less than this is read before the measuring call's own cost is over.
    working_set = max(size, 2**18 if options.on_cpu() else 2**28)
    return max(size / bandwidth(working_set), flops / peak()) + (0 if options.on_cpu() else dispatch())


@functools.cache
def dispatch() -> float:
    """Seconds for a jitted call that does next to nothing, NumPy in and out."""
    x = np.ones(16, np.float32)
    compiled = jax.jit(jnp.negative).lower(x).compile()
    return _least([lambda: np.asarray(compiled(x))])


@functools.cache
def peak() -> float:
    """FLOPs per second of the fastest large float32 matrix product."""
    side = 1024 if options.on_cpu() else 8192
    a, b = noise(2, side, side)
    seconds = _on_device(jnp.matmul, a, b)
    if options.on_cpu():
        seconds = min(seconds, _least([lambda: a @ b]))
    return 2 * side**3 / seconds


@functools.cache
def bandwidth(size: int) -> float:
    """Bytes per second of the fastest way to read `size` bytes again and again, from whichever cache holds them."""
    matrix, vector = np.ones((size // 4096, 1024), np.float32), np.ones(1024, np.float32)
    if not options.on_cpu():
        return matrix.nbytes / _on_device(jnp.sum, matrix)
    flat = matrix.ravel()
    return matrix.nbytes / _least([lambda: matrix @ vector, lambda: flat @ flat, flat.max])


def _on_device(fn: Callable[..., jax.Array], *arrays: np.ndarray) -> float:
    jitted, placed, calls = jax.jit(fn), jax.device_put(arrays), 1 if options.on_cpu() else _QUEUED
    return _least([lambda: jax.block_until_ready([jitted(*placed) for _ in range(calls)])]) / calls


def _least(calls: Sequence[timing.Call]) -> float:
    """A limit is the best that was ever seen, so this is a minimum and not a median."""
    return min(timing.mean_time(call, 0.01) for call in calls for _ in range(12))

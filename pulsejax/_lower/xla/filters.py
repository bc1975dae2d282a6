"""Long filters as partitioned convolutions: the kernel in blocks, each applied to the spectrum of two blocks of input.

A transform spreads a frame's rounding, and its NaN, over a whole block. So the taps at both ends of the kernel are
applied directly, and every frame that is transformed lies within the reach of every output that it then touches.

Each spectrum serves many steps. A live stream keeps them as physical state, which any step can make again.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, window
from pulsejax._index.expr import ge
from pulsejax._ir.nodes import Convolution, Node, Pick
from pulsejax._ir.ops import Sliding
from pulsejax._ir.steps import Grid, Kept, Key, Read, Store, Temporary, Tile, Tiles, Written
from pulsejax._ir.values import Value
from pulsejax._trace.batching import in_any_stream

_FEWEST_TAPS = 4096
_BLOCKS = (*range(256, 31, -1), *range(257, 513))  # the best first
_MOST_UNROLLED = 4  # blocks of output


class Filter(NamedTuple):
    """A convolution along one axis. Its oldest `tail` taps and its latest `block` lie outside the `parts`."""

    spec: Convolution
    taps: int
    block: int

    @property
    def parts(self) -> int:
        return (self.taps - self.block) // self.block - 1

    @property
    def tail(self) -> int:
        return self.taps - (self.parts + 1) * self.block


@dataclasses.dataclass(frozen=True)
class KernelSpectra(Node):
    """Of each part of a kernel, oldest first: [real or imaginary, part, group, output, input, frequency]."""

    filter: Filter


@dataclasses.dataclass(frozen=True)
class Partitioned(Node):
    """Inputs: the frames, the kernel and its spectra.

    Given the last step's memory too, and a grid that is set if this step's outputs all exist, it also gives the next.
    """

    filter: Filter


def recognise(key: Read, tile: Tile) -> Filter | None:
    """The block divides the frames of a step where it can."""
    spec, op = tile.node, key.value.op
    if not (isinstance(spec, Convolution) and isinstance(op, Sliding)) or len(spec.window_strides) != 1:
        return None
    (x, kernel), (lhs, rhs, _) = key.value.operands, spec.dimension_numbers
    is_plain = {*spec.window_strides, *spec.lhs_dilation, *spec.rhs_dilation, spec.batch_group_count} == {1}
    is_float = any(x.dtype == kernel.dtype == key.value.dtype == dtype for dtype in (np.float32, np.float64))
    if not (is_plain and is_float and x.axes == (lhs[2],)) or kernel.timed or kernel.sized()[rhs[2]] < _FEWEST_TAPS:
        return None
    block = next((n for n in _BLOCKS if key.spans[0].size % n == 0), _BLOCKS[0])
    return Filter(spec, kernel.sized()[rhs[2]], block)


def spectra_shape(found: Filter, kernel: Value) -> tuple[int, ...]:
    groups, (outputs, inputs, _) = found.spec.feature_group_count, found.spec.dimension_numbers.rhs_spec
    sizes = kernel.sized()
    return 2, found.parts, groups, sizes[outputs] // groups, sizes[inputs], found.block + 1


def memory_of(found: Filter, x: Value) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Whether they hold, and the spectra of the frames `x` that the next step needs again."""
    groups, (batch, channels, _) = found.spec.feature_group_count, found.spec.dimension_numbers.lhs_spec
    sizes = x.sized(1)
    shape = 2, found.parts - 1, sizes[batch], groups, sizes[channels] // groups, found.block + 1
    return jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct(shape, x.dtype)


def with_memories(tiles: Tiles, memories: Sequence[Kept]) -> Tiles:
    found: dict[Key, Tile] = {}
    for key, tile in tiles.items():
        kept = Kept(key.value, Store.CARRY) if isinstance(key, Read) else None
        if kept in memories and isinstance(tile.node, Partitioned):
            assert isinstance(key, Read) and kept is not None
            pair = Temporary(key.shape)
            # Until an output needs them, frames such as reflected padding may not be known yet.
            found[pair] = Tile(tile.node, (*tile.inputs, kept, Grid(ge(key.spans[0].start, 0))))
            found[Written(kept)], tile = Tile(Pick(1), (pair,)), Tile(Pick(0), (pair,))
        found[key] = tile
    return found


def _transformed(x: Array) -> jax.Array:
    spectrum = jnp.fft.rfft(x)
    return jnp.stack([spectrum.real, spectrum.imag])


def kernel_spectra(found: Filter, kernel: jax.Array) -> Array:
    spec, block = found.spec, found.block
    w = lax.transpose(kernel, spec.dimension_numbers.rhs_spec)[..., found.tail : -block]
    w = w.reshape(spec.feature_group_count, -1, w.shape[1], found.parts, block)
    return _transformed(window(jnp.moveaxis(w[..., ::-1], 3, 0), 4, 0, 2 * block))


def _input_spectra(found: Filter, x: Array, first: int, count: int) -> jax.Array:
    """Of `count` overlapping pairs of blocks of `x[batch, group, input, time]`."""
    block = found.block
    blocks = window(x, 3, found.tail - 1 + first * block, (count + 1) * block)
    blocks = jnp.moveaxis(blocks.reshape(*x.shape[:3], count + 1, block), 3, 0)
    return _transformed(jnp.concatenate([blocks[:-1], blocks[1:]], -1))


def _directly(spec: Convolution, x: Array, kernel: Array, start: int, taps: int, frames: int) -> Array:
    lhs, rhs, _ = spec.dimension_numbers
    x, kernel = window(x, lhs[2], start, frames + taps - 1), window(kernel, rhs[2], start, taps)
    return lax.conv_general_dilated(jnp.asarray(x), jnp.asarray(kernel), **vars(spec))


def partitioned(found: Filter, shape: tuple[int, ...], inputs: Sequence[Any]) -> Any:
    x, kernel, weights, *remembering = inputs
    spec, block, parts, (lhs, _, out) = found.spec, found.block, found.parts, found.spec.dimension_numbers
    frames = shape[out[2]]
    x = window(x, lhs[2], -spec.padding[0][0], frames + found.taps - 1)
    spec = dataclasses.replace(spec, padding=((0, 0),))
    if frames < min(_BLOCKS):
        return _directly(spec, x, kernel, 0, found.taps, frames)
    count, rows = -(-frames // block), lax.transpose(x, lhs)
    rows = rows.reshape(len(rows), spec.feature_group_count, -1, rows.shape[2])
    if remembering:
        (holds, kept), _ = remembering
        old = lax.cond(holds != 0, lambda: kept, lambda: _input_spectra(found, rows, 0, parts - 1))
        spectra = jnp.concatenate([old, _input_spectra(found, rows, parts - 1, count)], 1)
    else:
        spectra = _input_spectra(found, rows, 0, parts - 1 + count)

    def product(first: Any) -> Array:
        (a, b), (c, d) = lax.dynamic_slice_in_dim(spectra, first, parts, 1)[:, :, :, :, None], weights[:, :, None]
        return lax.complex((a * c - b * d).sum((0, 4)), (a * d + b * c).sum((0, 4)))

    is_few = count <= _MOST_UNROLLED
    products = jnp.stack([product(k) for k in range(count)]) if is_few else lax.map(product, jnp.arange(count))
    y = jnp.moveaxis(jnp.fft.irfft(products, 2 * block)[..., block:], 0, 3)
    y = lax.transpose(y.reshape(len(y), -1, count * block)[..., :frames], np.argsort(out).tolist())
    y += _directly(spec, x, kernel, 0, found.tail, frames) + _directly(
        spec, x, kernel, found.taps - block, block, frames
    )
    # A transform turns an infinity, or a number near it, into NaN.
    is_spoilt = in_any_stream((~jnp.isfinite(y)).any())
    y = lax.cond(is_spoilt, lambda: _directly(spec, x, kernel, 0, found.taps, frames), lambda: y)
    return (y, (jnp.asarray(remembering[1], np.int32), spectra[:, count:])) if remembering else y

"""ONNX operators that make, move or pick elements."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsejax._frontends import wide_integers
from pulsejax._frontends.layers import indexing
from pulsejax._frontends.onnx.rule import Rule, number, require

_COMBINERS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> np.ndarray:
    given = [(value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")]
    (array,) = (np.asarray(content, dtype) for content, dtype in given if content is not None)
    return array


def _filled(shape: list[int], *, value: Any = None) -> Array:
    fill = np.float32(0) if value is None else value.reshape(())
    return jnp.broadcast_to(fill, shape)


def _range(start: Any, limit: Any, delta: Any, *, like: np.ndarray, stash_type: int = 1) -> Array:
    start, limit, delta = map(number, (start, limit, delta))
    count, dtype = max(math.ceil((limit - start) / delta), 0), jax.dtypes.canonicalize_dtype(like.dtype)
    if dtype.kind == "i":
        return wide_integers.counted(start, delta, count, dtype)
    return (jnp.arange(count) * delta + start).astype(dtype)


def _reshape(x: Array, shape: list[int], *, allowzero: int = 0) -> Array:
    shape = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)]
    if -1 not in shape and math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {list(x.shape)} to {shape}. Was the file exported at a fixed length?")
    return x.reshape(shape)


def _slice(x: Array, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Array:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or itertools.repeat(1), strict=False
    ):
        # Going backwards from before the first element, ONNX still takes that one.
        x = indexing.cut(x, axis, max(start, -x.shape[axis]), end, step)
    return x


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: Any = None, outputs: int) -> list[Array]:
    size = -(-x.shape[axis] // outputs)
    bounds = list(itertools.accumulate(split or [size] * outputs, initial=0))
    if split and bounds[-1] != x.shape[axis]:
        raise ValueError(f"cannot split {x.shape[axis]} into {split}")
    return [indexing.cut(x, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


def _pad(x: Array, pads: list[int], value: Any = None, axes: Any = None, *, mode: str = "constant") -> Array:
    require(mode=(mode, "constant", "edge", "reflect", "wrap"))
    axes = [axis % x.ndim for axis in axes] if axes else range(x.ndim)
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode != "constant":  # ONNX crops first
        x = indexing.pad(x, [(min(before, 0), min(after, 0)) for before, after in pairs]) if min(pads) < 0 else x
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return indexing.pad(x, pairs, mode, 0 if value is None or np.size(value) == 0 else value)


def _gather_nd(x: Array, index: Array, *, batch_dims: int = 0) -> Array:
    batch = jnp.indices(index.shape[:-1], sparse=True)[:batch_dims]
    return x.at[(*batch, *jnp.unstack(index, axis=-1))].get(mode="fill")


def _scatter_nd(x: Array, index: Array, updates: Array, *, reduction: str = "none") -> Array:
    require(reduction=(reduction, *_COMBINERS))
    return getattr(x.at[jnp.unstack(index, axis=-1)], _COMBINERS[reduction])(updates)


def _scatter_elements(x: Array, index: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    require(reduction=(reduction, *_COMBINERS))
    return indexing.put_elements(x, axis, index, updates, _COMBINERS[reduction])


def _one_hot(index: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    depth, index = int(number(depth)), index.astype(int)
    hot = jax.nn.one_hot(jnp.where(index < 0, index + depth, index), depth, dtype=bool, axis=axis)
    return jnp.where(hot, values[1], values[0])


def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    require(mode=(mode, "DCR", "CRD"))
    return indexing.depth_to_space(x, blocksize, channels_first=mode == "CRD")


def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose((0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4))
    return x.reshape(batch, -1, *x.shape[-2:])


RULES = {
    "Constant": Rule(_constant),
    "ConstantOfShape": Rule(_filled, "shape"),
    "Range": Rule(_range, "start limit delta"),
    "Shape": Rule(lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64)),
    "Size": Rule(lambda x: np.array(math.prod(x.shape), np.int64)),
    "Reshape": Rule(_reshape, "shape"),
    "Flatten": Rule(lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Squeeze": Rule(lambda x, axes=None: jnp.squeeze(x, axes or None), "axes"),
    "Unsqueeze": Rule(lambda x, axes: jnp.expand_dims(x, axes), "axes"),
    "Transpose": Rule(lambda x, *, perm=None: jnp.transpose(x, perm)),
    "Expand": Rule(lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape)), "shape"),
    "Tile": Rule(lambda x, repeats: jnp.tile(x, repeats), "repeats"),
    "Concat": Rule(lambda *xs, axis: lax.concatenate(xs, axis % xs[0].ndim)),
    "Slice": Rule(_slice, "starts ends axes steps"),
    "Split": Rule(_split, "split"),
    "Pad": Rule(_pad, "pads axes"),
    "Trilu": Rule(lambda x, k=None, *, upper=1: indexing.triangle(x, 0 if k is None else k, upper)),
    "Gather": Rule(lambda x, index, *, axis=0: jnp.take(x, index, axis)),
    "GatherElements": Rule(lambda x, index, *, axis=0: indexing.take_elements(x, axis, index)),
    "GatherND": Rule(_gather_nd),
    "ScatterND": Rule(_scatter_nd),
    "ScatterElements": Rule(_scatter_elements),
    "OneHot": Rule(_one_hot, "depth"),
    "DepthToSpace": Rule(_depth_to_space),
    "SpaceToDepth": Rule(_space_to_depth),
}

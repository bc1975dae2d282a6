"""ATen operations that make, move or pick elements."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends import wide_integers
from pulsejax._frontends.layers import indexing, spectral
from pulsejax._frontends.layers.indexing import along, cut
from pulsejax._frontends.torch.pointwise import cast
from pulsejax._frontends.torch.rule import Out, table

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _full(out: Out, fill: Any) -> Array:
    return jnp.broadcast_to(cast(fill, out.dtype), out.shape)


def _arange(out: Out, start: Any, step: Any) -> Array:
    if jnp.issubdtype(out.dtype, jnp.integer):
        return wide_integers.counted(start, step, out.shape[0], out.dtype)
    return jnp.arange(out.shape[0]) * step + start


def _concatenate(out: Out, xs: Sequence[Array], axis: int) -> Array:
    rank = len(out.shape)  # an empty vector may be joined to anything
    return lax.concatenate([cast(x, out.dtype) for x in xs if x.ndim == rank], axis % rank)


def _pad(out: Out, x: Array, pads: Sequence[int], mode: str, value: Any) -> Array:
    return indexing.pad(x, list(zip(pads[::2], pads[1::2], strict=True))[::-1], PAD_MODES[mode], value or 0)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(out: Out, x: Array, indices: Sequence[Array | None], new: Array, accumulate: bool) -> Array:
    new = cast(new, x.dtype)
    for axis, mask in enumerate(indices):
        if mask is not None and mask.dtype in (bool, jnp.uint8):
            rest = x.ndim - axis - mask.ndim
            if new.size > 1 and new.ndim > rest:
                raise NotImplementedError("a write of several values through a mask; use torch.where")
            mask = lax.expand_dims(mask != 0, range(mask.ndim, mask.ndim + rest))
            new = new.reshape(()) if new.size == 1 else new
            return jnp.where(mask, x + new if accumulate else new, x)
    target = x.at[_subscript(indices)]
    return target.add(new) if accumulate else target.set(new)


def _slice_scatter(out: Out, x: Array, new: Array, axis: int, start: Any, stop: Any, step: int) -> Array:
    span = slice(start, stop, step)
    return new if new.shape == x.shape else x.at[along(axis, x, slice(*span.indices(x.shape[axis])))].set(new)


def _diagonal_scatter(out: Out, x: Array, new: Array, offset: int, a: int, b: int) -> Array:
    k = jnp.arange(new.shape[-1])
    x = jnp.moveaxis(x, (a, b), (-2, -1)).at[..., k + max(-offset, 0), k + max(offset, 0)].set(new)
    return jnp.moveaxis(x, (-2, -1), (a, b))


def _repeat_interleave(out: Out, x: Array, count: int, axis: int | None, *, output_size: Any = None) -> Array:
    return jnp.repeat(x, count, axis)


RULES = table(
    {
        "zeros empty.memory_format empty_strided": lambda out, *_: _full(out, 0),
        "ones": lambda out, *_: _full(out, 1),
        "full fill.Scalar fill.Tensor": lambda out, _, fill: _full(out, fill),
        # The recorder turns these into `full`.
        "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full zero": _full,
        "scalar_tensor": _full,
        "arange": lambda out, stop: _arange(out, 0, 1),
        "arange.start arange.start_step": lambda out, start, stop, step=1: _arange(out, start, step),
        "alias detach clone _to_copy lift_fresh_copy": lambda out, x: x,
        "copy": lambda out, _, x, blocking: _full(out, x.reshape(x.shape[max(x.ndim - len(out.shape), 0) :])),
        "view": lambda out, x, _: lax.reshape(x, out.shape),
        "squeeze squeeze.dim squeeze.dims": lambda out, x, *_: lax.reshape(x, out.shape),
        "unsqueeze": lambda out, x, axis: lax.expand_dims(x, [axis]),
        "expand": lambda out, x, _: jnp.broadcast_to(x, out.shape),
        "permute": lambda out, x, order: jnp.transpose(x, order),
        "transpose.int": lambda out, x, a, b: jnp.swapaxes(x, a, b),
        "t": lambda out, x: x.T,
        "diagonal": lambda out, x, offset, a, b: jnp.diagonal(x, offset, a, b),
        "view_as_real": lambda out, z: spectral.as_pairs(z),
        "view_as_complex": lambda out, x: spectral.as_complex(x),
        "slice.Tensor": lambda out, x, axis, start, stop, step: cut(x, axis, start, stop, step),
        "select.int": lambda out, x, axis, k: lax.index_in_dim(x, k, axis % x.ndim, keepdims=False),
        "slice_scatter": _slice_scatter,
        "select_scatter": lambda out, x, new, axis, k: x.at[along(axis, x, k)].set(new),
        "diagonal_scatter": _diagonal_scatter,
        "cat": _concatenate,
        "stack": lambda out, xs, axis: jnp.stack([cast(x, out.dtype) for x in xs], axis),
        "flip": lambda out, x, axes: jnp.flip(x, axes),
        "roll": lambda out, x, shifts, axes: jnp.roll(x, shifts, axes or None),
        "repeat": lambda out, x, counts: jnp.tile(x, counts),
        "repeat_interleave.self_int": _repeat_interleave,
        "pixel_shuffle": lambda out, x, factor: indexing.depth_to_space(x, factor, channels_first=True),
        "pad": _pad,
        "constant_pad_nd": lambda out, x, pads, value: _pad(out, x, pads, "constant", value),
        "tril": lambda out, x, diagonal: indexing.triangle(x, diagonal, upper=False),
        "triu": lambda out, x, diagonal: indexing.triangle(x, diagonal, upper=True),
        "where.self": lambda out, mask, x, y: jnp.where(mask, cast(x, out.dtype), cast(y, out.dtype)),
        "masked_fill.Scalar masked_fill.Tensor": lambda out, x, mask, fill: jnp.where(mask, cast(fill, x.dtype), x),
        "embedding": lambda out, rows, index, *_: jnp.take(rows, index, 0),
        "one_hot": lambda out, index, count: index[..., None] == jnp.arange(count),
        "index.Tensor": lambda out, x, indices: x.at[_subscript(indices)].get(mode="fill"),
        "index_select": lambda out, x, axis, index: jnp.take(x, jnp.atleast_1d(index), axis),
        "index_put": _index_put,
        "gather": lambda out, x, axis, index, sparse_grad=False: indexing.take_elements(x, axis, index),
        "scatter.src scatter.value": lambda out, *args: indexing.put_elements(*args),
        "scatter_add": lambda out, x, axis, index, new: indexing.put_elements(x, axis, index, new, "add"),
    }
)

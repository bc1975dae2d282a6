"""`lax.associative_scan` as a scan that combines the same operands in the same order, and so rounds the same.

JAX's tree pairs neighbours, recurses on the pairs, and fills in the rest. With b the lowest set bit of n, that makes

    prefix(n) = fn(prefix(n - b), block(n))        or block(n) alone if n = b,

where block(n) is the balanced tree over the b items that end at n. Neither depends on the length. A binary counter
holds both: each set bit of the count stands for a level with one block and one prefix. A new item merges with the
blocks of the trailing ones, as a carry ripples, and then joins the prefix of the next set bit. That is two calls of
`fn` per item on average.

The top level has only a prefix, the total, which takes in each block that overflows. The tree does the same with its
first three such blocks, so the two agree below 2^31 items, and a stream may go on for ever.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pulsejax import _compat
from pulsejax._trace.batching import batch_first
from pulsejax._trace.graph import Eqn

Leaves = list[jax.Array]
Combine = Callable[..., Leaves]  # takes the values that `fn` closes over, then the leaves of its two operands

_TOP = 29
# Row 2k holds the block of level k, and row 2k - 1 its prefix. Nothing ever reads a prefix of level 0.
_ROWS = 2 * _TOP
_HAS_TOTAL = 1 << _TOP  # the count's bit for the top level


def level_axes(scan: Eqn) -> list[int]:
    """Where the levels are in each array of a counting scan's carry after the count: vmap puts its axes first."""
    axes = []
    for v in scan.inputs[scan.params["num_consts"] :][1 : scan.params["num_carry"]]:
        zeros = v
        while zeros.eqn is not None and zeros.eqn.inputs[0].shape:
            zeros = zeros.eqn.inputs[0]
        axes.append(len(v.shape) - len(zeros.shape))
    return axes


def carry_from_totals(scan: Eqn, started: np.ndarray, totals: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The carry of a counting scan that goes on from running totals. Only the top level is read, so all can hold it."""
    pairs = zip(totals, level_axes(scan), strict=True)
    levels = [np.expand_dims(total, axis).repeat(_ROWS, axis) for total, axis in pairs]
    return [np.where(started, _HAS_TOTAL, 0).astype(np.int32), *levels]


def counting_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool, axis: int) -> Any:
    leaves, tree = jax.tree.flatten(elems)
    leaves = [jnp.moveaxis(jnp.asarray(x), axis, 0) for x in leaves]
    items = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=x.weak_type) for x in leaves]

    def on_items(*both: jax.Array) -> Leaves:
        sides = both[: len(items)], both[len(items) :]
        pair = (jax.tree.unflatten(tree, [jnp.expand_dims(x, axis) for x in side]) for side in sides)
        return [jnp.squeeze(x, axis) for x in jax.tree.leaves(fn(*pair))]

    # A custom derivative sees only its arguments, so what `fn` closes over must become one.
    jaxpr, captured, _ = _compat.trace(on_items, items + items)
    combine = jaxpr_as_fun(jaxpr)

    def step(carry: tuple[jax.Array, Leaves], item: Leaves) -> tuple[tuple[jax.Array, Leaves], Leaves]:
        count, levels = carry
        block, prefix = _merged(combine, captured, count, levels, item)
        level = _level(count)
        # A row that a level lacks becomes the nearest block's row, which is free or is written next.
        levels = _written(levels, lax.max(2 * level - 1, np.int32(0)), prefix)
        levels = _written(levels, lax.min(2 * level, np.int32(_ROWS - 2)), block)
        return (lax.select(level == _TOP, np.int32(_HAS_TOTAL), count + 1), levels), prefix

    start = jnp.zeros((), np.int32), [jnp.zeros((_ROWS, *x.shape), x.dtype) for x in items]
    _, prefixes = lax.scan(step, start, [x.astype(x.dtype) for x in leaves], reverse=reverse)
    results = []
    for x, item, combined in zip(prefixes, items, jaxpr.out_avals, strict=True):
        if item.weak_type and combined.weak_type:  # converting to a Python type makes it weak again
            x = lax.convert_element_type(x, type(np.zeros((), x.dtype).item()))
        results.append(jnp.moveaxis(x, 0, axis))
    return jax.tree.unflatten(tree, results)


def _trailing_zeros(n: jax.Array) -> jax.Array:
    return lax.population_count(~n & (n - 1))


def _level(count: jax.Array) -> jax.Array:
    """The level at which the next item's carry stops."""
    return _trailing_zeros((count + 1) | _HAS_TOTAL)


def _row(levels: Leaves, row: jax.Array) -> Leaves:
    return [lax.dynamic_index_in_dim(x, row, keepdims=False, allow_negative_indices=False) for x in levels]


def _written(levels: Leaves, row: jax.Array, new: Leaves) -> Leaves:
    pairs = zip(levels, new, strict=True)
    return [lax.dynamic_update_index_in_dim(x, y, row, 0, allow_negative_indices=False) for x, y in pairs]


def _joined(combine: Combine, captured: Leaves, count: jax.Array, levels: Leaves, block: Leaves) -> Leaves:
    """The prefix that ends with `block`."""
    earlier = count >> _level(count) << _level(count)
    before = _row(levels, 2 * _trailing_zeros(earlier | _HAS_TOTAL) - 1)
    return lax.cond(earlier > 0, lambda: combine(*captured, *before, *block), lambda: block)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _merged(
    combine: Combine, captured: Leaves, count: jax.Array, levels: Leaves, item: Leaves
) -> tuple[Leaves, Leaves]:
    """The block and the prefix that end with `item`."""

    def merge(k: jax.Array, block: Leaves) -> Leaves:
        return combine(*captured, *_row(levels, 2 * k), *block)

    block = lax.fori_loop(np.int32(0), _level(count), merge, item)
    return jax.tree.map(batch_first, (block, _joined(combine, captured, count, levels, block)))


@_merged.defjvp
def _merged_jvp(combine: Combine, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """A loop of unknown length cannot be reversed. This one visits every level, and skips those that do not merge."""

    def merged(captured: Leaves, count: jax.Array, levels: Leaves, item: Leaves) -> tuple[Leaves, Leaves]:
        def visit(block: Leaves, level: tuple[jax.Array, Leaves]) -> tuple[Leaves, None]:
            merges, kept = level
            return lax.cond(merges, lambda: combine(*captured, *kept, *block), lambda: block), None

        merges = jnp.arange(_TOP, dtype=np.int32) < _level(count)
        block, _ = lax.scan(visit, item, (merges, [lax.slice_in_dim(x, 0, None, 2) for x in levels]))
        return jax.tree.map(batch_first, (block, _joined(combine, captured, count, levels, block)))

    return jax.jvp(merged, primals, tangents)

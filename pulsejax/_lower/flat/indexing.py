"""What gather and scatter have in common."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._lower.flat.expressions import INT32, Expr, apply
from pulsejax._lower.flat.graphs import Shape, Unsupported, shape_of
from pulsejax._trace.graph import Eqn

COMBINE = {"scatter-add": "add", "scatter-sub": "sub", "scatter-mul": "mul", "scatter-max": "max", "scatter-min": "min"}
SCATTERS = " ".join(["scatter", *COMBINE])


class Indexing(NamedTuple):
    """`shape` is the result's, or the updates'. Each of its elements lies in a window of the operand."""

    shape: Shape
    batch_axes: list[int]  # of `shape`: those along which the indices run
    sources: dict[int, int]  # the operand's axis that an axis of `shape` walks
    sizes: list[int]  # of a window
    indexed: Sequence[int]  # the operand's axis for each column of the indices


def indexing(eqn: Eqn) -> Indexing:
    n, rank = eqn.params["dimension_numbers"], len(eqn.inputs[0].shape)
    if eqn.name == "gather":
        shape, own_batch = shape_of(eqn.outputs[0]), n.start_indices_batching_dims
        window_axes, dropped, indexed = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
    else:
        update = eqn.params["update_jaxpr"]
        if eqn.name == "scatter" and update is not None and update.outputs != update.inputs[1:]:
            raise Unsupported("a scatter that applies a function", eqn)
        shape, own_batch = shape_of(eqn.inputs[2]), n.scatter_indices_batching_dims
        window_axes, dropped, indexed = n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    kept = [axis for axis in range(rank) if axis not in (*dropped, *n.operand_batching_dims)]
    sizes = {axis: shape[place] for place, axis in zip(window_axes, kept, strict=True)}
    places = [*window_axes, *(batch_axes[own] for own in own_batch)]
    sources = dict(zip(places, [*kept, *n.operand_batching_dims], strict=True))
    return Indexing(shape, batch_axes, sources, [sizes.get(axis, 1) for axis in range(rank)], indexed)


def clamped(most: int, index: Expr) -> Expr:
    return apply("clamp", 0, index, min(most, np.iinfo(index.dtype).max)).to(INT32)


def are_within(mosts: Sequence[int], *indices: Expr) -> Expr:
    tests = [(i >= 0) & (i <= min(most, np.iinfo(i.dtype).max)) for i, most in zip(indices, mosts, strict=True)]
    return functools.reduce(operator.and_, tests)

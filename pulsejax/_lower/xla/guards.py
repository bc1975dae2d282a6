"""Keep frames that do not exist out of gradients. Their cotangent is zero, but zero times infinity is NaN.

All of this happens only under differentiation, and whenever any input of a tile has a tangent: the gradient of a weight
sums over the frames that it meets, whether or not those have one. An input's flags say which of its elements exist.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pulsejax._define.arrays import Array, spread, where, with_gradient_where
from pulsejax._ir import nodes
from pulsejax._ir.monoids import is_inexact

Compute: TypeAlias = Callable[[nodes.Node, Sequence[Any]], Any]
Flags: TypeAlias = Mapping[int, Array]  # by the input's place, for those with elements that may not exist


def guarded(compute: Compute, node: nodes.Node, inputs: Sequence[Any], flags: Flags) -> Any:
    if not flags or not any(_may_have_tangent(x) for x in jax.tree.leaves(inputs)):
        return compute(node, inputs)
    if isinstance(node, nodes.Call):
        return _with_derivative_of(functools.partial(_on_copies, compute), compute, node, inputs, flags)
    if isinstance(node, nodes.Advance) and isinstance(node.accumulator, nodes.Scan):
        return _with_derivative_of(functools.partial(_gated_scan, compute), compute, node, inputs, flags)
    others = [x for k, y in enumerate(inputs) if k not in flags for x in jax.tree.leaves(y) if _may_have_tangent(x)]
    safe = dict(zip(flags, _ones_where_absent([inputs[k] for k in flags], list(flags.values()), others), strict=True))
    return compute(node, [safe.get(k, x) for k, x in enumerate(inputs)])


def _may_have_tangent(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_inexact(x.dtype)


def _tied(x: Array, flags: Array) -> Array:
    """`x`, which under vmap is batched wherever its derivative is. XLA drops the selection."""
    return lax.select(spread(jnp.asarray(flags != 0), x.shape), x, x)


@jax.custom_jvp
def _ones_where_absent(xs: list[Array], flags: list[Array], others: list[Array]) -> list[Array]:
    """One primitive has a finite derivative at 1, or else an infinite one only for the element that is dropped."""
    return list(map(_tied, xs, flags))


@functools.partial(_ones_where_absent.defjvp, symbolic_zeros=True)
def _(primals: tuple[list[Array], ...], tangents: tuple[list[Any], ...]) -> tuple[list[Array], list[Any]]:
    xs, flags, _ = primals
    kept = [t if isinstance(t, SymbolicZero) else where(real, t, 0) for t, real in zip(tangents[0], flags, strict=True)]
    return [where(real, x, 1) for x, real in zip(xs, flags, strict=True)], kept


def _on_copies(compute: Compute, node: nodes.Node, inputs: Sequence[Any], flags: Flags) -> Any:
    """A whole function may be singular at 1. So a frame that exists stands in, and with none there is no gradient."""
    inputs = list(inputs)
    for k, real in flags.items():
        real, x = jnp.asarray(real != 0), inputs[k]
        for axis in (axis for axis, n in enumerate(real.shape) if n > 1):
            first = real.any(tuple(a for a in range(real.ndim) if a != axis)).argmax()
            x = lax.dynamic_slice_in_dim(x, first, 1, axis)
        inputs[k] = where(real, inputs[k], lax.stop_gradient(x))
    has_frames = functools.reduce(jnp.logical_and, map(jnp.any, flags.values()))
    return compute(node, [with_gradient_where(has_frames, x) for x in inputs])


def _gated_scan(compute: Compute, node: nodes.Node, inputs: Sequence[Any], flags: Flags) -> Any:
    assert isinstance(node, nodes.Advance) and isinstance(node.accumulator, nodes.Scan)
    node = dataclasses.replace(node, accumulator=dataclasses.replace(node.accumulator, gates_gradients=True))
    return compute(node, [where(flags[k], x, 1) if k in flags else x for k, x in enumerate(inputs)])


def _with_derivative_of(
    safe: Callable[..., Any], compute: Compute, node: nodes.Node, inputs: Sequence[Any], flags: Flags
) -> Any:
    """The tile as it is, but differentiated as `safe`. What is known while tracing stays known."""
    leaves, tree = jax.tree.flatten((list(inputs), dict(flags)))
    traced = [k for k, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    known = [None if k in traced else x for k, x in enumerate(leaves)]

    def filled(arrays: Mapping[int, Any]) -> Any:
        return jax.tree.unflatten(tree, [arrays.get(k, x) for k, x in enumerate(known)])

    @jax.custom_jvp
    def call(arrays: dict[int, Any]) -> Any:
        inputs, flags = filled(arrays)
        anywhere = functools.reduce(jnp.logical_or, map(jnp.any, flags.values()))
        return jax.tree.map(lambda y: _tied(y, anywhere), compute(node, inputs))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[dict[int, Any]], tangents: tuple[dict[int, Any]]) -> Any:
        moving = {k: t for k, t in tangents[0].items() if not isinstance(t, SymbolicZero) and is_inexact(t.dtype)}
        starts = {k: primals[0][k] for k in moving}
        return jax.jvp(lambda moved: safe(node, *filled(primals[0] | moved)), (starts,), (moving,))

    return call({k: leaves[k] for k in traced})

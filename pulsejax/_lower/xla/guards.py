"""Keep frames that do not exist out of gradients. Their cotangent is zero, but zero times infinity is NaN.

All of this happens only under differentiation, and whenever any input of a tile has a tangent: the gradient of a weight
sums over the frames that it meets, whether or not those have one. An input's flags say which of its elements exist.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pulsejax._define.arrays import Array, spread, where
from pulsejax._define.watching import gated, may_have_tangent
from pulsejax._ir import nodes
from pulsejax._trace.batching import batch_first, in_any_stream

Flags: TypeAlias = Mapping[int, Array]  # by the input's place, for those with elements that may not exist


def guarded(node: nodes.Node, inputs: Sequence[Any], flags: Flags) -> tuple[nodes.Node, Sequence[Any]]:
    if not flags:
        return node, inputs
    others = [x for k, y in enumerate(inputs) if k not in flags for x in jax.tree.leaves(y) if may_have_tangent(x)]
    if not (others or any(may_have_tangent(inputs[k]) for k in flags)):
        return node, inputs
    is_call = isinstance(node, nodes.Call)
    safe = dict(zip(flags, _filled(is_call, [inputs[k] for k in flags], list(flags.values()), others), strict=True))
    if is_call:  # with no frame to copy, its weights get no gradient
        has_frames = in_any_stream(functools.reduce(jnp.logical_and, map(jnp.any, flags.values())))
        inputs = [x if k in flags else gated(has_frames, x) for k, x in enumerate(inputs)]
    elif isinstance(node, nodes.Advance) and isinstance(node.accumulator, nodes.Scan):
        node = dataclasses.replace(node, accumulator=dataclasses.replace(node.accumulator, gates_gradients=True))
    return node, [safe.get(k, x) for k, x in enumerate(inputs)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _filled(by_copies: bool, xs: list[Array], flags: list[Array], others: list[Array]) -> list[Array]:
    """XLA drops this selection. It is here so that under vmap a result is batched wherever its derivative is."""
    return [batch_first(_selected(real, x, x)) for x, real in zip(xs, flags, strict=True)]


@functools.partial(_filled.defjvp, symbolic_zeros=True)
def _(by_copies: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Array], list[Any]]:
    """At 1, a primitive has a finite derivative for its weights. A whole function may not, so it gets a frame."""
    xs, flags, _ = primals
    fillers = [_first_real(x, real) if by_copies else jnp.ones_like(x) for x, real in zip(xs, flags, strict=True)]
    kept = [t if isinstance(t, SymbolicZero) else where(real, t, 0) for t, real in zip(tangents[0], flags, strict=True)]
    return [batch_first(_selected(*choice)) for choice in zip(flags, xs, fillers, strict=True)], kept


def _selected(flags: Array, x: Array, otherwise: Array) -> Array:
    return lax.select(spread(jnp.asarray(flags != 0), x.shape), x, spread(otherwise, x.shape))


def _first_real(x: Array, flags: Array) -> Array:
    real = jnp.asarray(flags != 0)
    for axis in (axis for axis, n in enumerate(real.shape) if n > 1):
        first = real.any(tuple(a for a in range(real.ndim) if a != axis)).argmax()
        x = lax.dynamic_slice_in_dim(x, first, 1, axis)
    return where(real.any(), lax.stop_gradient(x), 1)

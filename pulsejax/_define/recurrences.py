"""Advance a carry over a tile. Frames that do not exist never change it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define import decay, extremes, moments, totals
from pulsejax._define.arrays import Array, along, where
from pulsejax._define.reductions import COMBINE, reduced
from pulsejax._define.totals import Carry
from pulsejax._define.watching import gated, may_have_tangent
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import (
    Accumulator,
    Advance,
    Best,
    Bins,
    Contract,
    Decaying,
    Finish,
    Fold,
    Moments,
    Running,
    Scan,
    Total,
)
from pulsejax._trace.batching import in_any_stream
from pulsejax._trace.graph import Graph, follows_from, subgraph
from pulsejax._trace.run import Runner, is_key

_BATCHED = (
    "add broadcast_in_dim concatenate convert_element_type dot_general mul reshape slice squeeze transpose".split()
)
_CUMULATIVE = {Monoid.SUM: lax.cumsum, Monoid.PRODUCT: lax.cumprod, Monoid.MAX: lax.cummax, Monoid.MIN: lax.cummin}


def advance(node: Advance, frames: int, carry: Carry, real: Array, fresh: Array, *operands: Array) -> tuple[Any, ...]:
    """The tile's results, then the new carry."""
    kind = node.accumulator
    if (first := _start(kind, carry, operands)) is not None:
        carry = tuple(where(fresh, new, kept) for new, kept in zip(first, carry, strict=True))
    real = np.broadcast_to(real != 0, frames) if isinstance(real, np.ndarray) else jnp.broadcast_to(real != 0, frames)
    match kind:
        case Scan():
            return _scan(kind, carry, real, operands)
        case Running():
            return _running(kind, carry, real, *operands)
        case Total(monoid, inner, axes):
            tiles = [totals.masked(monoid, carry, real, axis, x) for axis, x in zip(axes, operands, strict=True)]
            if isinstance(inner, Fold) and len(carry) > 1 and extremes.shares_ties(monoid, carry[0].dtype):
                return (tuple(extremes.joined(monoid, extremes.Extreme(*carry), extremes.of_tile(inner, *tiles))),)
            if isinstance(inner, Contract):
                inner = dataclasses.replace(inner, preferred_element_type=carry[0].dtype)
            return (totals.plus(monoid, carry, reduced(inner, tiles)),)
        case Best():
            return (_best(kind, carry, real, *operands),)
        case Bins():
            return (_bins(kind, carry, real, *operands[1:]),)
        case Decaying():
            return decay.advance(kind, carry, real, *operands)
        case Moments():
            return (moments.advance(kind, carry, real, *operands),)


def _start(kind: Accumulator, carry: Carry, operands: Sequence[Array]) -> Carry | None:
    """The carry before the first frame, if that is not all zeros."""
    match kind:
        case Scan():
            return None if kind.starts_at_zero else as_stored(operands[kind.consts :][: kind.carries])
        case Bins():
            return operands[0], *map(jnp.ones_like, carry[1:])
        case Moments():
            return moments.start(carry)
        case Decaying():
            return decay.start(kind, carry)
    if (identity := kind.monoid.identity(carry[0].dtype)) == 0:
        return None
    return jnp.full_like(carry[0], identity), *map(jnp.zeros_like, carry[1:])


def finish(node: Finish, dtype: Any, carry: Carry, *others: Array) -> Array:
    match node.accumulator:
        case Scan():
            return _restored(carry[node.index], *others)
        case Moments() as kind:
            return moments.finish(kind, carry, *others)[node.index].astype(dtype)
    return carry[node.index].astype(dtype)


def _running(kind: Running, carry: Carry, real: Array, x: Array) -> tuple[Array, Carry]:
    monoid, axis = kind.monoid, kind.axis
    running = totals.masked(monoid, carry, real, axis, x)
    if x.shape[axis] > 1 and monoid is Monoid.LOGSUMEXP:
        running = lax.associative_scan(COMBINE[monoid], running, axis=axis)
    elif x.shape[axis] > 1:
        running = _CUMULATIVE[monoid](jnp.asarray(running), axis)
    last = lax.slice_in_dim(running, -1, None, axis=axis)
    return totals.plus(monoid, carry, running)[0].astype(x.dtype), totals.plus(monoid, carry, last)


def _best(kind: Best, carry: Carry, real: Array, x: Array, positions: Array) -> Carry:
    axis, find = kind.axis, lax.argmax if kind.monoid is Monoid.MAX else lax.argmin
    new = totals.masked(kind.monoid, carry[:1], real, axis, x), jnp.broadcast_to(along(positions, axis, x), x.shape)
    # The best so far goes first, so that it wins ties as an earlier frame does offline.
    both = [jnp.concatenate([jnp.expand_dims(old, axis), y], axis) for old, y in zip(carry, new, strict=True)]
    best = jnp.expand_dims(find(both[0], axis, np.int32), axis)
    return tuple(jnp.take_along_axis(y, best, axis).squeeze(axis) for y in both)


def _bins(kind: Bins, carry: Carry, real: Array, updates: Array, wanted: Array, place: Array, *others: Array) -> Carry:
    index = jnp.where(along(real, kind.axis, updates) & (wanted != 0), place, np.iinfo(np.int32).max), *others
    if len(carry) == 1:
        return (getattr(carry[0].at[index], kind.combine.value)(updates, mode="drop"),)
    new = extremes.of_bins(kind.combine, carry[0].shape, index, updates)
    return tuple(extremes.joined(extremes.OF_UPDATE[kind.combine], extremes.Extreme(*carry), new))


def as_stored(carry: Sequence[Any]) -> Carry:
    """State is plain arrays, so that it can be packed and saved."""
    return tuple(jax.random.key_data(x) if is_key(x.dtype) else x for x in carry)


def _restored(x: Array, like: Any) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(x), impl=jax.random.key_impl(like)) if is_key(like.dtype) else x


def _scan(kind: Scan, carry: Carry, real: Array, operands: Sequence[Array]) -> tuple[Any, ...]:
    body, framed = kind.body, kind.consts + kind.carries
    consts, first, xs = operands[: kind.consts], operands[kind.consts : framed], operands[framed : len(body.inputs)]
    for taken in operands[len(body.inputs) :]:
        real = real & taken
    # Products that need no carry are done for all frames at once, before the loop.
    outside = [*body.inputs[: kind.consts], *body.inputs[framed:]]
    plain = [eqn for eqn in body.eqns if eqn.name in _BATCHED]
    early = [eqn.outputs[0] for eqn in follows_from(outside, plain) if eqn.name == "dot_general"]
    is_whole = kind.stays_whole and isinstance(real, np.ndarray) and bool(real.all())
    if early and len(real) > 1 and not is_whole:
        before = subgraph(outside, body.eqns, early)
        xs = [*xs, *jax.vmap(lambda *frame: Runner().graph(before, [*consts, *frame]), axis_size=len(real))(*xs)]
        body = subgraph([*body.inputs, *early], body.eqns, body.outputs)
    carry = tuple(map(_restored, carry, first))
    *ys, carry = _scan_frames(body, consts, carry, xs, real, is_whole, kind.gates_gradients)
    return (*ys, as_stored(carry))


def _scan_frames(
    body: Graph, consts: Sequence[Array], carry: Carry, xs: Sequence[Array], real: Array, is_whole: bool, gates: bool
) -> tuple[Any, ...]:
    all_real = isinstance(real, np.ndarray) and real.all()

    def advance(old: Carry, frame: tuple[Any, Sequence[Array]]) -> tuple[Carry, list[Array]]:
        (is_real, is_real_somewhere), weights, own = frame[0], consts, [*old, *frame[1]]
        if is_real_somewhere is not None:
            weights = [gated(is_real_somewhere, x) for x in consts]
            own = [where(is_real, x, lax.stop_gradient(x)) if may_have_tangent(x) else x for x in own]
        results = Runner(real=is_real).graph(body, [*weights, *own])
        return tuple(results[: len(old)]), results[len(old) :]

    def selecting(old: Carry, frame: tuple[Any, Sequence[Array]]) -> tuple[Carry, list[Array]]:
        new, ys = advance(old, frame)
        return tuple(where(frame[0][0], a, b) for a, b in zip(new, old, strict=True)), ys

    def skipping(old: Carry, frame: tuple[Any, Sequence[Array]]) -> tuple[Carry, list[Array]]:
        nothing = [jnp.zeros(v.shape, v.dtype) for v in body.outputs[len(old) :]]
        return lax.cond(frame[0][0], lambda: advance(old, frame), lambda: (old, nothing))

    # A select would copy all of a carry that the body only updates in place.
    is_in_place = any(v.eqn and v.eqn.name == "dynamic_update_slice" for v in body.outputs[: len(carry)])
    step = advance if all_real else skipping if is_in_place else selecting
    flags = (None, None) if all_real else (real, in_any_stream(real) if gates else None)
    frames = flags, list(xs)
    if len(real) == 1 and not is_whole:
        carry, ys = step(carry, jax.tree.map(lambda x: x[0], frames))
        return (*(jnp.expand_dims(y, 0) for y in ys), carry)
    carry, ys = lax.scan(step, carry, frames, len(real))
    return (*ys, carry)

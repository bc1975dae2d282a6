"""Scans and cumulative operations along time. Frames that do not exist never advance them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._errors import Reason
from pulsejax._index.expr import Size
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, rule
from pulsejax._plan.ops import where
from pulsejax._plan.recurrence import Carry, Final, Recurrence, recur
from pulsejax._plan.reduce import MONOIDS, Monoid, lowest
from pulsejax._plan.values import Value
from pulsejax._rules.axes import off_time
from pulsejax._rules.summary import Total
from pulsejax._trace.graph import Eqn, Graph, follows_from, subgraph
from pulsejax._trace.run import is_key, rebind, run_graph, scan_parts, unsized

_BATCHED = (
    "add broadcast_in_dim concatenate convert_element_type dot_general mul reshape slice squeeze transpose".split()
)
_CUMULATIVE = {
    "cumsum": MONOIDS["reduce_sum"],
    "cumprod": MONOIDS["reduce_prod"],
    "cummax": MONOIDS["reduce_max"],
    "cummin": MONOIDS["reduce_min"],
    "cumlogsumexp": Monoid(jnp.logaddexp, lowest),
}


def _check_forward(b: Builder, eqn: Eqn) -> None:
    if eqn.params["reverse"]:
        raise b.refusal(
            f"{eqn.name} runs backwards in time, so the first frame depends on the last.",
            Reason.FUTURE,
            "Run it forwards, or backwards within fixed chunks (reshape time into [chunks, frames] first).",
        )


@rule(" ".join(_CUMULATIVE), "Streams. Reversed along time it needs the whole future.")
def _cumulative(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    axis = eqn.params["axis"]
    if axis not in x.axes:
        return off_time(b, eqn, [x], [], "")
    _check_forward(b, eqn)
    if len(x.axes) > 1:
        raise b.refusal(f"{eqn.name} over attention scores.", Reason.NO_RULE, "Apply it to each sequence first.")
    total = Total(_CUMULATIVE[eqn.name], tuple(1 if a == axis else n for a, n in enumerate(x.shape)), x.dtype)

    def advance(carry: Carry, real: Any, tile: Any) -> tuple[Any, Carry]:
        running = total.masked(real, axis, tile)
        if eqn.name == "cumlogsumexp":  # two frames of -inf in a row have no derivative
            running = jnp.maximum(running, jnp.where(real.reshape([-1] + [1] * (tile.ndim - axis - 1)), -np.inf, -1e30))
        running = rebind(eqn, [running.astype(total.carry[0].dtype)])[0] if tile.shape[axis] > 1 else running
        return total.read(total.plus(carry, running)), total.plus(carry, lax.slice_in_dim(running, -1, None, axis=axis))

    return b.results(recur(b, Recurrence([x], x.shape[axis], total.carry, advance, total.start)), eqn.outputs)


class Scan(Recurrence):
    """A user's scan. `body` takes the constants, the carry, and a frame of each scanned array."""

    def __init__(self, body: Graph, consts: Sequence[Value], first: Sequence[Value], xs: Sequence[Value], length: Size):
        self.body, self._edges = body, (len(consts), len(consts) + len(first))
        stored = jax.eval_shape(_as_stored, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in first])
        start = None if all(meaning.uniform(x) == 0 for x in first) else self._start
        super().__init__([*consts, *first, *xs], length, stored, self._advance, start)

    def _parts(self, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        return items[: self._edges[0]], items[slice(*self._edges)], items[self._edges[1] :]

    def _start(self, *tiles: Any) -> Carry:
        return _as_stored(self._parts(tiles)[1])

    def _advance(self, carry: Carry, real: Any, *tiles: Any) -> tuple[Any, ...]:
        consts, first, xs = self._parts(tiles)
        body, (const_vars, _, x_vars) = self.body, self._parts(self.body.inputs)
        # Products that need no carry are done for all frames at once, before the loop.
        plain = [eqn for eqn in body.eqns if eqn.name in _BATCHED]
        early = [e.outputs[0] for e in follows_from([*const_vars, *x_vars], plain) if e.name == "dot_general"]
        if early and len(real) > 1:
            before = subgraph([*const_vars, *x_vars], body.eqns, early)
            xs = [
                *xs,
                *jax.vmap(lambda *frame: run_graph(before, [*consts, *frame], unsized), axis_size=len(real))(*xs),
            ]
            body = subgraph([*body.inputs, *early], body.eqns, body.outputs)
        *ys, carry = _scan_frames(body, consts, tuple(map(_restored, carry, first)), xs, real)
        return (*ys, _as_stored(carry))


def _as_stored(carry: Sequence[Any]) -> Carry:
    """State is plain arrays, so that it can be packed and saved."""
    return tuple(jax.random.key_data(x) if is_key(x.dtype) else x for x in carry)


def _restored(x: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like.dtype) else x


def _scan_frames(body: Graph, consts: Sequence[Any], carry: Carry, xs: Sequence[Any], real: Any) -> tuple[Any, ...]:
    all_real = isinstance(real, np.ndarray) and real.all()

    def step(old: Carry, frame: tuple[Any, Sequence[Any]]) -> tuple[Carry, list[Any]]:
        results = run_graph(body, [*consts, *old, *frame[1]], unsized, frame[0])
        new = results[: len(old)]
        kept = new if all_real else [where(frame[0], a, b) for a, b in zip(new, old, strict=True)]
        return tuple(kept), results[len(old) :]

    frames = None if all_real else real, list(xs)
    if len(real) == 1:
        carry, ys = step(carry, jax.tree.map(lambda x: x[0], frames))
        return (*(jnp.expand_dims(y, 0) for y in ys), carry)
    carry, ys = lax.scan(step, carry, frames, len(real))
    return (*ys, carry)


def scan_over_time(b: Builder, eqn: Eqn, operands: Sequence[Value]) -> list[Value]:
    _check_forward(b, eqn)
    if eqn.params["jaxpr"].varies:
        raise b.refusal(
            "the body of this scan over time holds, or depends on the length of, a whole sequence.",
            Reason.MEMORY,
            "Pass the sequence as the scan's xs and return frames as its ys, instead of indexing or updating it.",
        )
    count = eqn.params["num_carry"]
    body, (consts, first, xs) = eqn.params["jaxpr"], scan_parts(eqn, operands)
    # What the body computes from its constants alone, such as joining kernels, is done once.
    const_vars = body.inputs[: len(consts)]
    fixed = follows_from(const_vars, body.eqns)
    used = {*body.outputs, *(v for e in body.eqns if e not in fixed for v in e.inputs)}
    kept = [v for v in (*const_vars, *(v for e in fixed for v in e.outputs)) if v in used]
    consts = b.translate(subgraph(const_vars, fixed, kept), consts)
    body = subgraph([*kept, *body.inputs[len(const_vars) :]], [e for e in body.eqns if e not in fixed], body.outputs)
    running = recur(b, Scan(body, consts, first, xs, eqn.params["length"]))
    lasts = [b.add(Final(running, functools.partial(_last, k), [x]), x.shape, x.dtype) for k, x in enumerate(first)]
    return lasts + b.results(running, eqn.outputs[count:])


def _last(k: int, carry: Carry, first: Any) -> Any:
    return _restored(carry[k], first)

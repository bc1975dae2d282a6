"""Scans and cumulative operations along time. Frames that do not exist never advance them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._errors import Reason
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, rule
from pulsejax._plan.ops import where
from pulsejax._plan.recurrence import Carry, Final, Recurrence, recur
from pulsejax._plan.reduce import MONOIDS, Monoid, lowest
from pulsejax._plan.values import Value
from pulsejax._rules.axes import off_time
from pulsejax._rules.summary import Total
from pulsejax._trace.graph import Eqn, Graph
from pulsejax._trace.run import is_key, rebind, run_graph, scan_parts, unsized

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
    """A user's scan. Its operands are the constants, the first carry, and the scanned arrays."""

    def __init__(self, eqn: Eqn, operands: Sequence[Value]) -> None:
        self.eqn, self.body = eqn, eqn.params["jaxpr"]
        first = scan_parts(eqn, operands)[1]
        stored = jax.eval_shape(_as_stored, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in first])
        start = None if all(meaning.uniform(x) == 0 for x in first) else self._start
        super().__init__(operands, eqn.params["length"], stored, self._advance, start)

    def _start(self, *tiles: Any) -> Carry:
        return _as_stored(scan_parts(self.eqn, tiles)[1])

    def _advance(self, carry: Carry, real: Any, *tiles: Any) -> tuple[Any, ...]:
        consts, first, xs = scan_parts(self.eqn, tiles)
        *ys, carry = scan_frames(self.body, consts, tuple(map(_restored, carry, first)), xs, real)
        return (*ys, _as_stored(carry))


def _as_stored(carry: Sequence[Any]) -> Carry:
    """State is plain arrays, so that it can be packed and saved."""
    return tuple(jax.random.key_data(x) if is_key(x.dtype) else x for x in carry)


def _restored(x: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like.dtype) else x


def scan_frames(body: Graph, consts: Sequence[Any], carry: Carry, xs: Sequence[Any], real: Any) -> tuple[Any, ...]:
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
    running = recur(b, Scan(eqn, operands))
    lasts = [
        b.add(Final(running, functools.partial(_last, k), [x]), x.shape, x.dtype)
        for k, x in enumerate(scan_parts(eqn, operands)[1])
    ]
    return lasts + b.results(running, eqn.outputs[count:])


def _last(k: int, carry: Carry, first: Any) -> Any:
    return _restored(carry[k], first)

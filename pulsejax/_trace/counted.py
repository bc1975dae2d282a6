"""Loops that count, and index whole arrays by their counter: `x[t]` in a scan over `arange(T)`, or in a `fori_loop`.

Everything that follows from the counter alone moves out of the loop, for all its rounds at once, and comes back in as
the scan's `xs`. The loop then sees only frames, and the indexing is an ordinary gather.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._trace.graph import Eqn, Var, follows_from, live, subgraph
from pulsejax._trace.run import run_graph, scan_parts


def _is_counter_type(v: Var) -> bool:
    return not v.shape and jnp.issubdtype(v.dtype, jnp.integer)


def _increment(before: Var, after: Var) -> int | None:
    eqn = after.eqn
    while eqn is not None and eqn.name == "convert_element_type" and eqn.inputs[0].dtype == before.dtype:
        eqn = eqn.inputs[0].eqn
    if not _is_counter_type(before) or eqn is None or eqn.name != "add" or before not in eqn.inputs:
        return None
    first, second = eqn.inputs
    step = (second if first is before else first).constant
    return int(step) if isinstance(step, np.ndarray) else None


def _part(inputs: Sequence[Var], eqns: list[Eqn], outputs: Sequence[Var]) -> Callable[..., list[jax.Array]]:
    graph = subgraph(inputs, eqns, outputs)
    return lambda *args: run_graph(graph, args)


def without_counters(eqn: Eqn) -> Callable[..., list[jax.Array]] | None:
    """The same scan as a function of its operands, or None if it indexes nothing by a counter."""
    body, length, reverse = eqn.params["jaxpr"], eqn.params["length"], eqn.params["reverse"]
    consts, carry, xs = scan_parts(eqn, body.inputs)
    steps = {v: step for v, after in zip(carry, body.outputs, strict=False) if (step := _increment(v, after))}
    counters = [*steps, *filter(_is_counter_type, xs)]
    outside, fixed_eqns = follows_from([*consts, *counters], body.eqns), follows_from(consts, body.eqns)
    known = {*consts, *counters, *(v for e in outside for v in e.outputs)}
    moving = known - {*consts, *(v for e in fixed_eqns for v in e.outputs)}
    inside = [e for e in body.eqns if e not in outside]
    reads = (e for e in body.eqns if e.name in ("dynamic_slice", "gather") and e.outputs[0] in moving)
    if all(e.inputs[0] in moving for e in reads):
        return None
    kept = [k for k, v in enumerate(carry) if v not in steps]
    results = [body.outputs[k] for k in kept] + body.outputs[len(carry) :]
    used = list(dict.fromkeys([*(v for e in live(inside, results) for v in e.inputs), *results]))
    fixed, per_round = [v for v in used if v in known - moving], [v for v in used if v in moving]
    others = [v for v in xs if v not in known]
    rest = _part([*fixed, *(carry[k] for k in kept), *per_round, *others], inside, results)

    def scan(*args: jax.Array) -> list[jax.Array]:
        given = dict(zip(body.inputs, args, strict=True))
        outer = [given[v] for v in consts]
        rounds = jnp.arange(length)[:: -1 if reverse else 1]
        counts = [given[v] + (steps[v] * rounds).astype(v.dtype) if v in steps else given[v] for v in counters]
        hoisted = _part([*consts, *counters], body.eqns, per_round)
        frames = jax.vmap(lambda *counts: hoisted(*outer, *counts))(*counts) + [given[v] for v in others]
        constants = _part(consts, body.eqns, fixed)(*outer)

        def step(state: list[jax.Array], frame: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = rest(*constants, *state, *frame)
            return outputs[: len(kept)], outputs[len(kept) :]

        state, ys = lax.scan(step, [given[carry[k]] for k in kept], frames, length, reverse)
        last = dict(zip(kept, state, strict=True))
        return [last[k] if k in last else given[v] + steps[v] * length for k, v in enumerate(carry)] + ys

    return scan

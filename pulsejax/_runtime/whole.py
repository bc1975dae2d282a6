"""A whole sequence, by a scan over wide steps and one end."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError
from pulsejax._events import listed
from pulsejax._lower.program import Program
from pulsejax._lower.width import widest
from pulsejax._plan.verify import excesses
from pulsejax._runtime.planned import Planned


def run_whole(planned: Planned, weights: Sequence[Array], streamed: Sequence[Array]) -> Any:
    arrays = [port.accept(x, on_host=False) for port, x in zip(planned.signature.ports, streamed, strict=True)]
    arrays = planned.signature.after_blank(arrays)
    length = planned.signature.length(arrays)
    planned.check_length(length, ended=True)
    if length < planned.plan.domain.shortest:
        results = planned.offline(weights, arrays)
    else:
        with planned.settings.kept():
            planned.confirm(length)
        program = planned.program(jax.default_backend(), True)
        if program not in planned.scans:  # JAX would keep a static argument, and its weights, for ever
            planned.scans[program] = jax.jit(functools.partial(_scan, planned, program), static_argnums=0)
        results, flags = planned.scans[program](
            length, program.prepare(weights), planned.default_derived(weights), arrays
        )
        results = planned.derivatives.guarding(results)
        if planned.plan.checks and isinstance(flags, jax.core.Tracer):
            for flag in dict.fromkeys(check.flag for check in planned.plan.checks):
                message = str(PulsifyError(*planned.explain_flags(flag, "")))
                results = eqx.error_if(results, flags & int(flag) != 0, message)
        elif planned.plan.checks:
            planned.raise_for(int(flags))
    pairs = zip(planned.outputs, results, strict=True)
    return planned.out_tree.unflatten([listed(out.listing, y) if out.listing else y for out, y in pairs])


def _scan(
    planned: Planned,
    program: Program,
    length: int,
    weights: Sequence[Array],
    derived: Sequence[Array],
    arrays: Sequence[Array],
) -> tuple[list[Any], Any]:
    ports, pulse = planned.signature.ports, planned.plan.pulse
    pulses = -(-length // pulse)
    blocks = -(-pulses // widest(planned.plan))
    width = -(-pulses // blocks)
    count = (pulses - 1) // width
    done = count * width * pulse
    state, pieces = program.init(weights, derived), []
    if count:
        chunks = []
        for port, x in zip(ports, arrays, strict=True):
            x = port.frames(x, 0, done)
            chunks.append(
                jnp.moveaxis(x.reshape(*x.shape[: port.axis], count, -1, *x.shape[port.axis + 1 :]), port.axis, 0)
            )
        state, steps = lax.scan(lambda state, chunk: program.step(weights, state, chunk, width), state, chunks)
        pieces.append([_joined(ys, out.axis) for ys, out in zip(steps, planned.outputs, strict=True)])
    # One wide end compiles fastest. But the plan is sized for an end of one pulse, and wider tiles may not fit it.
    left, tick = pulses - count * width, program.end_tick(pulses - count * width)
    if left > 1 and any(excesses(planned.plan, tick, planned.plan.step(tick).tiles)):
        chunk = [port.frames(x, done, (pulses - 1) * pulse) for port, x in zip(ports, arrays, strict=True)]
        state, results = program.step(weights, state, chunk, left - 1)
        pieces, done, left = [*pieces, results], (pulses - 1) * pulse, 1
    rest = [port.frames(x, done, None) for port, x in zip(ports, arrays, strict=True)]
    state, results = program.end(weights, state, rest, length - done, left)
    for k, out in enumerate(planned.outputs):
        if out.axis is not None:
            frames = lax.concatenate([*(piece[k] for piece in pieces), results[k]], out.axis)
            results[k] = lax.slice_in_dim(frames, out.delay, out.delay + out.length(length), axis=out.axis)
    return results, state.flags


def _joined(steps: Any, axis: int | None) -> Any:
    return None if axis is None else lax.collapse(jnp.moveaxis(steps, 0, axis), axis, axis + 2)

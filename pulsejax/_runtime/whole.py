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
from pulsejax._plan.verify import verify_indices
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
    state, steps = program.init(weights, derived), None
    if count:
        chunks = []
        for port, x in zip(ports, arrays, strict=True):
            x = port.frames(x, 0, done)
            chunks.append(
                jnp.moveaxis(x.reshape(*x.shape[: port.axis], count, -1, *x.shape[port.axis + 1 :]), port.axis, 0)
            )
        state, steps = lax.scan(lambda state, chunk: program.step(weights, state, chunk, width), state, chunks)
    rest = [port.frames(x, done, None) for port, x in zip(ports, arrays, strict=True)]
    verify_indices(planned.plan, program.end_tick(pulses - count * width), min(pulses, planned.plan.clock.horizon))
    state, results = program.end(weights, state, rest, length - done, pulses - count * width)
    for k, out in enumerate(planned.outputs):
        if (axis := out.axis) is not None:
            if steps is not None:
                results[k] = lax.concatenate(
                    [lax.collapse(jnp.moveaxis(steps[k], 0, axis), axis, axis + 2), results[k]], axis
                )
            results[k] = lax.slice_in_dim(results[k], out.delay, out.delay + out.length(length), axis=axis)
    return results, state.flags

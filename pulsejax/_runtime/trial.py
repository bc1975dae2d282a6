"""Run a model on fixed, made-up input, to see what it computes and what its buffers hold.

Saved files record the results, so the input is part of their format and must never change.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.ledger import Ledger, Piece
from pulsejax._runtime.limits import size_in_bytes
from pulsejax._runtime.signature import Port
from pulsejax._runtime.sketch import noise

_FEWEST_PULSES, MOST_PULSES = 16, 2**16
_MOST_BYTES_MOVED = 2**31


class Trial(NamedTuple):
    outputs: list[np.ndarray]
    buffers: list[list[np.ndarray]]  # after the last whole pulse


def trial_length(compiled: Compiled) -> int:
    """Past every delay and then as far as any buffer looks back, within a bound on the work. In the plan's units."""
    plan = compiled.planned.plan
    delay = max(-(-frames // plan.delays.rate(x)) for x, frames in plan.delays.delay.items())
    memory = max((-(-size // plan.delays.rate(kept.value)) for kept, size in plan.sizes.items()), default=0)
    per_call = size_in_bytes([*compiled.solo.passed, *compiled.initial]) // compiled.backlog_width
    per_pulse = per_call + 256 * size_in_bytes(compiled.chunk_examples(1)) + 1
    affordable = min(_MOST_BYTES_MOVED // per_pulse, MOST_PULSES)
    pulses = max(min(delay + memory + _FEWEST_PULSES, affordable), _FEWEST_PULSES)
    return compiled.planned.length_near(pulses * plan.pulse)


def run_trials(compiled: Compiled, length: int) -> list[Trial]:
    """On input that nearly every model gives numbers for, and then on input of both signs and a wider range."""
    ports = compiled.planned.signature.ports
    inputs = [[_made_up(k, port, length, is_wide) for k, port in enumerate(ports)] for is_wide in (False, True)]
    return [_run(compiled, Piece(arrays, length)) for arrays in inputs]


def _made_up(number: int, port: Port, length: int, is_wide: bool) -> np.ndarray:
    shape = port.sized(length)
    u, v = noise(f"input {number} {is_wide}", 2 * int(np.prod(shape))).reshape(2, *shape)
    if port.dtype == bool:
        return u < (0.6 if is_wide else 0.9)
    if jnp.issubdtype(port.dtype, jnp.integer):
        return np.floor(128 * u**3 if is_wide else 8 * u).astype(np.int64).astype(port.dtype)
    u, v = (8 * (2 * x - 1) ** 3 if is_wide else 0.1 + 0.8 * x for x in (u, v))
    return (u + 1j * v if jnp.issubdtype(port.dtype, jnp.complexfloating) else u).astype(port.dtype)


def _run(compiled: Compiled, piece: Piece) -> Trial:
    """As a stream would, but a flag does not stop it."""
    ledger, state, steps = Ledger(compiled.planned), compiled.place(compiled.initial), []
    ledger.add(piece)
    while ready := ledger.ready:
        width = compiled.backlog_width if ready >= compiled.backlog_width else 1
        state, results, _ = compiled.step(width)(compiled.passed, state, *ledger.take(width))
        steps.append([y if y is None else np.array(y) for y in results])
    buffers = compiled.packing.unpack([np.array(x) for x in state]).buffers
    results, _ = compiled.end()(compiled.passed, state, np.int32(ledger.waiting), *ledger.last_pulse())
    firsts, lasts = map(compiled.planned.out_tree.flatten_up_to, (ledger.emit(steps, 0), ledger.emit_end(results)))
    outputs = [
        last if out.axis is None else np.concatenate([first, last], 0 if out.listing else out.axis)
        for out, first, last in zip(compiled.planned.outputs, firsts, lasts, strict=True)
    ]
    return Trial(outputs, [jax.tree.leaves(buffer) for buffer in buffers])

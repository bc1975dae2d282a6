"""Run a model on fixed, made-up input, to see what it computes and what its buffers hold.

Saved files record the results, so the input is part of their format and must never change.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._lower.program import State
from pulsejax._runtime.engine import Engine, chunk_examples
from pulsejax._runtime.ledger import Ledger, Piece
from pulsejax._runtime.limits import size_in_bytes
from pulsejax._runtime.sketch import noise

_FEWEST_PULSES, MOST_PULSES = 16, 2**16
_MOST_BYTES_MOVED = 2**31


class Trial(NamedTuple):
    outputs: list[np.ndarray]
    buffers: list[list[np.ndarray]]  # after the last whole pulse


def trial_length(engine: Engine) -> int:
    """Past every delay and then as far as any buffer looks back, within a bound on the work. In the plan's units."""
    plan = engine.planned.plan
    delay = max(-(-frames // plan.delays.rate(x)) for x, frames in plan.delays.delay.items())
    memory = max((-(-size // plan.delays.rate(kept.value)) for kept, size in plan.sizes.items()), default=0)
    per_call = (engine.weight_bytes + engine.state_bytes) // engine.backlog_width
    per_pulse = per_call + 256 * size_in_bytes(chunk_examples(engine.planned, 1)) + 1
    affordable = min(_MOST_BYTES_MOVED // per_pulse, MOST_PULSES)
    pulses = max(min(delay + memory + _FEWEST_PULSES, affordable), _FEWEST_PULSES)
    return engine.planned.length_near(pulses * plan.pulse)


def run_trials(engine: Engine, length: int) -> list[Trial]:
    """On input that nearly every model gives numbers for, and then on input of both signs and a wider range."""
    signature, trials = engine.planned.signature, []
    for is_wide in False, True:
        ports, leaves = enumerate(signature.ports), enumerate(signature.controls.leaves)
        arrays = [_made_up(f"input {k}", port.sized(length), port.dtype, is_wide) for k, port in ports]
        controls = tuple(_made_up(f"control {k}", x.shape, x.dtype, is_wide) for k, x in leaves)
        first = engine.start(engine.derive(controls)) if controls else engine.first
        trials.append(_run(engine, first, Piece(arrays, length)))
    return trials


def _made_up(name: str, shape: tuple[int, ...], dtype: np.dtype, is_wide: bool) -> np.ndarray:
    u, v = noise(f"{name} {is_wide}", 2 * int(np.prod(shape))).reshape(2, *shape)
    if dtype == bool:
        return u < (0.6 if is_wide else 0.9)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.floor(128 * u**3 if is_wide else 8 * u).astype(np.int64).astype(dtype)
    u, v = (8 * (2 * x - 1) ** 3 if is_wide else 0.1 + 0.8 * x for x in (u, v))
    return (u + 1j * v if jnp.issubdtype(dtype, jnp.complexfloating) else u).astype(dtype)


def _run(engine: Engine, first: State, piece: Piece) -> Trial:
    """As a stream would, but a flag does not stop it."""
    ledger, solo, steps = Ledger(engine.planned), engine.solo(first), []
    ledger.add(piece)
    while ready := ledger.ready:
        width = engine.backlog_width if ready >= engine.backlog_width else 1
        steps.append(solo.step(width, ledger.take(width))[0])
    buffers, (results, _) = solo.read().buffers, solo.end(ledger.waiting, ledger.last_pulse())
    firsts, lasts = map(engine.planned.out_tree.flatten_up_to, (ledger.emit(steps, 0), ledger.emit_end(results)))
    outputs = [
        last if out.axis is None else np.concatenate([first, last], 0 if out.listing else out.axis)
        for out, first, last in zip(engine.planned.outputs, firsts, lasts, strict=True)
    ]
    return Trial(outputs, [jax.tree.leaves(buffer) for buffer in buffers])

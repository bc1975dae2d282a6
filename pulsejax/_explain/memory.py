"""How large each piece of state is, and which operation it is kept for."""

import math
from typing import Any

import jax

from pulsejax._explain.links import cause_among
from pulsejax._index.coords import unending
from pulsejax._index.expr import INF
from pulsejax._index.solve import least
from pulsejax._plan.plan import Plan
from pulsejax._plan.values import Kept, Read, Value, Written


def bytes_of(plan: Plan, kept: Kept) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(plan.state_shapes[kept]))


def owners(plan: Plan) -> dict[Kept, Value]:
    """A buffer belongs to the operation that reads furthest back in it, and a carry to its recurrence."""
    furthest = {kept: (INF, kept.value) for kept in plan.sizes}
    for step in (plan.step(plan.frame()), plan.step(plan.end_frame(1))):
        readers = {operand: key for key, tile in reversed(step.tiles.items()) for operand in tile.inputs}
        for key, tile in step.tiles.items():
            for operand in tile.inputs if isinstance(key, Read) else ():
                kept = operand.kept if isinstance(operand, Written) else operand
                if isinstance(kept, Kept) and kept.kind != "carry":
                    start = unending(key.spans[0].start) - plan.own_span(kept.value, step.frame).start
                    if (back := least(start, step.frame.given)) < furthest[kept][0]:
                        furthest[kept] = back, _owner(plan, readers, key)
    return {kept: owner for kept, (_, owner) in furthest.items()}


def _owner(plan: Plan, readers: dict[Any, Any], recalled: Read) -> Value:
    """The operation that a recalled tile goes to, past those that only move it there."""
    chain, key = [], readers.get(recalled)
    while key is not None and not isinstance(key, Written):
        if isinstance(key, Read):
            chain.append(key.value)
            if key.value in plan.delays.delay or not key.value.op.moves:
                break
        key = readers.get(key)
    return cause_among(chain[::-1] or [recalled.value])

"""How large each piece of state is, and which operation it is kept for."""

import math
from typing import Any

import jax

from pulsejax._explain.links import cause_among
from pulsejax._index.coords import unending
from pulsejax._index.expr import INF
from pulsejax._index.solve import least
from pulsejax._ir.steps import Kept, Read, Store, Written
from pulsejax._ir.values import Value
from pulsejax._plan.plan import Plan


def bytes_of(plan: Plan, kept: Kept) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(plan.state_shapes[kept]))


def owners(plan: Plan) -> dict[Kept, Value]:
    """A buffer belongs to the operation that reads furthest back in it, and a carry to its recurrence."""
    furthest = {kept: (INF, kept.value) for kept in plan.sizes}
    for step in (plan.step(plan.tick()), plan.step(plan.end_tick())):
        readers = {operand: key for key, tile in [*step.tiles.items()][::-1] for operand in tile.inputs}
        for key, tile in step.tiles.items():
            if not isinstance(key, Read):
                continue
            for operand in tile.inputs:
                kept = operand.kept if isinstance(operand, Written) else operand
                if isinstance(kept, Kept) and kept.kind is not Store.CARRY:
                    start = unending(key.spans[0].start) - plan.delays.own_span(kept.value, step.tick).start
                    if (back := least(start, step.tick.given)) < furthest[kept][0]:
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

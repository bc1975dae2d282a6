"""Gather delay, state, work and notable operations by the user's source lines."""

import collections
from collections.abc import Iterable, Iterator
from fractions import Fraction

from pulsejax._errors import Line
from pulsejax._explain import memory, work
from pulsejax._explain.attention import attentions
from pulsejax._explain.figures import LineCost, Note, Place
from pulsejax._explain.latency import Rise
from pulsejax._ir.ops import is_skew
from pulsejax._ir.steps import Kept, Read, Store
from pulsejax._ir.values import Value
from pulsejax._plan.plan import Plan


def place_of(line: Line | None) -> Place | None:
    return Place(line.file, line.number, line.function, line.text) if line else None


def line_costs(plan: Plan, paths: Iterable[tuple[Rise, ...]], owners: dict[Kept, Value], unit: int) -> list[LineCost]:
    """The lines that cost anything, in the order that they first run on the stream."""
    delay: dict[Line | None, Fraction] = collections.defaultdict(Fraction)
    for path in {path[-1]: path for path in paths if path}.values():
        line = path[-1].cause.line
        added = sum((rise.added for rise in path if rise.cause.line == line), Fraction())
        delay[line] = max(delay[line], added, key=abs)
    state, flops = collections.Counter[Line | None](), collections.Counter[Line | None]()
    for kept, owner in owners.items():
        state[owner.line] += memory.bytes_of(plan, kept)
    for key, tile in work.computed_tiles(plan):
        flops[key.value.line] += work.flops_of(key, tile)
    lines = dict.fromkeys([*(x.line for x in plan.values if x.data and x.eqn), *delay, *state, *flops])
    return [
        LineCost(place_of(line), float(delay[line] * unit), state[line], flops[line])
        for line in lines
        if delay[line] or state[line] or flops[line]
    ]


def notes(plan: Plan, owners: dict[Kept, Value]) -> list[Note]:
    found = sorted(_notable(plan, owners), key=lambda item: item[0].number)
    counts = collections.Counter((value.line, kind, detail) for value, kind, detail in found)
    return [Note(place_of(line), kind, detail, count) for (line, kind, detail), count in counts.items()]


def _notable(plan: Plan, owners: dict[Kept, Value]) -> Iterator[tuple[Value, str, str]]:
    yield from ((attention.value, "attention", f"a tile of {attention.tile}") for attention in attentions(plan))
    skews = {}
    for key, tile in plan.step(plan.tick()).tiles.items():
        if isinstance(key, Read) and is_skew(key.value):
            for source in (k for k in tile.inputs if isinstance(k, Read) and k.value is key.value.op.needs[0].value):
                skews[key.value] = " to ".join(" by ".join(str(s.size) for s in k.spans) for k in (source, key))
    yield from ((value, "diag_gather", f"skews {sizes}") for value, sizes in skews.items())
    for kept, owner in owners.items():
        if kept.kind is Store.HEAD:
            yield owner, "cache", f"reads from the first {_frames(plan.sizes[kept])}"
        elif kept.kind is Store.CARRY:
            yield owner, "recurrence", f"{owner.name} over {_frames(plan.delays.rate(owner))}"


def _frames(count: int) -> str:
    return "1 frame" if count == 1 else f"{count} frames"

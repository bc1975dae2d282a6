"""The plan with its views and bands folded away: which frames of which stored values each stored value reads."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from pulsejax._index.coords import Shape, inside
from pulsejax._index.expr import Size, both, substitute, unbounded, within
from pulsejax._ir.ops import Choose, Map, Sliding
from pulsejax._ir.steps import frames_per_pulse
from pulsejax._ir.values import Value
from pulsejax._plan.plan import Plan

NOW = unbounded("now", 0)  # the reader's frame


class Link(NamedTuple):
    """Where `when` holds, frame NOW of the reader needs frame `where` of `source`. No time axis counts as one frame."""

    source: Value
    where: Size
    when: Size
    cause: Value  # the operation that reaches across time, or else the reader


Links = dict[Value, list[Link]]  # by reader, operands first


def length_of(value: Value) -> Size:
    return value.shape[value.axes[0]] if value.axes else 1


def rate_of(value: Value) -> Fraction:
    """Frames per unit of T."""
    return frames_per_pulse(length_of(value), 1)


def cause_among(chain: Sequence[Value]) -> Value:
    """Of a reader and the values that it reads through, the first that does more than work on each frame alone."""
    return next((value for value in chain if not _works_per_frame(value)), chain[0])


def _works_per_frame(value: Value) -> bool:
    if isinstance(value.op, Sliding):
        return all(taps.count == 1 for taps in value.op.taps.values() if taps.axis in value.axes)
    return isinstance(value.op, (Map, Choose))


def links_of(plan: Plan) -> Links:
    stored = {*plan.delays.delay, *plan.delays.ready, *plan.inputs}
    readers = sorted({*stored, *plan.outputs}, key=lambda value: value.number)
    return {value: list(dict.fromkeys(_links(value, stored))) for value in readers}


def _links(reader: Value, stored: set[Value]) -> Iterator[Link]:
    needs = [need for need in reader.op.needs if need.value.data]
    if isinstance(reader.op, Map) and all(need.value in stored and need.when == 1 for need in needs):
        yield from (Link(need.value, NOW if need.value.axes else 0, 1, reader) for need in needs)
        return
    now: dict[Size, Size] = {reader.coords[axis]: NOW for axis in reader.axes}
    start = tuple(substitute(x, now) for x in reader.coords)
    pending: list[tuple[tuple[Value, ...], Shape, Size]] = [((reader,), start, inside(start, reader.shape))]
    seen = set()
    while pending:
        chain, index, when = pending.pop()
        for value, where, condition in chain[-1].needs_at(index, when):
            needed = both(when, condition)
            if not value.data or needed == 0 or (value, where, needed) in seen:
                continue
            seen.add((value, where, needed))
            if value in stored:
                frame = where[value.axes[0]] if value.axes else 0
                yield Link(value, frame, both(needed, within(frame, 0, length_of(value))), cause_among(chain))
            else:
                pending.append(((*chain, value), where, needed))

"""Attention over streams that were joined end to end, as Emformer joins copies of its right context to its input.

Where the second stream starts depends on T, so no frame of it has a place until the end. But per-frame work and
reductions over keys do not mind the order of frames. So each value on such an axis has a twin, in which the parts take
turns, and whatever reads one part of the value reads the twin instead.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pulsejax._index.coords import Shape
from pulsejax._index.expr import Size, both, clip, ge, lt, maximum, mentions, select, substitute, within
from pulsejax._index.solve import possible, simplify
from pulsejax._ir import ops
from pulsejax._ir.ops import KEY, Choose, Index, Map, Reduce, View
from pulsejax._ir.steps import frames_per_pulse
from pulsejax._ir.values import Facts, Need, Value, ancestors
from pulsejax._plan.maker import Maker
from pulsejax._trace.domain import Domain

_MOST_PARTS = 4


class Part(NamedTuple):
    """`size` frames from `start` on. In the twin they are `count` in every `cycle`, from `offset` on."""

    start: Size
    size: Size
    count: int  # type: ignore[assignment]
    offset: int
    cycle: int

    def place(self, frame: Size) -> Size:
        return frame // self.count * self.cycle + self.offset + frame % self.count

    def holds(self, place: Size) -> Size:
        return within(place % self.cycle, self.offset, self.offset + self.count)

    def frame(self, place: Size) -> Size:
        return place // self.cycle * self.count + clip(place % self.cycle - self.offset, 0, self.count - 1)


class Layout(NamedTuple):
    """If the parts do not run out together there are holes. A hole is no key, and as a query it repeats the last frame
    of the part `filler`, so that its row has keys and a finite gradient.
    """

    parts: tuple[Part, ...]
    size: Size
    filler: Part | None = None

    def is_real(self, place: Size) -> Size:
        holes = (both(part.holds(place), ge(part.frame(place), part.size)) for part in self.parts)
        return both(*(1 - hole for hole in holes)) if self.filler else 1

    def cases(self, place: Size) -> list[tuple[Size, Part, Size]]:
        """What may be at a place: a condition, a part, and a frame of it."""
        if self.filler is None:
            return [(part.holds(place), part, part.frame(place)) for part in self.parts]
        real = [(both(p.holds(place), lt(p.frame(place), p.size)), p, p.frame(place)) for p in self.parts]
        return [*real, (1 - self.is_real(place), self.filler, self.filler.size - 1)]


class Region(NamedTuple):
    """One part on each joined axis."""

    holds: Size  # in the twin's coordinates
    original: dict[Size, Size]  # the value's coordinates, from those within the parts
    given: Size  # what holds of those within the parts
    frames: dict[Size, Size]  # those within the parts, from the twin's

    def placed(self, e: Size) -> Size:
        return substitute(simplify(substitute(e, self.original), self.given), self.frames)


def join(b: Maker, sizes: Sequence[Size], total: Size) -> None:
    """Note that axes of size `total` are these pieces, end to end."""
    parts = tuple(part for n in sizes for part in b.joined.get(n, (n,)))
    are_streams = all(frames_per_pulse(n, 1) > 0 for n in parts)
    if are_streams and len(parts) <= _MOST_PARTS and sum(parts) is total and _arranged(parts, b.domain):
        b.joined.setdefault(total, parts)


@functools.lru_cache(maxsize=256)
def _arranged(sizes: Shape, domain: Domain) -> Layout | None:
    (*starts, total), rates = itertools.accumulate(sizes, initial=0), [frames_per_pulse(n, 1) for n in sizes]
    scale = math.lcm(*(rate.denominator for rate in rates))
    counts = [int(rate * scale) // math.gcd(*(int(other * scale) for other in rates)) for rate in rates]
    for order in itertools.permutations(range(len(sizes))):
        turns = zip(order, itertools.accumulate((counts[k] for k in order), initial=0), strict=False)
        parts = tuple(Part(starts[k], sizes[k], counts[k], offset, sum(counts)) for k, offset in turns)
        if not any(possible(domain.condition, ge(part.place(part.size - 1), total)) for part in parts):
            return Layout(parts, total)
    cycles = simplify(functools.reduce(maximum, (-(-part.size // part.count) for part in parts)), domain.condition)
    filler = next((part for part in parts if not possible(domain.condition, lt(part.size, 1))), None)
    return filler and Layout(parts, sum(counts) * cycles, filler)


def _layout(b: Maker, total: Size) -> Layout:
    layout = _arranged(b.joined[total], b.domain)
    assert layout is not None
    return layout


def _regions(b: Maker, variables: Sequence[Size], sizes: Shape) -> Iterator[Region]:
    layouts = {x: _layout(b, n) for x, n in zip(variables, sizes, strict=True) if n in b.joined}
    for cases in itertools.product(*(layout.cases(x) for x, layout in layouts.items())):
        chosen = {x: part for x, (_, part, _) in zip(layouts, cases, strict=True)}
        bounds = (lt(x, chosen[x].size if x in chosen else n) for x, n in zip(variables, sizes, strict=True))
        yield Region(
            both(*(holds for holds, _, _ in cases)),
            {x: part.start + x for x, part in chosen.items()},
            both(b.domain.condition, *bounds),
            {x: frame for x, (_, _, frame) in zip(layouts, cases, strict=True)},
        )


def _placed(e: Size, regions: Sequence[Region]) -> Size:
    """`e` in the twin's coordinates. It is simplified part by part, which is where T cancels."""
    if not any(mentions(e, x) for x in regions[0].original):
        return e
    placed = regions[0].placed(e)
    for region in regions[1:]:
        placed = select(region.holds, region.placed(e), placed)
    return placed


def _is_joined(b: Maker, x: Value) -> bool:
    return any(n in b.joined for n in x.shape)


def _has_twin_operands(b: Maker, x: Value) -> bool:
    return _is_joined(b, x) and isinstance(x.op, (Map, Choose, Reduce))


def read(b: Maker, x: Value, shape: Shape, where: Shape) -> Value:
    """`x[where]`."""
    source, where = _source(b, x, where, b.given(shape))
    return b.view(source, shape, where)


def _source(b: Maker, x: Value, where: Shape, given: Size) -> tuple[Value, Shape]:
    """The same elements in the twin, if attention went into `x` and they lie in one part."""
    history = ancestors([x], through=lambda y: _is_joined(b, y))
    if b.tangled.intersection(history) or not any(isinstance(y.op, Reduce) and _is_joined(b, y) for y in history):
        return x, where
    places = []
    for e, n in zip(where, x.shape, strict=True):
        if n in b.joined:
            parts = (p for p in _layout(b, n).parts if not possible(given, 1 - within(e - p.start, 0, p.size)))
            if (part := next(parts, None)) is None:
                return x, where
            e = part.place(e - part.start)
        places.append(e)
    return _twin(b, x), tuple(places)


def with_keys_in_turn(b: Maker, reduced: Value) -> Value:
    """A reduction for queries that are one plain stream needs no slice to call for its twin."""
    is_due = isinstance(reduced.op, Reduce) and reduced.op.size in b.joined and bool(reduced.axes)
    return _copy(b, reduced) if is_due and not _is_joined(b, reduced) else reduced


def _twin(b: Maker, x: Value) -> Value:
    if not _is_joined(b, x):
        return x
    for y in ancestors([x], through=lambda y: y not in b.twins and _has_twin_operands(b, y)):
        if _is_joined(b, y) and y not in b.twins:
            user, b.eqn = b.eqn, y.eqn
            b.twins[y] = _copy(b, y)
            b.eqn = user
    return b.twins[x]


def _copy(b: Maker, x: Value) -> Value:
    op, regions = x.op, list(_regions(b, x.coords, x.shape))
    shape = tuple(_layout(b, n).size if n in b.joined else n for n in x.shape)
    facts = _placed_facts(x.facts, regions)
    if isinstance(op, Index) and not op.data:
        return b.add(ops.index(_placed(op.formula, regions)), shape, x.dtype, facts)
    if isinstance(op, View) and not op.data:
        return _viewed(b, op.source, op.where, op.zeroed, shape, regions)
    if isinstance(op, Reduce):
        op = _reduction(b, x, op)
    elif isinstance(op, (Map, Choose)):
        needs = (Need(_twin(b, y), where, _placed(when, regions)) for y, where, when in op.needs)
        op = dataclasses.replace(op, needs=tuple(needs))
    else:
        return _viewed(b, x, x.coords, False, shape, regions, may_use_twin=False)
    twin = b.add(op, shape, x.dtype, facts)
    if x in b.opened:
        b.opened[twin] = _twin(b, b.opened[x])
    return twin


def _placed_facts(facts: Facts, regions: Sequence[Region]) -> Facts:
    integer, unwrapped = (None if e is None else _placed(e, regions) for e in (facts.integer, facts.unwrapped))
    ramp = facts.ramp and facts.ramp._replace(form=_placed(facts.ramp.form, regions))
    return Facts(integer, unwrapped, ramp, tuple(c._replace(when=_placed(c.when, regions)) for c in facts.cases))


def _viewed(
    b: Maker, x: Value, where: Shape, zeroed: bool, shape: Shape, regions: Sequence[Region], may_use_twin: bool = True
) -> Value:
    branches = []
    for region in regions:
        source, index = x, tuple(simplify(substitute(e, region.original), region.given) for e in where)
        if possible(region.given, *(within(e, 0, n) for e, n in zip(index, x.shape, strict=True))):
            source, index = _source(b, x, index, region.given) if may_use_twin else (x, index)
            branches.append(
                (region.holds, b.view(source, shape, [substitute(e, region.frames) for e in index], zeroed))
            )
        elif zeroed:
            branches.append((region.holds, b.scalar(0, x.dtype)))
    # Where a view is off its source nothing uses it, so any branch may stand there.
    *others, (_, last) = branches or [(1, b.scalar(0, x.dtype))]
    return b.choose(shape, [*others, (both(*(1 - when for when, _ in others)), last)])


def _reduction(b: Maker, x: Value, op: Reduce) -> Reduce:
    live = _placed(op.live, list(_regions(b, (*x.coords, KEY), (*x.shape, op.size))))
    needs, size = [Need(_twin(b, y), where) for y, where, _ in op.needs], op.size
    if size in b.joined:
        layout = _layout(b, size)
        live, size = both(live, layout.is_real(KEY)), layout.size
        for k, (y, where, _) in enumerate(needs):
            real, neutral = layout.is_real(y.coords[where.index(KEY)]), b.scalar(op.monoid.identity(y.dtype), y.dtype)
            needs[k] = Need(b.choose(y.shape, [(real, y), (1 - real, neutral)]), where)
    return ops.reduction(op.monoid, op.node, needs, size, live, op.fill)

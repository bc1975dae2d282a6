"""Reshapes whose strides depend on T, such as `[T, 2T] -> [2T, T]` or `[B, T] -> [B * T]`.

No tile of such a result is a tile of its operand. But what follows usually undoes the mixing, so the index maps of
everything that only moves data are composed, and the composition is streamed. This is how the skew trick folds.
"""

import itertools
from collections.abc import Iterator, Sequence

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import Shape, coordinates, flat_index
from pulsejax._index.expr import Size, both, either, has_product, mentions, within
from pulsejax._index.polynomial import divide
from pulsejax._index.solve import possible, simplify
from pulsejax._ir.ops import Choose, Groups, Index, Map, Mix, View
from pulsejax._ir.values import Facts, Need, Value, all_of, ancestors
from pulsejax._plan.maker import Maker


def mix(
    b: Maker,
    source: Value,
    shape: Shape,
    groups: Groups,
    twin: Value | None = None,
    folded: tuple[int, int] | None = None,
) -> Value:
    value = b.add(Mix((all_of(source),), source, groups, twin, folded), shape, source.dtype, Facts())
    b.tangled.add(value)
    return value


def _unflatten(flat: Size, sizes: Sequence[Size], given: Size) -> list[tuple[Size, list[Size]]] | None:
    if len(sizes) <= 1:
        return [(1, [flat] * len(sizes))]
    cases = divide(flat, sizes[-1], given)
    found = []
    for when, quotient, remainder in cases or ():
        outer = _unflatten(quotient, sizes[:-1], both(given, when))
        if outer is None:
            return None
        found += [(both(when, also), [*index, remainder]) for also, index in outer]
    return None if cases is None else found


def _locate(b: Maker, value: Value, index: Shape, when: Size, given: Size) -> Iterator[Need]:
    """The elements of untangled values that `value[index]` copies."""
    op = value.op
    if value not in b.tangled or isinstance(op, Index) or not value.timed:
        yield Need(value, index, when)
        return
    if not isinstance(op, Mix):
        if not op.moves:
            raise _cannot(b, value)
        for need in value.needs_at(index):
            if has_product(need.when):
                # Zero padding of a flattened matrix. The range of its rows says the same, without a product.
                if not (isinstance(op, View) and isinstance(op.source.op, Mix)):
                    raise _cannot(b, value)
                need = need._replace(when=1)
            if possible(given, when, need.when):
                yield from _locate(b, need.value, need.where, both(when, need.when), given)
        return
    cases: list[tuple[Size, dict[int, Size]]] = [(when, {})]
    for old, new in op.groups:
        flat = flat_index([index[axis] for axis in new], [value.shape[axis] for axis in new])
        split = _unflatten(flat, [op.source.shape[axis] for axis in old], both(given, when))
        if split is None:
            raise _cannot(b, value)
        cases = [(both(a, c), axes | dict(zip(old, part, strict=True))) for a, axes in cases for c, part in split]
    for case, axes in cases:
        where = tuple(axes.get(axis, 0) for axis in range(len(op.source.shape)))
        ranges = (within(e, 0, size) for e, size in zip(where, op.source.shape, strict=True))
        real = simplify(both(*itertools.filterfalse(has_product, ranges)), both(given, case))
        yield from _locate(b, op.source, where, both(case, real), given)


def _cannot(b: Maker, value: Value) -> PulsifyError:
    return PulsifyError(
        "this reshape spreads frames over the whole result, and pulsejax cannot yet follow them through what is next.",
        Reason.NO_RULE,
        [value.line, b.eqn.line if b.eqn else None],
        "Transpose so that time comes first among the axes that are merged or split.",
    )


def untangle(b: Maker, value: Value) -> Value:
    user, given = b.eqn, b.given(value.shape)
    regions: dict[tuple[Value, Shape], Size] = {}
    for source, where, when in _locate(b, value, value.coords, 1, given):
        regions[source, where] = either(regions.get((source, where), 0), when)
    b.eqn = value.eqn
    branches = [(when, b.view(source, value.shape, where)) for (source, where), when in regions.items()]
    if possible(given, rest := 1 - either(*regions.values())):
        branches.append((rest, b.zeros((), value.dtype)))
    result = b.choose(value.shape, [(1, branches[0][1])] if len(branches) == 1 else branches)
    b.eqn = user
    return result


def is_even(x: Value) -> bool:
    """Whether every frame of `x` is the same."""

    def only_repeats(value: Value) -> bool:
        chooses_by_time = any(mentions(need.when, value.coords[axis]) for need in value.op.needs for axis in value.axes)
        return isinstance(value.op, (Map, Choose)) and value.op.moves and not chooses_by_time

    return not x.data and all(only_repeats(s) for s in ancestors([x], through=lambda s: bool(s.axes)) if s.axes)


def refold(b: Maker, interleaved: Value, folded: tuple[int, int]) -> Value:
    """From the order `[T * B * F]` back to `[B * T * F]`."""
    (axis,), shape, (batch, inner) = interleaved.axes, interleaved.shape, folded
    sizes = [batch, shape[axis] // (batch * inner), *([inner] if inner > 1 else [])]
    split, stop = (*shape[:axis], *sizes, *shape[axis + 1 :]), axis + len(sizes)
    xs = coordinates(split)
    row, t, *within_frame = xs[axis:stop]
    source = b.view(interleaved, split, [*xs[:axis], (t * batch + row) * inner + sum(within_frame), *xs[stop:]])
    old = [*([a] for a in range(axis)), list(range(axis, stop)), *([a] for a in range(stop, len(split)))]
    return mix(b, source, shape, [(axes, [a]) for a, axes in enumerate(old)], interleaved, folded)

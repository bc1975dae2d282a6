"""Sorting and selection. No branch depends on the data, so comparisons fill whole vectors."""

from collections.abc import Sequence

import numpy as np

from pulsejax._lower.flat.arithmetic import total_order
from pulsejax._lower.flat.expressions import INT32, Expr, is_float, where
from pulsejax._lower.flat.graphs import rule
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.loads import load
from pulsejax._lower.native.rules.windows import same
from pulsejax._lower.native.translate import REAL
from pulsejax._lower.native.views import View, constant, fresh
from pulsejax._trace.graph import Eqn

_PASSES_PER_RANKING = 4  # choosing one element costs about as much as ranking this many
_MOST_RANKED = 512


def _positions(n: int) -> View:
    return constant(np.arange(n), INT32)


def _column(x: View) -> View:
    return x.broadcast((*x.shape, 1), range(len(x.shape)))


def _first_best(b: Builder, op: str, x: View) -> View:
    """Along the last axis. NaN beats every number."""
    n, best = x.shape[-1], _column(b.reduce(op, same, [x], 1))
    return b.reduce("min", lambda x, best, i: where(x.eq(best) | x.ne(x), i, n - 1), [x, best, _positions(n)], 1)


def _along_last(x: View, index: View) -> View:
    """`x` at `index`, which is inside its last axis."""
    axes = [*((n, axis, 1) for axis, n in enumerate(x.shape[:-1])), (index.shape[-1], None, 0)]
    return x.walked(axes).shifted(index, x.strides[-1], x.shape[-1] - 1)


def _precedes(*keys: Expr) -> Expr:
    """Whether the first half of `keys` sorts before the second."""
    *pairs, (last, other_last) = zip(keys[: len(keys) // 2], keys[len(keys) // 2 :], strict=True)
    result = last < other_last
    for own, other in reversed(pairs):
        result = (own < other) | (own.eq(other) & result)
    return result


def _by_rank(b: Builder, keys: Sequence[View], arrays: Sequence[View]) -> list[View]:
    """An element's place is the count of those that sort before it."""
    others = [b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])) for x in keys]
    places = b.reduce("add", lambda *xs: _precedes(*xs).to(INT32), [*others, *map(_column, keys)], 1)
    results = [fresh(x.dtype, x.shape) for x in arrays]
    for result, x in zip(results, arrays, strict=True):
        b.write(_along_last(result, places), x)
    return results


def _by_network(b: Builder, keys: Sequence[View], arrays: Sequence[View]) -> list[View]:
    """Batcher's bitonic network, in the form whose every exchange puts the smaller element first.

    Elements past the end would be the largest and never move, so an exchange with one of them is left out.
    """
    n = keys[0].shape[-1]
    sizes = [2**k for k in range((n - 1).bit_length())]
    masks = constant([mask for k, size in enumerate(sizes) for mask in (2 * size - 1, *sizes[:k][::-1])], INT32)
    keys = [b.copy(x) for x in keys]

    def exchanged(i: Expr, partner: Expr, *xs: Expr) -> list[Expr]:
        stays = _precedes(*xs).eq(i < partner)
        return [where(stays, own, other) for own, other in zip(xs, xs[len(keys) :], strict=False)]

    with b.repeat(masks.size) as counter:
        partners = b.map(lambda i, mask: where((i ^ mask) < n, i ^ mask, i), _positions(n), masks.picked(0, counter))
        b.assign(keys, b.map_all(exchanged, _positions(n), partners, *keys, *(_along_last(x, partners) for x in keys)))
    return [_along_last(b.copy(x) if x.jumps(-1) else x, keys[-1]) for x in arrays]


def _sorted(b: Builder, keys: Sequence[View], arrays: Sequence[View]) -> list[View]:
    """Along the last axis, with ties going by position."""
    n = keys[0].shape[-1]
    return (_by_rank if n <= _MOST_RANKED else _by_network)(b, [*keys, _positions(n).broadcast(keys[0].shape)], arrays)


@rule(REAL, "argmax argmin")
def _arg(b: Builder, eqn: Eqn, x: View) -> View:
    (axis,) = eqn.params["axes"]
    return b.convert(_first_best(b, eqn.name.removeprefix("arg"), x.moved(axis, -1)), eqn.outputs[0].dtype)


@rule(REAL, "sort")
def _sort(b: Builder, eqn: Eqn, *arrays: View) -> list[View]:
    def key(x: Expr) -> Expr:
        return total_order(where(x.eq(0), 0, where(x.ne(x), np.nan, x))) if is_float(x.dtype) else x

    axis = eqn.params["dimension"]
    moved = [x.moved(axis, -1) for x in arrays]
    return [x.moved(-1, axis) for x in _sorted(b, [b.map(key, x) for x in moved[: eqn.params["num_keys"]]], moved)]


@rule(REAL, "top_k")
def _top_k(b: Builder, eqn: Eqn, x: View) -> list[View]:
    k, axis = eqn.params["k"], eqn.params.get("axis", -1)
    x = x.moved(axis, -1)
    n, keys = x.shape[-1], b.map(lambda x: ~total_order(x), x)
    if k * _PASSES_PER_RANKING >= min(n, _MOST_RANKED):
        results = _sorted(b, [keys], [x, _positions(n).broadcast(x.shape)])
        return [y.sliced(-1, 0, k).moved(-1, axis) for y in results]
    rows, info = x.shape[:-1], np.iinfo(np.uint8 if keys.dtype == bool else keys.dtype)
    keys, indices = b.convert(keys, info.dtype), fresh(INT32, (*rows, k))
    last_key = b.copy(constant(info.min, info.dtype).broadcast(rows))
    last_index = b.copy(constant(-1, INT32).broadcast(rows))

    def is_left(key: Expr, i: Expr, last_key: Expr, last_index: Expr) -> Expr:
        return (key > last_key) | (key.eq(last_key) & (i > last_index))

    with b.repeat(k) as counter:
        operands = [keys, _positions(n), _column(last_key), _column(last_index)]
        best = b.reduce("min", lambda *xs: where(is_left(*xs), xs[0], info.max), operands, 1)
        operands.append(_column(best))
        index = b.reduce("min", lambda *xs: where(is_left(*xs[:4]) & xs[0].eq(xs[4]), xs[1], n - 1), operands, 1)
        b.store(indices.picked(-1, counter), load(index))
        b.assign([last_key, last_index], [best, index])
    return [y.moved(-1, axis) for y in (_along_last(b.copy(x) if x.jumps(-1) else x, indices), indices)]

"""Products and reductions of tiles."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from pulsejax._define import extremes
from pulsejax._define.arrays import Array, where
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Contract, Fold, OverKeys, Rank


def _logaddexp(a: Array, b: Array) -> Array:
    """Smooth where the two are equal, and with a derivative where both are -inf, as frames that do not exist are."""
    high, low = jnp.where(a >= b, a, b), jnp.where(a >= b, b, a)
    is_decided = (high == low) & jnp.isinf(high)
    return high + jnp.log1p(jnp.exp(jnp.where(is_decided, 0, low - high)))


COMBINE: dict[Monoid, Callable[[Array, Array], Array]] = {
    Monoid.SUM: jnp.add,
    Monoid.PRODUCT: lax.mul,
    Monoid.MAX: lax.max,
    Monoid.MIN: lax.min,
    Monoid.OR: lax.bitwise_or,
    Monoid.XOR: lax.bitwise_xor,
    Monoid.AND: lax.bitwise_and,
    Monoid.LOGSUMEXP: _logaddexp,
}


def reduced(node: Fold | Contract, inputs: Sequence[Array]) -> Array:
    if isinstance(node, Fold):
        return getattr(lax, node.monoid.value)(*inputs, axes=node.axes)
    lhs, rhs = inputs
    return lax.dot_general(
        lhs, rhs, (node.contracted, node.batch), node.precision, preferred_element_type=node.preferred_element_type
    )


def over_keys(node: OverKeys, inputs: Sequence[Array], inner: Callable[..., Array] = reduced) -> Array:
    assert not isinstance(node.inner, Rank)
    pairs = zip(inputs[::2], inputs[1::2], strict=True)
    kept = [where(keep, x, node.monoid.identity(x.dtype)) for x, keep in pairs]
    if isinstance(node.inner, Fold) and len(kept) > 1 and extremes.shares_ties(node.monoid, kept[0].dtype):
        spans = [extremes.of_tile(node.inner, x) for x in kept]
        return functools.reduce(functools.partial(extremes.joined, node.monoid), spans).value
    count = 1 if isinstance(node.inner, Fold) else 2
    parts = (inner(node.inner, kept[k : k + count]) for k in range(0, len(kept), count))
    return functools.reduce(COMBINE[node.monoid], parts)

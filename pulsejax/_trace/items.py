"""Whether the function of an associative scan treats each item alone, as JAX asks but does not check."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pulsejax import _compat
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Eqn, Graph, Var
from pulsejax._trace.match import same_array

_COUNTS = 7919, 7927  # primes, so that an axis which holds the items is known by its size
_ALONG_AN_AXIS = "axis dimension dimensions".split()
_KEEP_THE_SIZE = "cumlogsumexp cummax cummin cumprod cumsum iota rev sort".split()


def treats_items_alone(fn: Callable[[Any, Any], Any], elems: Any, axis: int) -> bool:
    try:
        first, second = (_traced(fn, elems, axis, count) for count in _COUNTS)
    except (TypeError, ValueError):  # it closes over an array that has the real number of items
        return False
    if [eqn.name for eqn in first.walk()] != [eqn.name for eqn in second.walk()]:
        return False
    constants = zip(first.constants(), second.constants(), strict=True)
    return all(same_array(a.constant, b.constant) for a, b in constants) and not any(map(_mixes, first.walk()))


def _traced(fn: Callable[[Any, Any], Any], elems: Any, axis: int, count: int) -> Graph:
    def resized(x: Any) -> jax.ShapeDtypeStruct:
        x = jnp.asarray(x)
        return jax.ShapeDtypeStruct((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype, weak_type=x.weak_type)

    leaves, tree = jax.tree.flatten([jax.tree.map(resized, elems)] * 2)
    jaxpr, captured, _ = _compat.trace(lambda *xs: fn(*jax.tree.unflatten(tree, xs)), leaves)
    return flatten(jaxpr, count, captured)


def _item_axes(v: Var) -> list[int]:
    return [axis for axis, n in enumerate(v.shape) if isinstance(n, int) and n and n % _COUNTS[0] == 0]


def _mixes(eqn: Eqn) -> bool:
    """Whether it sums over the items, picks or pairs them, or runs along them."""
    if eqn.name in _KEEP_THE_SIZE:
        axes: Sequence[int] = jax.tree.leaves([eqn.params.get(key) for key in _ALONG_AN_AXIS])
        return bool({*axes} & {*_item_axes(eqn.outputs[0])})
    return any(map(_item_axes, eqn.inputs)) and max(len(_item_axes(v)) for v in eqn.outputs) != 1

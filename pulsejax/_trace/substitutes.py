"""Stand-ins, during tracing, for library functions whose program changes shape with the length."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax import _compat
from pulsejax._errors import Line
from pulsejax._trace.graph import Eqn, Graph
from pulsejax._trace.items import treats_items_alone
from pulsejax._trace.prefixes import counting_scan
from pulsejax._trace.search import BINARY_SEARCH, search, search_p
from pulsejax._trace.source import calling_line

_TREE_SCAN = inspect.unwrap(lax.associative_scan)
_ARRAY = jnp.array
_STAND_IN = "associative_scan_by_counter"
_CONVOLVE: Callable[..., jax.Array] = jnp.convolve
_IN_ORDER = "convolve_in_order"


class Choices(NamedTuple):
    """The user's lines that keep JAX's own function, and those that convolve a kernel with a signal, in that order."""

    own: frozenset[Line] = frozenset()
    kernel_first: frozenset[Line] = frozenset()


_NO_CHOICES = Choices()
choices = jax.make_user_context(_NO_CHOICES)  # part of jit's cache key, and set per thread


def _associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The same prefixes, one after another rather than by a tree whose depth depends on the length."""
    axis %= jnp.ndim(jax.tree.leaves(elems)[0])
    if calling_line() in choices.value.own or not treats_items_alone(fn, elems, axis):
        return _TREE_SCAN(fn, elems, reverse, axis)
    with jax.named_scope(_STAND_IN):
        return counting_scan(fn, elems, reverse, axis)


def is_counting_scan(eqn: Eqn) -> bool:
    """Whether this is the scan that stands in for an associative one, and not one inside its `fn`."""
    return eqn.name == "scan" and _STAND_IN in str(eqn.original.source_info.name_stack)


def _lines_off_time(merged: Graph) -> frozenset[Line]:
    """The lines whose associative scans and searches all run along axes of a fixed size, and so need no stand-in."""
    sizes = [(eqn.line, eqn.params["length"]) for eqn in merged.walk() if is_counting_scan(eqn)]
    sizes += [(eqn.line, eqn.inputs[0].shape[0]) for eqn in merged.walk() if eqn.primitive is search_p]
    along_time = {line for line, size in sizes if not isinstance(size, int)}
    return frozenset(line for line, _ in sizes if line and line not in along_time)


def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None, **options: Any) -> jax.Array:
    line, is_plain = calling_line(), sorter is None and side in ("left", "right") and jnp.ndim(a) == 1
    if line is None or line in choices.value.own or options.get("method", "scan") != "scan" or not is_plain:
        return BINARY_SEARCH(a, v, side, sorter, **options)
    return search(a, v, side)


def _convolve(a: Any, v: Any, mode: str = "full", *, precision: Any = None, **options: Any) -> jax.Array:
    """JAX slides the shorter array over the longer, so an input shorter than its filter would have another program."""
    line, are_arrays = calling_line(), all(isinstance(x, (jax.Array, np.ndarray)) for x in (a, v))
    own = functools.partial(_CONVOLVE, mode=mode, precision=precision, **options)
    if mode != "full" or options or not are_arrays or line is None or line in choices.value.own:
        return own(a, v)
    dtype = jax.eval_shape(own, a, v).dtype
    x, taps = (jnp.asarray(y).astype(dtype) for y in ((v, a) if line in choices.value.kernel_first else (a, v)))
    taps, padding = jnp.flip(taps), [(len(taps) - 1,) * 2]
    with jax.named_scope(_IN_ORDER):
        return lax.conv_general_dilated(x[None, None, :], taps[None, None, :], (1,), padding, precision=precision)[0, 0]


def choose(merged: Graph) -> Choices:
    """From a graph that was traced with none, and that shows which axes are time."""
    orders: dict[Line, set[tuple[bool, ...]]] = {}
    for eqn in merged.walk():
        if eqn.name == "conv_general_dilated" and eqn.line and _IN_ORDER in str(eqn.original.source_info.name_stack):
            orders.setdefault(eqn.line, set()).add(tuple(not isinstance(v.shape[-1], int) for v in eqn.inputs))
    kernel_first = frozenset(line for line, seen in orders.items() if seen == {(False, True)})
    others = {line for line, seen in orders.items() if seen != {(True, False)}} - kernel_first
    return Choices(_lines_off_time(merged) | others, kernel_first)


def _rotary_embedding(self: eqx.nn.RotaryPositionalEmbedding, x: jax.Array, *, key: Any = None) -> jax.Array:
    """Equinox computes its angles at trace time into a table as long as the input. These stay in the graph."""
    halves = self.precompute_freqs_cis(self.embedding_size, x.shape[0], self.theta, self.dtype)
    cos, sin = (jnp.concatenate([half, half], axis=1) for half in halves)
    return (x * cos + self.rotate_half(x) * sin).astype(x.dtype)


def _array(values: Any, *args: Any, **kwargs: Any) -> jax.Array:
    """JAX's local attention spells its positions `jnp.array(range(T))`, which would be a table as long as the input."""
    if isinstance(values, range) and values == range(len(values)) and values and not args and not kwargs:
        return jnp.arange(len(values))
    return _ARRAY(values, *args, **kwargs)


SUBSTITUTES: list[tuple[Any, str, Callable[..., Any]]] = [
    (lax, "associative_scan", _associative_scan),
    (jnp, "convolve", _convolve),
    (eqx.nn.RotaryPositionalEmbedding, "__call__", _rotary_embedding),
    (_compat.numpy_of_attention(), "array", _array),
    (jnp, "searchsorted", _searchsorted),
    (_compat.module_of_interp(), "searchsorted", _searchsorted),
]

"""`jnp.searchsorted` as one primitive. JAX's binary search has more rounds the longer its table is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

BINARY_SEARCH = jnp.searchsorted

search_p = Primitive("pulsejax_searchsorted")


def search(table: jax.Array, queries: jax.Array, side: str) -> jax.Array:
    dtype = jnp.result_type(table, queries)
    return search_p.bind(*(lax.stop_gradient(jnp.asarray(x, dtype)) for x in (table, queries)), side=side)


def _batched(args: tuple[jax.Array, jax.Array], axes: tuple[Any, Any], side: str) -> tuple[jax.Array, int]:
    if axes[0] is None:
        return search_p.bind(*args, side=side), axes[1]
    return jax.vmap(lambda table, queries: BINARY_SEARCH(table, queries, side), axes)(*args), 0


search_p.def_impl(BINARY_SEARCH)
search_p.def_abstract_eval(lambda table, queries, side: queries.update(dtype=np.dtype(np.int32), weak_type=False))
mlir.register_lowering(search_p, mlir.lower_fun(BINARY_SEARCH, multiple_results=False))
batching.primitive_batchers[search_p] = _batched

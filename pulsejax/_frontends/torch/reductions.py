"""ATen operations along an axis: reductions, running totals, softmax and sorting."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers import indexing, norms
from pulsejax._frontends.torch.pointwise import cast
from pulsejax._frontends.torch.rule import Out, Rule, table


def _axes(x: Array, axes: Any) -> Any:
    """No axes mean all of them."""
    return None if x.ndim == 0 or axes in (None, (), []) else axes


def _reduction(reduce: Callable[..., Array]) -> Rule:
    def rule(out: Out, x: Array, axes: Any = None, keep: bool = False) -> Array:
        return reduce(cast(x, norms.working_dtype(out.dtype)), _axes(x, axes), keepdims=keep)

    return rule


def _position(locate: Callable[..., Array]) -> Rule:
    return lambda out, x, axis, keep: locate(x, _axes(x, axis), keepdims=keep)


def _extreme(reduce: Callable[..., Array], locate: Callable[..., Array]) -> Rule:
    return lambda out, x, axis, keep: [fn(x, _axes(x, axis), keepdims=keep) for fn in (reduce, locate)]


def _running(accumulate: Callable[..., Array]) -> Rule:
    return lambda out, x, axis: accumulate(cast(x, norms.working_dtype(out.dtype)), axis % x.ndim)


def _running_extreme(accumulate: Callable[..., Array]) -> Rule:
    def rule(out: Out, x: Array, axis: int) -> tuple[Array, Array]:
        best, index = accumulate(x, axis % x.ndim), indexing.on_axis(jnp.arange(x.shape[axis]), axis, x.ndim)
        return best, lax.cummax(jnp.where((x == best) | (x != x), index, 0), axis % x.ndim)

    return rule


def _variance(out: Out, x: Array, axes: Any, *, correction: Any = None, keepdim: bool = False) -> Array:
    return jnp.var(x, _axes(x, axes), ddof=1 if correction is None else correction, keepdims=keepdim)


def _variance_and_mean(out: Out, x: Array, axes: Any, **options: Any) -> tuple[Array, Array]:
    return _variance(out, x, axes, **options), x.mean(_axes(x, axes)).reshape(out.shape)


def _median(out: Out, x: Array, axis: int, keep: bool) -> list[Array]:
    """The lower of two middle values, or NaN if there is one."""
    values, index = indexing.top(x, x.shape[axis], axis, largest=False)
    middle = (x.shape[axis] - 1) // 2
    last, value, where = (
        lax.index_in_dim(y, k, axis % x.ndim, keep) for y, k in ((values, -1), (values, middle), (index, middle))
    )
    return [jnp.where(last != last, last, value), where]


def _softmax(normalise: Callable[..., Array]) -> Rule:
    return lambda out, x, axis, _: normalise(cast(x, norms.working_dtype(out.dtype)), axis)


RULES = table(
    {
        "sum sum.dim_IntList": _reduction(jnp.sum),
        "mean mean.dim": _reduction(jnp.mean),
        "prod prod.dim_int": _reduction(jnp.prod),
        "max amax": _reduction(jnp.max),
        "min amin": _reduction(jnp.min),
        "any any.dim any.dims": _reduction(jnp.any),
        "all all.dim all.dims": _reduction(jnp.all),
        "logsumexp": _reduction(jax.nn.logsumexp),
        "argmax": _position(jnp.argmax),
        "argmin": _position(jnp.argmin),
        "max.dim": _extreme(jnp.max, jnp.argmax),
        "min.dim": _extreme(jnp.min, jnp.argmin),
        "var.correction": _variance,
        "std.correction": lambda *args, **options: jnp.sqrt(_variance(*args, **options)),
        "var_mean.correction": _variance_and_mean,
        "median.dim": _median,
        "linalg_vector_norm": lambda out, x, order, axes, keep: norms.vector_norm(x, order, _axes(x, axes), keep),
        "cumsum": _running(lax.cumsum),
        "cumprod": _running(lax.cumprod),
        "logcumsumexp": _running(lax.cumlogsumexp),
        "cummax": _running_extreme(lax.cummax),
        "cummin": _running_extreme(lax.cummin),
        "_softmax": _softmax(jax.nn.softmax),
        "_log_softmax": _softmax(jax.nn.log_softmax),
        "topk": lambda out, x, count, axis, largest, _: indexing.top(x, count, axis, largest),
        "sort": lambda out, x, axis, descending: indexing.top(x, x.shape[axis], axis, descending),
        "sort.stable": lambda out, x, stable, dim=-1, descending=False: indexing.top(x, x.shape[dim], dim, descending),
    }
)

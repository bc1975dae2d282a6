"""Elementwise ATen operations, under PyTorch's promotion rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
from jax import Array, lax

from pulsejax._frontends.layers import pointwise
from pulsejax._frontends.layers.norms import working_dtype
from pulsejax._frontends.torch.rule import Out, Rule, table


def cast(x: Any, dtype: Any) -> Any:
    if isinstance(x, Array):
        return x if x.dtype == dtype else pointwise.convert(x, dtype)
    return x if x is None else np.asarray(x, dtype)


def _arithmetic(fn: Callable[..., Array]) -> Rule:
    """Operands take the result's dtype first."""
    return lambda out, *xs, **options: fn(*(cast(x, working_dtype(out.dtype)) for x in xs), **options)


def _activation(fn: Callable[..., Array]) -> Rule:
    """Only the first argument is an operand."""
    return lambda out, x, *settings, **options: fn(cast(x, working_dtype(out.dtype)), *settings, **options)


def _comparison(fn: Callable[..., Array]) -> Rule:
    def compare(out: Out, x: Any, y: Any) -> Array:
        # Numbers and tensors without axes count only if they are of a higher kind.
        kinds = [jnp.issubdtype(jnp.result_type(v), jnp.inexact) for v in (x, y)]
        if all(kinds) and jnp.ndim(x) != jnp.ndim(y) and 0 in (jnp.ndim(x), jnp.ndim(y)):
            dtype = (x if jnp.ndim(x) else y).dtype
            x, y = cast(x, dtype), cast(y, dtype)
        elif not any(kinds) and isinstance(y, int) and not isinstance(y, bool) and x.dtype != bool:
            y = cast(y, x.dtype)  # raises where JAX would wrap it
        return fn(x, y)

    return compare


def _as_given(fn: Callable[..., Array]) -> Rule:
    return lambda out, *args, **options: fn(*args, **options)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _add(x: Any, y: Any, factor: Any = 1, *, alpha: Any = 1) -> Array:
    return jnp.add(x, _scaled(_scaled(y, factor), alpha))


def _subtract(x: Any, y: Any, factor: Any = 1, *, alpha: Any = 1) -> Array:
    return jnp.subtract(x, _scaled(_scaled(y, factor), alpha))


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Array:
    modes: dict[Any, Any] = {None: jnp.divide, "floor": jnp.floor_divide, "trunc": pointwise.truncated_quotient}
    return modes[rounding_mode](x, y)


def _power(out: Out, x: Any, exponent: Any) -> Array:
    dtype = working_dtype(out.dtype)
    return pointwise.power(cast(x, dtype), cast(exponent, dtype) if isinstance(exponent, Array) else exponent)


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _random_leaky_relu(x: Array, low: float, high: float, training: bool, _: Any) -> Array:
    if training:
        raise NotImplementedError("it draws random numbers")
    return pointwise.leaky_relu(x, (low + high) / 2)


_SAME_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil copysign
    cos cosh exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10 log1p log2 logaddexp maximum minimum
    reciprocal remainder round sin sinc sinh sqrt square tan tanh trunc""".split()
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _SAME_IN_NUMPY},
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, y, *factor, **alpha: _subtract(y, x, *factor, **alpha),
    "mul": jnp.multiply,
    "div": _divide,
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0": special.i0,
    "sign sgn": jnp.sign,
    "clamp clamp_min hardtanh": pointwise.clip,
    "clamp_max": jnp.minimum,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    "_prelu_kernel": pointwise.leaky_relu,
}
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": pointwise.gelu,
    "elu": pointwise.elu,
    "leaky_relu": pointwise.leaky_relu,
    "rrelu": _random_leaky_relu,
    "softplus": _softplus,
    "log_sigmoid": jax.nn.log_sigmoid,
    "glu": jax.nn.glu,
}
_COMPARISONS = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
_AS_GIVEN = "abs angle isinf isnan isfinite signbit logical_and logical_not logical_or logical_xor".split()

UNTAGGED = frozenset(
    "floor_divide _prelu_kernel gelu leaky_relu rrelu log_sigmoid glu complex polar __lshift__ __rshift__".split()
)
RULES = table(
    {
        **{names: _arithmetic(fn) for names, fn in _ARITHMETIC.items()},
        **{names: _activation(fn) for names, fn in _ACTIVATIONS.items()},
        **{name: _comparison(fn) for name, fn in _COMPARISONS.items()},
        **{name: _as_given(getattr(jnp, name)) for name in _AS_GIVEN},
        "pow": _power,
        "complex": lambda out, real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
        "polar": lambda out, size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    }
)

"""Elementwise ONNX operators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.imported import lacks_64_bits, needs_x64
from pulsejax._frontends.layers import pointwise
from pulsejax._frontends.onnx.load import dtype_of
from pulsejax._frontends.onnx.rule import Rule, number, require


def jax_dtype(code: int) -> Any:
    if needs_x64(dtype := dtype_of(code)):
        raise lacks_64_bits("a value")
    return jax.dtypes.canonicalize_dtype(dtype)


def _plain(fn: Callable[..., Array]) -> Rule:
    return Rule(lambda *xs: fn(*xs))


def _folded(fn: Callable[[Array, Array], Array]) -> Rule:
    return Rule(lambda *xs: functools.reduce(fn, xs))


def _divide(x: Array, y: Array) -> Array:
    return pointwise.truncated_quotient(x, y) if jnp.issubdtype(x.dtype, jnp.integer) else x / y


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    return pointwise.clip(x, min, max).astype(x.dtype)


def _is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == -jnp.inf) & bool(detect_negative)) | ((x == jnp.inf) & bool(detect_positive))


def _dropout(x: Array, ratio: Any = None, training: Any = None, *, seed: int = 0) -> tuple[Array, Array]:
    require(training_mode=(bool(number(training)), False))
    return x, jnp.ones(x.shape, bool)


def _shrink(x: Array, *, bias: float = 0, lambd: float = 0.5) -> Array:
    return jnp.where(abs(x) > lambd, x - jnp.sign(x) * bias, 0).astype(x.dtype)


_SAME_IN_NUMPY = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log
    Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where""".split()
_PLAIN: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name.lower()) for name in _SAME_IN_NUMPY},
    **{name: getattr(jnp, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": getattr(jnp, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    "Sub": jnp.subtract,
    "Mul": jnp.multiply,
    "Div": _divide,
    "Neg": jnp.negative,
    "Pow": lambda x, y: jnp.power(x, y).astype(x.dtype),
    "GreaterOrEqual": jnp.greater_equal,
    "LessOrEqual": jnp.less_equal,
    "Erf": lax.erf,
    "Relu": jax.nn.relu,
    "PRelu": pointwise.leaky_relu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "HardSwish": jax.nn.hard_swish,
    "Mish": jax.nn.mish,
    "Identity": lambda x: x,
}
RULES = {
    **{name: _plain(fn) for name, fn in _PLAIN.items()},
    "Max": _folded(jnp.maximum),
    "Min": _folded(jnp.minimum),
    "Sum": _folded(jnp.add),
    "Mean": Rule(lambda *xs: functools.reduce(jnp.add, xs) / len(xs)),
    "Mod": Rule(lambda x, y, *, fmod=0: jnp.fmod(x, y) if fmod else jnp.mod(x, y)),
    "Clip": Rule(_clip),
    "IsInf": Rule(_is_infinite),
    # `saturate` and `round_mode` concern only types of 8 bits or fewer, which are refused.
    "Cast": Rule(lambda x, *, to, saturate=1, round_mode="up": pointwise.convert(x, jax_dtype(to))),
    "CastLike": Rule(lambda x, other, *, saturate=1, round_mode="up": pointwise.convert(x, other.dtype)),
    "Dropout": Rule(_dropout, "training"),
    "Gelu": Rule(pointwise.gelu),
    "Elu": Rule(lambda x, *, alpha=1.0: pointwise.elu(x, alpha)),
    "Celu": Rule(lambda x, *, alpha=1.0: pointwise.elu(x, alpha, 1, 1 / alpha)),
    "Selu": Rule(lambda x, *, alpha=1.6732632, gamma=1.050701: pointwise.elu(x, alpha, gamma)),
    "LeakyRelu": Rule(lambda x, *, alpha=0.01: pointwise.leaky_relu(x, alpha)),
    "ThresholdedRelu": Rule(lambda x, *, alpha=1.0: jnp.where(x > alpha, x, 0)),
    "HardSigmoid": Rule(lambda x, *, alpha=0.2, beta=0.5: pointwise.clip(alpha * x + beta, 0, 1)),
    "Swish": Rule(lambda x, *, alpha=1.0: x * jax.nn.sigmoid(alpha * x)),
    "Shrink": Rule(_shrink),
}

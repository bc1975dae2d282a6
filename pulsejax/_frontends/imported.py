"""What `from_torch` and `from_onnx` return."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from pulsejax._errors import Line, PulsifyError, Reason


class Imported(eqx.Module):
    """A JAX function, and a pytree of its `weights` under their original names."""

    weights: dict[str, Array]
    _run: Callable[..., Any] = eqx.field(static=True, repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.weights, args, kwargs)


@jax.tree_util.register_pytree_with_keys_class
class Fields(dict[str, Any]):
    """Named outputs, in order: `y["logits"]` or `y.logits`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Fields":
        return cls(zip(names, values, strict=True))


def narrowed(array: Any, what: str) -> Array:
    """A NumPy array in the dtype that JAX has for it, provided that its integers fit."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and (array.astype(dtype) != array).any():
        raise lacks_64_bits(what)
    return jnp.asarray(array.astype(dtype, copy=False))


def needs_x64(dtype: Any) -> bool:
    """Whether JAX would compute this dtype with less precision than it has."""
    return jnp.issubdtype(dtype, jnp.inexact) and jax.dtypes.canonicalize_dtype(dtype) != dtype


def lacks_64_bits(what: str, line: Line | None = None) -> PulsifyError:
    advice = 'Keep to 32 bits, or call jax.config.update("jax_enable_x64", True) first.'
    return PulsifyError(f"{what} needs 64 bits, and JAX is set to 32.", Reason.TRACE, [line], advice)

"""Keyword arguments that each stream has its own value of."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._runtime.limits import brief
from pulsejax._trace.run import is_key

_NUMBERS = (bool, int, float, complex)


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def accept(self, given: Any, on_host: bool) -> Any:
        """A copy in this leaf's dtype. An integer will do for a float, but nothing may be cut off."""
        try:
            x = given if isinstance(given, jax.Array) and not on_host else np.asarray(given)
        except (ValueError, TypeError) as error:
            raise PulsifyError(f"the control {self.name} is not an array: {error}") from error
        if x.shape != self.shape:
            raise PulsifyError(f"the control {self.name} has shape {x.shape}, but it was bound as {self.shape}.")
        if not _rank(x.dtype) <= _rank(self.dtype) or (isinstance(x, np.ndarray) and self._overflows(x)):
            raise PulsifyError(f"the control {self.name} was bound as {self.dtype}, which cannot hold {brief(given)}.")
        return x.astype(self.dtype) if on_host else jnp.array(x, self.dtype)

    def _overflows(self, x: np.ndarray) -> bool:
        return jnp.issubdtype(self.dtype, jnp.integer) and not (x.astype(self.dtype) == x).all()


def _rank(dtype: Any) -> int:
    kinds = np.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    is_number = isinstance(dtype, np.dtype) and dtype.kind not in "OUSMm"
    return next((k for k, kind in enumerate(kinds) if is_number and jnp.issubdtype(dtype, kind)), len(kinds))


def names_of(given: object) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, (tuple, list, set, frozenset)) or not all(isinstance(name, str) for name in names):
        raise PulsifyError(f"controls takes the names of keyword arguments, not {brief(given)}.")
    return tuple(sorted(set(names)))


def with_defaults(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments, with the function's own default for a control that is not among them."""
    if not (missing := [name for name in names if name not in kwargs]):
        return kwargs
    try:
        signature = inspect.signature(fn)
        positional = signature.bind_partial(*args).arguments
        known = {k: p.default for k, p in signature.parameters.items() if p.default is not p.empty}
    except (TypeError, ValueError):
        positional, known = {}, {}
    if unknown := [name for name in missing if name in positional or known.get(name) is None]:
        raise PulsifyError(f"the control {unknown[0]} needs a value. Pass it by keyword: {unknown[0]}=...")
    return kwargs | {name: known[name] for name in missing}


def as_arrays(kwargs: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Python's numbers would be static. They keep their weak type, so the function promotes them as before."""

    def array(name: str, x: Any) -> Any:
        x = jnp.asarray(x) if type(x) in _NUMBERS else x
        if not isinstance(x, (np.ndarray, np.generic, jax.Array)) or is_key(x.dtype):
            advice = "A control is made of numbers and arrays. For random numbers, pass a seed and make the key inside."
            raise PulsifyError(f"the control {name} holds {brief(x)}.", advice=advice)
        return x

    return kwargs | {name: jax.tree.map(lambda x, name=name: array(name, x), kwargs[name]) for name in names}


class Controls:
    """The controls of one signature. Their values go round as a flat tuple of arrays."""

    def __init__(self, kwargs: Mapping[str, Any], names: Sequence[str], first: int) -> None:
        """`first` is the place of the keyword arguments among the leaves of a call."""
        self.leaves: list[Leaf] = []
        self.places: list[int] = []
        self._trees: dict[str, tuple[Any, int]] = {}
        for name in sorted(kwargs):
            named, tree = jax.tree.flatten_with_path(kwargs[name])
            if name in names:
                self._trees[name] = tree, len(self.leaves)
                self.places += range(first, first + len(named))
                for path, x in named:
                    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
                    self.leaves.append(Leaf(name + jax.tree_util.keystr(path), x.shape, dtype))
            first += len(named)

    def changed(self, current: Sequence[Any], changes: Mapping[str, Any] | None, on_host: bool) -> tuple[Any, ...]:
        if changes is not None and not isinstance(changes, Mapping):
            raise PulsifyError(f"controls takes a mapping from names to values, not {brief(changes)}.")
        values = list(current)
        for name, given in (changes or {}).items():
            if name not in self._trees:
                raise PulsifyError(
                    f"{brief(name)} is no control of this model, which has {', '.join(self._trees) or 'none'}.",
                    advice="Name it in pulsify(..., controls=).",
                )
            tree, first = self._trees[name]
            try:
                parts = tree.flatten_up_to(given)
            except (ValueError, TypeError):
                raise PulsifyError(f"the control {name} must have the structure that it had at bind, {tree}.") from None
            for k, x in enumerate(parts, first):
                values[k] = self.leaves[k].accept(x, on_host)
        return tuple(values)

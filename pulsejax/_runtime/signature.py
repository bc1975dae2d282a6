"""Which leaves of a call are streamed, which are weights and which are static; and checks on what is fed in later."""

import inspect
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError
from pulsejax._runtime.controls import Controls
from pulsejax._runtime.limits import MOST_PULSE, brief, integer, positive

_ARRAYS = (np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct)
_KINDS = {"bool": np.bool_, "integer": jnp.integer, "real floating": jnp.floating, "complex": jnp.complexfloating}


class Port(NamedTuple):
    """One streamed array. It has `unit` frames for each unit of T, the measure of length that all inputs share."""

    name: str
    axis: int
    unit: int
    shape: tuple[int, ...]  # with 0 on the time axis
    dtype: np.dtype

    def sized(self, length: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], length * self.unit, *self.shape[self.axis + 1 :])

    def frames(self, x: Any, start: int, stop: int | None) -> Any:
        return x[(slice(None),) * self.axis + (slice(start * self.unit, None if stop is None else stop * self.unit),)]

    def accept(self, x: Any, on_host: bool) -> Any:
        """`x` in this port's dtype, if it has its kind and its shape apart from time."""
        try:
            x = x if isinstance(x, jax.Array) and not on_host else np.asarray(x)
        except (ValueError, TypeError) as error:
            raise PulsifyError(f"{self.name} is not an array: {error}") from error
        if x.ndim != len(self.shape) or (*x.shape[: self.axis], 0, *x.shape[self.axis + 1 :]) != self.shape:
            wanted = ", ".join("frames" if axis == self.axis else str(n) for axis, n in enumerate(self.shape))
            raise PulsifyError(f"{self.name} has shape {x.shape}, but the model was bound for ({wanted}).")
        if x.dtype == self.dtype:
            return x
        if x.size and _kind(x.dtype) != _kind(self.dtype):
            raise PulsifyError(
                f"{self.name} has dtype {x.dtype}, but the model takes {_kind(self.dtype)} {self.dtype}."
            )
        cast = x.astype(self.dtype)
        if _kind(self.dtype) == "integer" and jax.dtypes.canonicalize_dtype(x.dtype) != self.dtype:
            if not np.can_cast(x.dtype, self.dtype) and not (isinstance(x, np.ndarray) and (cast == x).all()):
                raise PulsifyError(f"{self.name} has dtype {x.dtype}, and may not fit the model's {self.dtype}.")
        return cast


def _kind(dtype: Any) -> str:
    return next(
        (name for name, kind in _KINDS.items() if dtype.kind not in "OUSMm" and jnp.issubdtype(dtype, kind)), ""
    )


def _argument_names(fn: Any, count: int) -> list[str]:
    """The names of the first `count` positional parameters, or their positions where they have none."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[k] if k < len(names) else f"argument {k}" for k in range(count)]


def _outline(tree: Any) -> str:
    """The structure of a pytree, without its arrays. JAX's own errors print them whole."""
    return textwrap.shorten(str(jax.tree.structure(tree)).removeprefix("PyTreeDef(").removesuffix(")"), 200)


def _per_leaf(name: str, prefix: Any, args: tuple[Any, ...]) -> list[Any]:
    prefix = tuple(prefix) if isinstance(prefix, list) else prefix
    if len(args) == 1 and isinstance(prefix, dict):
        prefix = (prefix,)
    tree: Any
    options, tree = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    try:
        parts = tree.flatten_up_to(args)
    except ValueError:
        problem = f"{name}={brief(prefix)} does not match the {len(args)} positional arguments, {_outline(args)}."
        raise PulsifyError(problem) from None
    return [option for option, part in zip(options, parts, strict=True) for _ in jax.tree.leaves(part)]


def _static_key(leaf: Any) -> Any:
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf


class Signature:
    """A call without its arrays. The function's own array leaves, if it is a pytree, count as weights."""

    def __init__(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        in_axes: Any,
        pulse: Any,
        lead: int = 0,
        multiple: int = 1,
        controls: Sequence[str] = (),
    ) -> None:
        leaves, self._tree = jax.tree.flatten((args, kwargs, fn))
        named, names = jax.tree.leaves_with_path(args), _argument_names(fn, len(args))
        options = zip(named, _per_leaf("in_axes", in_axes, args), _per_leaf("pulse", pulse, args), strict=True)
        streamed = {
            k: (names[path[0].idx] + jax.tree_util.keystr(path[1:]), axis, positive("pulse", frames, MOST_PULSE))
            for k, ((path, leaf), axis, frames) in enumerate(options)
            if axis is not None and isinstance(leaf, _ARRAYS)
        }
        if not streamed:
            raise PulsifyError("nothing is streamed: pass at least one array positionally, with an axis in in_axes.")
        self.pulse = math.gcd(*(frames for _, _, frames in streamed.values()))
        self.ports = [
            _port(leaves[k], name, axis, frames // self.pulse) for k, (name, axis, frames) in streamed.items()
        ]
        unit = self.ports[0].unit
        if lead % unit:
            raise PulsifyError(f"lead must be a multiple of {unit}, so that every input has whole frames, not {lead}.")
        # A plan's input starts with this much blank, which fills the first step up to whole pulses.
        self.blank = -(lead // unit) % math.lcm(self.pulse, math.lcm(multiple, unit) // unit)
        self._streamed = list(streamed)
        self._weights = [k for k, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS) and k not in streamed]
        self.controls = Controls(kwargs, controls, len(named))
        self.control_places = [self._weights.index(k) for k in self.controls.places]  # among the weights
        self._static = [None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
        self.weight_types = [_abstract(leaves[k]) for k in self._weights]
        marks = jax.tree.unflatten(jax.tree.structure(args), [0 if k in streamed else None for k in range(len(named))])
        self.chunk_tree: Any = jax.tree.structure(tuple(arg for arg in marks if jax.tree.leaves(arg)))
        self.arguments_streamed = sum(bool(jax.tree.leaves(arg)) for arg in marks)
        statics = tuple(map(_static_key, self._static))
        chosen = self.pulse, self.blank, tuple(controls)
        self.key = (self._tree, statics, tuple(self.ports), tuple(self._streamed), tuple(self.weight_types), chosen)

    @property
    def statics(self) -> list[Any]:
        """Everything of the call but its arrays."""
        return [self._tree, *self._static]

    def split(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The weights and the streamed arrays of a call."""
        leaves = jax.tree.leaves((args, kwargs, fn))
        return [leaves[k] for k in self._weights], [leaves[k] for k in self._streamed]

    def arguments(self, *arrays: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The arguments, the keyword arguments and the function, given the weights and then the streamed arrays."""
        leaves = list(self._static)
        for k, x in zip(self._weights + self._streamed, arrays, strict=True):
            leaves[k] = x
        return jax.tree.unflatten(self._tree, leaves)

    def call(self, *arrays: Any) -> Any:
        """The function on the weights and a plan's inputs."""
        weights, streamed = arrays[: len(self._weights)], arrays[len(self._weights) :]
        if self.blank:
            if self.length(streamed) <= self.blank:
                raise ValueError("there is no input")
            streamed = tuple(port.frames(x, self.blank, None) for port, x in zip(self.ports, streamed, strict=True))
        args, kwargs, fn = self.arguments(*weights, *streamed)
        return fn(*args, **kwargs)

    def after_blank(self, arrays: Sequence[Array]) -> list[Any]:
        """A stream's first frames, as a plan's inputs."""
        if not self.blank:
            return list(arrays)
        pairs = zip(self.ports, arrays, strict=True)
        return [jnp.concatenate([jnp.zeros(port.sized(self.blank), x.dtype), x], port.axis) for port, x in pairs]

    def frames(self, length: int) -> int:
        """The first input's frames, at a plan's length."""
        return (length - self.blank) * self.ports[0].unit

    def types(self, length: int) -> list[jax.ShapeDtypeStruct]:
        return self.weight_types + [jax.ShapeDtypeStruct(port.sized(length), port.dtype) for port in self.ports]

    def length(self, arrays: Sequence[Array]) -> int:
        """The length, in units, on which the streamed arrays agree."""
        counts = [x.shape[port.axis] for port, x in zip(self.ports, arrays, strict=True)]
        length = counts[0] // self.ports[0].unit
        if any(count != length * port.unit for port, count in zip(self.ports, counts, strict=True)):
            found = ", ".join(f"{port.name} has {count}" for port, count in zip(self.ports, counts, strict=True))
            ratio = ":".join(str(port.unit) for port in self.ports)
            raise PulsifyError(f"the inputs' lengths disagree: {found} frames, but they must be in the ratio {ratio}.")
        return length

    def accept(self, chunks: tuple[Any, ...], on_host: bool) -> tuple[list[Any], int]:
        """The arrays in `chunks`, checked and cast, and their length."""
        try:
            leaves = self.chunk_tree.flatten_up_to(chunks)
        except (ValueError, TypeError):
            names, wanted = (
                ", ".join(port.name for port in self.ports),
                self.chunk_tree.unflatten([0] * len(self.ports)),
            )
            raise PulsifyError(
                f"expected the streamed arguments only ({names}), as {_outline(wanted)}, but got {_outline(chunks)}."
            ) from None
        arrays = [port.accept(x, on_host) for port, x in zip(self.ports, leaves, strict=True)]
        return arrays, self.length(arrays)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))


def _port(x: Any, name: str, given: Any, unit: int) -> Port:
    axis = integer(given)
    if axis is None or not -len(x.shape) <= axis < len(x.shape):
        advice = "Use in_axes=None if it is not streamed."
        raise PulsifyError(f"{name} has shape {x.shape} and no axis {brief(given)}. {advice}")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) or not _kind(np.dtype(x.dtype)):
        raise PulsifyError(f"{name} has dtype {x.dtype}, which cannot be streamed.")
    axis %= len(x.shape)
    return Port(name, axis, unit, (*x.shape[:axis], 0, *x.shape[axis + 1 :]), np.dtype(_abstract(x).dtype))

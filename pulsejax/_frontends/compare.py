"""The comparison with the original that the first uses of an imported function make."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._frontends import wide_integers

Arrays = Sequence[np.ndarray]

_SHAPES = 2  # compared for each way of calling
_MOST_ELEMENTS = 2**26  # in any one value. Tracing is free at lengths that could never be run.
_TRIES = 3  # a tie in an argmax may fall either way once, but a mistake shows every time
_QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}


class Comparisons:
    """Which calls of one imported function have been found to agree with the original."""

    def __init__(self, original: str) -> None:
        self._original = original
        self._passed: dict[Hashable, set[Hashable]] = {}

    def is_due(self, way: Hashable, inputs: Sequence[Any], largest: int) -> bool:
        """`way` tells apart calls that differ in more than their shapes; `largest` counts a value's elements."""
        passed = self._passed.get(way, set())
        return len(passed) < _SHAPES and _shapes(inputs) not in passed and largest <= _MOST_ELEMENTS

    def run(
        self,
        way: Hashable,
        ours: jax.stages.Wrapped,
        theirs: Callable[[Arrays], Arrays],
        weights: dict[str, np.ndarray],
        inputs: Sequence[Any],
    ) -> None:
        """Raise unless `ours(weights, inputs)` is `theirs(inputs)`. Inputs that are being traced are drawn."""
        rng = np.random.default_rng(0)
        # Compiled ahead of time, it gives numbers even while the caller is being traced.
        lowered = ours.lower(weights, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs])
        is_traced = any(isinstance(x, jax.core.Tracer) for x in inputs)  # if not, the caller runs this program next
        compiled = lowered.compile(_QUICK_TO_COMPILE if is_traced else None)
        arrays = [_draw(rng, x) if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in inputs]
        for _ in range(_TRIES):
            with wide_integers.refused_as_itself():
                found = [np.asarray(y) for y in compiled(weights, arrays)]
            expected = theirs(arrays)
            problem = _difference(found, expected, expected)
            if problem:
                # Some models amplify rounding. Then the original cannot agree with itself any better.
                problem = _difference(found, expected, theirs([_nudged(rng, x, 4) for x in arrays]))
            if not problem:
                self._passed.setdefault(way, set()).add(_shapes(inputs))
                return
            arrays = [_nudged(rng, x, 256) for x in arrays]
        raise PulsifyError(
            f"on inputs of shapes {list(_shapes(inputs))}, the imported function differs from {self._original}: "
            f"{problem}.",
            Reason.NO_RULE,
            advice="Import its parts one by one to find the operation, and please report it.",
        )


def _shapes(inputs: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in inputs)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _draw(rng: np.random.Generator, like: Any) -> np.ndarray:
    if not _is_inexact(like):
        return np.asarray(rng.random(like.shape) < 0.8).astype(like.dtype)  # 0 and 1 suit any table, and any mask
    real, imaginary = rng.normal(0, 0.3, (2, *like.shape))
    return np.asarray(real + 1j * imaginary if like.dtype.kind == "c" else real).astype(like.dtype)


def _nudged(rng: np.random.Generator, x: np.ndarray, roundings: int) -> np.ndarray:
    if not _is_inexact(x):
        return x
    return np.asarray(x * (1 + roundings * float(jnp.finfo(x.dtype).eps) * rng.standard_normal(x.shape))).astype(
        x.dtype
    )


def _difference(found: Arrays, expected: Arrays, nearby: Arrays) -> str:
    """How `found` differs from `expected`, by more than rounding and by more than `nearby` does."""
    for k, (y, wanted, other) in enumerate(zip(found, expected, nearby, strict=True)):
        if y.shape != wanted.shape or y.dtype != jax.dtypes.canonicalize_dtype(wanted.dtype):
            return f"output {k} is {y.dtype}{list(y.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        wrong = _wrong(y, wanted)
        if wrong.sum() > 4 * _wrong(other, wanted).sum():
            index = tuple(np.argwhere(wrong)[0].tolist())
            return f"output {k} is {y[index]} at {index}, not {wanted[index]}"
    return ""


def _wrong(y: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if not _is_inexact(wanted):
        return np.asarray(y != wanted)
    tolerance = max(1e-3, 16 * float(jnp.finfo(y.dtype).eps))
    y, wanted = (x.astype(np.promote_types(x.dtype, np.float32)) for x in (y, wanted))
    scale = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=0)  # mask fills say nothing of the scale
    return np.asarray(~np.isclose(y, wanted, tolerance, tolerance * scale + 1e-7, equal_nan=True))

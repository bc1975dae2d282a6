"""The original's 64-bit integers where JAX has 32: a result that does not fit is an error, and never wraps around."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from pulsejax._frontends.imported import lacks_64_bits, narrowed

_ROOM = 0.999  # of the dtype's range, since the estimate is rounded
_WHAT = "an integer of the imported model"

# Its result is its first operand. `overflows` tells from the others where that has wrapped around.
fits_p = Primitive("pulsejax_fits_32_bits")


def is_narrowed(dtype: Any) -> bool:
    """Whether an integer of this dtype may have 64 bits in the original."""
    return dtype in (np.int32, np.uint32) and not jax.enable_x64.value


def checked(y: Array, in_floats: Callable[..., Array], operands: Sequence[Array]) -> Array:
    """`y`, which `in_floats(*operands)` estimates without wrapping around."""
    limits = np.iinfo(y.dtype)

    def overflows(*xs: Array) -> Array:
        estimate = in_floats(*xs)
        return (estimate > _ROOM * limits.max) | (estimate < _ROOM * limits.min - 1)

    return _bind(y, overflows, [lax.stop_gradient(x) if x.dtype.kind not in "biu" else x for x in operands])


def counted(start: int, step: int, count: int, dtype: Any) -> Array:
    """`arange`, which needs no check where it only counts positions."""
    first, stride = (narrowed(np.asarray(n), "a number").astype(dtype) for n in (start, step))
    y = lax.iota(dtype, count) * stride + first
    if not is_narrowed(dtype) or (start, step) == (0, 1):
        return y
    return checked(
        y, lambda t, by, offset: as_float(t) * as_float(by) + as_float(offset), [lax.iota(dtype, count), stride, first]
    )


def as_float(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, Array) and x.dtype.kind != "c" else x


def _bind(y: Array, overflows: Callable[..., Any], operands: Sequence[Array]) -> Array:
    return fits_p.bind(y, *operands, overflows=jax.make_jaxpr(overflows)(*operands))


@contextlib.contextmanager
def refused_as_itself() -> Iterator[None]:
    """For running a compiled program, which wraps the error in XLA's own. Its callback must not meet a trace."""
    try:
        with jax.ensure_compile_time_eval():
            yield
    except jax.errors.JaxRuntimeError as error:
        if _WHAT in str(error):
            raise lacks_64_bits(_WHAT) from None
        raise


def _raising(y: Array, *operands: Array, overflows: Any) -> Array:
    return eqx.error_if(y, jaxpr_as_fun(overflows)(*operands)[0], str(lacks_64_bits(_WHAT)), on_error="raise")


def _batched(args: Sequence[Array], axes: Sequence[Any], overflows: Any) -> tuple[Array, Any]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    return _bind(args[0], jax.vmap(jaxpr_as_fun(overflows), tuple(axes[1:]), axis_size=size), args[1:]), axes[0]


fits_p.def_impl(_raising)
fits_p.def_abstract_eval(lambda y, *operands, overflows: y)
mlir.register_lowering(fits_p, mlir.lower_fun(_raising, multiple_results=False))
batching.primitive_batchers[fits_p] = _batched

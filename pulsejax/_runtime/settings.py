"""JAX's settings. A model keeps those that decide what it computes, and live calls ignore the debugging ones."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from pulsejax._errors import PulsifyError

_KEPT: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)
_X64, _NANS, _INFS, _GUARD = jax.enable_x64, jax.debug_nans, jax.debug_infs, jax.transfer_guard_host_to_device
_CONFIG: Any = jax.config


class Settings(NamedTuple):
    """The settings under which a function was bound."""

    x64: bool
    values: tuple[Any, ...]
    mesh: jax.sharding.AbstractMesh

    @classmethod
    def current(cls) -> "Settings":
        return cls(_X64.value, tuple(option.value for option in _KEPT), jax.sharding.get_abstract_mesh())

    @contextlib.contextmanager
    def numerics(self) -> Iterator[None]:
        """For the pure functions, which run under whatever else their caller has set."""
        with contextlib.ExitStack() as stack:
            for option, value in zip(_KEPT, self.values, strict=True):
                stack.enter_context(option(value))
            yield

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For planning. Under `disable_jit` a scan would unroll, and a plan's constants may hold NaN or infinity."""
        with self.numerics(), jax.disable_jit(False), jax.transfer_guard("allow"), _NANS(False), _INFS(False):
            yield

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """For compiling and running a live stream's programs, which have their own devices and promotion rules."""
        with self.kept(), _no_mesh(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            yield

    @contextlib.contextmanager
    def as_bound(self) -> Iterator[None]:
        """For tracing the function again, wherever a live stream is closed."""
        with self.kept(), _no_mesh(), jax.sharding.use_abstract_mesh(self.mesh):
            yield

    def suit_a_step(self) -> bool:
        """Whether a compiled step may be called as things stand. Entering `live` takes longer than a small step."""
        debugging = _NANS.value or _INFS.value or _GUARD.value or _CONFIG.jax_disable_jit
        return not debugging and _X64.value == self.x64

    def for_a_step(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.suit_a_step() else self.live()

    def check_x64(self) -> None:
        if self.x64 and not _X64.value:
            raise PulsifyError(
                "this model was bound with 64-bit types enabled, and they are off now.",
                advice="Call it under jax.enable_x64(True), or use model.stream(), which keeps the mode of bind.",
            )


def _no_mesh() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)

"""A model's engines, each made when it is first wanted, and the choice between them."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax

from pulsejax._errors import PulsifyError
from pulsejax._lower.native.translate import Unsupported
from pulsejax._lower.program import Program
from pulsejax._runtime import limits
from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.engine import Engine
from pulsejax._runtime.planned import Planned


class Engines:
    def __init__(self, planned: Planned, program: Program, weights: Sequence[Any], originals: Sequence[Any]) -> None:
        if keys := [x for x in planned.plan.outputs if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)]:
            raise PulsifyError(
                f"an output has dtype {keys[0].dtype}, but a live stream returns NumPy arrays.",
                lines=[keys[0].line],
                advice="Return jax.random.key_data(key), or leave the key out.",
            )
        self._planned, self._program, self._weights, self._originals = planned, program, weights, originals
        self._made: dict[str, Engine] = {}
        self._chosen: dict[int, Engine] = {}

    def choose(self, name: object, streams: int = 1, mesh: jax.sharding.Mesh | None = None) -> Engine:
        if not isinstance(name, str) or name not in ("auto", "native", "xla"):
            raise PulsifyError(f'engine must be "auto", "native" or "xla", not {limits.brief(name)}.')
        if name == "native" and mesh is not None:
            raise PulsifyError('the native engine runs on the calling thread. With a mesh, use engine="xla".')
        if name != "auto":
            return self.named(name)
        if mesh is not None or self._program.platform != "cpu":
            return self.named("xla")
        if streams not in self._chosen:
            self._chosen[streams] = self._fastest(streams)
        return self._chosen[streams]

    def named(self, name: str) -> Engine:
        if name not in self._made:
            with self._planned.compiling, self._planned.settings.live():
                if name not in self._made:
                    self._made[name] = self._native() if name == "native" else self._xla()
        return self._made[name]

    def _xla(self) -> Engine:
        return Compiled(self._planned, self._program, self._weights, self._originals, self.named)

    def _native(self) -> Engine:
        if not _is_installed():
            raise _missing()
        from pulsejax._runtime.native import Native

        return Native(self._planned, self._originals, self.named)

    def usable(self) -> list[str]:
        try:
            return ["xla", self.named("native").name]
        except Unsupported:
            return ["xla"]

    def _fastest(self, streams: int) -> Engine:
        if "native" not in self.usable():
            return self.named("xla")
        native: Any = self.named("native")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.named("xla") if native.is_outpaced(streams, cores) else native


def obstacle(planned: Planned, originals: Sequence[Any]) -> Unsupported | None:
    """What keeps a model off the native engine, found without compiling anything."""
    if not _is_installed():
        return _missing()
    from pulsejax._runtime.native import Functions

    with planned.compiling, planned.settings.live():
        return Functions(planned, originals).obstacle()


def _is_installed() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def _missing() -> Unsupported:
    return Unsupported("without llvmlite, which the `native` extra installs")

"""A model's engines, each made when it is first wanted, and the choice between them."""

import importlib.util
import os
from typing import Any

import jax

from pulsejax._errors import PulsifyError
from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._runtime import limits
from pulsejax._runtime.batched import Xla
from pulsejax._runtime.binding import Binding
from pulsejax._runtime.engine import Engine
from pulsejax._runtime.once import Once
from pulsejax._runtime.planned import Planned


class Engines:
    def __init__(self, binding: Binding) -> None:
        planned = binding.planned
        if keys := [x for x in planned.plan.outputs if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)]:
            raise PulsifyError(
                f"an output has dtype {keys[0].dtype}, but a live stream returns NumPy arrays.",
                lines=[keys[0].line],
                advice="Return jax.random.key_data(key), or leave the key out.",
            )
        self._binding, self._made = binding, Once(planned.compiling, planned.settings, "preparing the weights")
        self._chosen: dict[int, Engine] = {}

    def choose(self, name: object, streams: int = 1, mesh: jax.sharding.Mesh | None = None) -> Engine:
        if not isinstance(name, str) or name not in ("auto", "native", "xla"):
            raise PulsifyError(f'engine must be "auto", "native" or "xla", not {limits.brief(name)}.')
        if name == "native" and mesh is not None:
            raise PulsifyError('the native engine runs on the calling thread. With a mesh, use engine="xla".')
        if name != "auto":
            return self.named(name)
        if mesh is not None or self._binding.program.platform != "cpu":
            return self.named("xla")
        if streams not in self._chosen:
            self._chosen[streams] = self._fastest(streams)
        return self._chosen[streams]

    def named(self, name: str) -> Engine:
        def make() -> Engine:
            engine = self._native() if name == "native" else Xla(self._binding, self.named)
            engine.planned.engines.add(engine)
            return engine

        return self._made.once(name, make)

    def _native(self) -> Engine:
        if not _is_installed():
            raise _missing()
        from pulsejax._runtime.native import Native

        return Native(self._binding, self.named)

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


def obstacle(planned: Planned) -> Unsupported | None:
    """What keeps a model off the native engine, found without compiling anything."""
    if not _is_installed():
        return _missing()
    from pulsejax._runtime.builds import Functions

    with planned.compiling, planned.settings.live():
        return Functions(planned).obstacle()


def _is_installed() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def _missing() -> Unsupported:
    return Unsupported("without llvmlite, which the `native` extra installs")

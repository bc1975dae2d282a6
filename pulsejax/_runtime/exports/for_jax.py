"""Write a model as programs that need only JAX. `docs/export.md` has the loop that runs them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive
from pulsejax._runtime.exports import contract
from pulsejax._runtime.limits import brief
from pulsejax._runtime.planned import Planned
from pulsejax._runtime.sketch import on_host
from pulsejax._trace.run import is_key

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(path: archive.Path, planned: Planned, originals: Sequence[Array], platform: str) -> None:
    if not isinstance(platform, str) or platform not in _PLATFORMS:
        raise PulsifyError(f"platform must be one of {', '.join(_PLATFORMS)}, not {brief(platform)}.")
    contract.check_exportable(planned)
    program, plan, ports = planned.program(platform), planned.plan, planned.signature.ports
    prepared = program.prepare(originals)
    count, (state, tree) = len(prepared), jax.tree.flatten(planned.state_types)
    prepared += planned.default_derived(originals)
    weights = [on_host(x) for x in prepared]
    chunks = [jax.ShapeDtypeStruct(port.sized(plan.pulse), port.dtype) for port in ports]

    def typed(weights: list[Any]) -> list[Any]:
        """A file holds a random key as its bits."""
        pairs = zip(weights[:count], prepared[:count], strict=True)
        return [jax.random.wrap_key_data(x, impl=jax.random.key_impl(w)) if is_key(w.dtype) else x for x, w in pairs]

    def init(weights: list[Array]) -> list[Any]:
        return jax.tree.leaves(program.init(typed(weights), weights[count:]))

    def step(weights: list[Array], state: list[Array], chunks: list[Array]) -> tuple[list[Any], list[Any]]:
        after, results = program.step(typed(weights), jax.tree.unflatten(tree, state), chunks, guarded=False)
        return jax.tree.leaves(after), results

    def end(weights: list[Array], state: list[Array], chunks: list[Array], length: Any) -> tuple[Any, ...]:
        before, rest = jax.tree.unflatten(tree, state), planned.units(length)
        after, results = program.end(typed(weights), before, chunks, rest, guarded=False)
        owed = [None if out.axis is None else planned.owed(out, before.clock, rest) for out in planned.outputs]
        return results, owed, after.flags

    calls: dict[Any, list[Any]] = {
        init: [weights],
        step: [weights, state, chunks],
        end: [weights, state, chunks, np.int32(0)],
    }
    arrays = {
        fn.__name__: np.frombuffer(jax.export.export(jax.jit(fn), platforms=[platform])(*args).serialize(), np.uint8)
        for fn, args in calls.items()
    }
    about = {
        "kind": "pulsejax exported model",
        "platform": platform,
        "weights": len(weights),
        **contract.rates(planned),
    }
    archive.write(path, about, arrays | {f"weight_{k}": x for k, x in enumerate(weights)})

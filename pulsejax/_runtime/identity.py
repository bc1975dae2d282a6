"""What tells one model's state from another's: what the model computes, and what each of its buffers holds.

Nothing here depends on how JAX spells a program, on the order of a plan's values, or on the lowering.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._runtime import trial
from pulsejax._runtime.engine import Engine, environment
from pulsejax._runtime.sketch import Sketch, as_bytes, distance, on_host, sketch
from pulsejax._trace.graph import Eqn, Graph, Var
from pulsejax._trace.run import is_key

# Relative differences that count as rounding: under the versions and the platform of the saving, and under others.
_WEIGHTS, _RESULTS = (1e-6, 1e-4), (1e-4, 1e-2)
_DECISIONS = 0.1  # elsewhere, rounding may tip a few of the integers and booleans that come from floats
_FLOOR = 1e-2


class Weight(TypedDict):
    type: str
    is_argument: bool
    content: Sketch | str  # integers and keys are never rounded, so they have a digest


class Buffer(TypedDict):
    kind: str
    rate: int
    delay: int
    arrays: list[str]
    content: Sketch | None


class Identity(TypedDict):
    """As JSON. A model that cannot be run on made-up input has no `length`, `results` or `content`, but a `program`."""

    environment: str
    inputs: list[list[Any]]
    outputs: list[list[Any]]
    weights: list[Weight]
    numbers: NotRequired[list[float]]
    length: int | None
    results: list[Sketch]
    program: str | None
    buffers: list[Buffer]


class Mismatch(Exception):
    """Its text says what the other model has."""


def identity(engine: Engine) -> Identity:
    def make() -> Identity:
        return _describe(engine, trial.trial_length(engine) if engine.planned.takes_any_input else None)

    return engine.once("identity", make)


def adopted(engine: Engine, theirs: Identity, read: Callable[[int, Any], Any]) -> tuple[Any, ...]:
    """`state.buffers`, where `read(k, shapes)` gives their buffer `k`. Raises `Mismatch` for another model."""
    engine = _rounding_like(theirs, engine)
    ours = identity(engine)
    if ours["inputs"] != theirs["inputs"]:
        raise Mismatch("other inputs, other controls or another pulse")
    if ours["outputs"] != theirs["outputs"]:
        raise Mismatch("other outputs or delays")
    is_elsewhere = ours["environment"] != theirs["environment"]
    _compare_weights(ours["weights"], theirs["weights"], _tolerance(_WEIGHTS, is_elsewhere))
    if (ours["length"] is None) != (theirs["length"] is None):
        raise Mismatch("other loops or callbacks")
    if not is_elsewhere and ours["program"] != theirs["program"]:
        raise Mismatch("another program")
    if (length := theirs["length"]) is not None and length != ours["length"]:
        longest = max(ours["length"] or 0, trial.MOST_PULSES * engine.planned.plan.pulse)
        if length > longest or length != engine.planned.length_near(length):
            raise Mismatch("other limits on the length")
        with engine.planned.settings.live():
            ours = _describe(engine, length)
    floats = [v.dtype for eqn in engine.planned.graph.walk() for v in eqn.outputs if _is_inexact(v.dtype)]
    tolerance = max([_tolerance(_RESULTS, is_elsewhere), *(2 * float(jnp.finfo(dtype).eps) for dtype in set(floats))])
    for output, a, b in zip(engine.planned.plan.outputs, ours["results"], theirs["results"], strict=False):
        may_tip = is_elsewhere and floats and not _is_inexact(output.dtype)
        if distance(a, b) > (_DECISIONS if may_tip else tolerance):
            raise Mismatch("other results on the same input")
    if not is_elsewhere:
        _compare_numbers(ours["numbers"], theirs.get("numbers", []))
    buffers = []
    for k, shapes in enumerate(engine.planned.plan.state_shapes.values()):
        first, *others = (read(j, shapes) for j in _sources(k, ours["buffers"], theirs["buffers"], tolerance))
        if any(_bits(other) != _bits(first) for other in others):
            raise Mismatch("other buffers")
        buffers.append(first)
    return tuple(buffers)


def _rounding_like(theirs: Identity, engine: Engine) -> Engine:
    """The engine that made their trials, if it runs here, so that no more than its own rounding is let pass."""
    for name, platform in ("native", "native"), ("xla", jax.default_backend()):
        if theirs["environment"] == environment(platform):
            with contextlib.suppress(Unsupported):
                return engine.siblings(name)
    return engine


def _bits(buffer: Any) -> list[bytes]:
    return [x.tobytes() for x in jax.tree.leaves(buffer)]


def _tolerance(pair: tuple[float, float], is_elsewhere: bool) -> float:
    here, elsewhere = pair
    return elsewhere if is_elsewhere else here


def _sources(k: int, ours: Sequence[Buffer], theirs: Sequence[Buffer], tolerance: float) -> list[int]:
    """Their buffers that hold what our buffer `k` does. There are several if a plan now shares one."""

    def alike(buffers: Sequence[Buffer]) -> dict[int, float]:
        """How far each is from it, of those within the tolerance."""
        fitting = {j: x for j, x in enumerate(buffers) if {**x, "content": None} == {**ours[k], "content": None}}
        gaps = {j: distance(ours[k]["content"] or [0], x["content"] or [0]) for j, x in fitting.items()}
        return {j: gap for j, gap in gaps.items() if gap <= tolerance}

    candidates = alike(theirs)
    if not candidates:
        raise Mismatch("other buffers")
    blur = 10 * min(candidates.values())
    nearest = [j for j, gap in candidates.items() if gap <= blur]
    twins = [j for j, gap in alike(ours).items() if gap <= blur]
    if len(nearest) == len(twins):  # the trials cannot tell them apart, so they keep their order
        return [nearest[twins.index(k)]]
    if len(nearest) < len(twins) and not any((ours[k]["content"] or [0])[1:]):  # the trials left them all empty
        raise Mismatch("other buffers")
    return nearest


def _compare_weights(ours: Sequence[Weight], theirs: Sequence[Weight], tolerance: float) -> None:
    """The trials need not reach every weight, such as a row of an embedding.

    JAX decides which closed-over arrays a trace holds, so one that only either side has proves nothing.
    """

    def is_same(a: Weight, b: Weight) -> bool:
        x, y = a["content"], b["content"]
        if a["type"] != b["type"] or isinstance(x, str) or isinstance(y, str):
            return (a["type"], x) == (b["type"], y)
        return distance(x, y) <= tolerance

    only_ours = [a for a in ours if not any(is_same(a, b) for b in theirs)]
    only_theirs = [b for b in theirs if not any(is_same(a, b) for a in ours)]
    if any(a["type"] == b["type"] or (a["is_argument"] and b["is_argument"]) for a in only_ours for b in only_theirs):
        raise Mismatch("other weights")


def _compare_numbers(ours: Sequence[float], theirs: Sequence[float]) -> None:
    """The trials need not reach a threshold. A number that only either side has may be a matter of spelling."""

    def has_own(some: Sequence[float], others: Sequence[float]) -> bool:
        return not np.isclose(np.reshape(some, (-1, 1)), others, _WEIGHTS[0], 0).any(1).all()

    if has_own(ours, theirs) and has_own(theirs, ours):
        raise Mismatch("other numbers in its code")


def _describe(engine: Engine, length: int | None) -> Identity:
    planned, plan = engine.planned, engine.planned.plan
    trials = [] if length is None else trial.run_trials(engine, length)
    buffers = [
        Buffer(
            kind=kept.kind,
            rate=plan.delays.rate(kept.value),
            delay=plan.delays.delay[kept.value],
            arrays=[_type(x.dtype, x.shape) for x in jax.tree.leaves(shapes)],
            content=sketch((x for run in trials for x in run.buffers[k]), _FLOOR) if trials else None,
        )
        for k, (kept, shapes) in enumerate(plan.state_shapes.items())
    ]
    return Identity(
        environment=environment(engine.platform),
        inputs=[[port.axis, _type(port.dtype, port.sized(plan.pulse))] for port in planned.signature.ports]
        + [[x.name, _type(x.dtype, x.shape)] for x in planned.signature.controls.leaves],
        outputs=[
            [out.axis, out.rate, out.delay, _type(x.dtype, [n for n in x.shape if isinstance(n, int)])]
            for out, x in zip(planned.outputs, plan.outputs, strict=True)
        ],
        weights=engine.once(
            "weights", lambda: list(_weights(planned.graph, engine.originals, planned.signature.control_places))
        ),
        numbers=_numbers(planned.graph),
        length=length,
        results=[sketch(ys, _FLOOR) for ys in zip(*(run.outputs for run in trials), strict=True)],
        program=None if trials else _program(planned.graph),
        buffers=buffers,
    )


def _weights(graph: Graph, arguments: Sequence[Any], controls: Sequence[int]) -> Iterator[Weight]:
    used = {*graph.outputs, *(v for eqn in graph.eqns for v in eqn.inputs)}
    used -= {graph.inputs[k] for k in controls}
    given = [x for v, x in zip(graph.inputs, arguments, strict=False) if v in used]
    closed_over = {id(x): x for x in _arrays(graph) if x.size > 1 or is_key(x.dtype)}
    for is_argument, arrays in ((True, given), (False, list(closed_over.values()))):
        for x in arrays:
            content = sketch([on_host(x)]) if _is_inexact(x.dtype) else hashlib.sha256(as_bytes(x).data).hexdigest()
            yield Weight(type=_type(x.dtype, x.shape), is_argument=is_argument, content=content)


def _arrays(graph: Graph) -> list[Any]:
    """The constants that are the same at every length."""
    return [v.constant for v in graph.constants() if isinstance(v.constant, (np.ndarray, np.generic, jax.Array))]


def _numbers(graph: Graph) -> list[float]:
    """The sizes of its float scalars. A reciprocal counts as the number, since `x / 2` is `x * 0.5`."""
    on_floats = (eqn for eqn in graph.walk() if any(_is_inexact(v.dtype) for v in (*eqn.inputs, *eqn.outputs)))
    given = [v.constant for eqn in on_floats for v in eqn.inputs if _is_number(v, eqn)]
    sizes = {float(abs(x.item())) for x in given}
    return sorted({max(size, 1 / size) for size in sizes if size != 1 and 1e-300 < size < np.inf})


def _is_number(v: Var, user: Eqn) -> bool:
    """An integer counts where it becomes a float, and not as an index."""
    is_scalar = isinstance(v.constant, (np.ndarray, np.generic, jax.Array)) and v.constant.size == 1
    return is_scalar and (_is_inexact(v.dtype) or user.name == "convert_element_type")


def _program(graph: Graph) -> str:
    operations = sorted((eqn.name, [str(v.dtype) for v in eqn.outputs]) for eqn in graph.walk())
    numbers = sorted(as_bytes(x).tobytes() for x in _arrays(graph) if x.size == 1)
    return hashlib.sha256(repr((operations, numbers)).encode()).hexdigest()


def _type(dtype: Any, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def _is_inexact(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)

"""Translate a graph, equation by equation, into values, by a table of rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jax import lax
from jax.extend import core

from pulsejax._errors import Reason
from pulsejax._facts.scope import Scope
from pulsejax._index.coords import time_axes
from pulsejax._index.describe import Pattern
from pulsejax._ir.monoids import REDUCTIONS
from pulsejax._ir.nodes import Call, Node, traced
from pulsejax._ir.ops import Argument, Map, Mix, is_per_frame
from pulsejax._ir.steps import frames_per_pulse
from pulsejax._ir.values import Value, all_of, ancestors
from pulsejax._plan import tangle
from pulsejax._plan.maker import Maker
from pulsejax._trace.domain import Domain
from pulsejax._trace.graph import Eqn, Graph, Var, param_varies
from pulsejax._trace.run import is_hazardous

Translate = TypeVar("Translate", bound=Callable[..., Value | Sequence[Value]])

_JAX_PRIMITIVES = {
    primitive.name: primitive
    for module in (lax, lax.linalg, core.primitives)
    for primitive in vars(module).values()
    if isinstance(primitive, core.Primitive)
}
_PLACEMENT = ("sharding", "out_sharding")  # parameters that change no value


class Rule(NamedTuple):
    translate: Callable[..., Value | Sequence[Value]]
    summary: str  # what streams and what does not, for the manual's table
    moves: bool = False  # it only moves data, so it may follow a reshape that mixes time into other axes
    symbolic: bool = False  # it also sees constants, to keep their facts
    knows: tuple[str, ...] | None = None  # the parameters that it honours; None if all pass through to the primitive


Rules: TypeAlias = Mapping[str | core.Primitive, Rule]


class Table(dict[str | core.Primitive, Rule]):
    """One file's rules. Call it to decorate `translate(builder, eqn, *operands)` for the primitives in `names`."""

    def __call__(
        self, names: str, summary: str, *, moves: bool = False, symbolic: bool = False, knows: str | None = None
    ) -> Callable[[Translate], Translate]:
        def register(translate: Translate) -> Translate:
            known = None if knows is None else tuple(knows.split())
            self.update(dict.fromkeys(names.split(), Rule(translate, summary, moves, symbolic or moves, known)))
            return translate

        return register


class Builder(Maker):
    def __init__(self, graph: Graph, domain: Domain, weights: Sequence[Any], rules: Rules, trusting: bool = False):
        sizes = {n for eqn in graph.walk() for v in (*eqn.inputs, *eqn.outputs) for n in v.shape}
        steepest = max([1, *(math.ceil(frames_per_pulse(n, 1)) for n in sizes)])
        super().__init__(Scope(domain, steepest, trusting), weights)
        self.rules = rules
        self.taken: Value | None = None  # inside an opened `cond`: whether this branch is the one that runs offline
        self.arguments = [self.add(Argument((), k), v.shape, v.dtype) for k, v in enumerate(graph.inputs)]

    def settled(self, value: Value) -> Value:
        return self.once(("settled", value), lambda: tangle.untangle(self, value)) if value in self.tangled else value

    def translate(self, graph: Graph, args: Sequence[Value]) -> list[Value]:
        env = dict(zip(graph.inputs, args, strict=True))
        caller = self.eqn

        def read(v: Var) -> Value:
            if v not in env:
                env[v] = self.patterned(v) if isinstance(v.constant, Pattern) else self.literal(v.constant)
            return env[v]

        for eqn in graph.eqns:
            self.eqn = eqn
            env.update(zip(eqn.outputs, self.apply(eqn, [read(v) for v in eqn.inputs]), strict=True))
        results = [self.settled(read(v)) for v in graph.outputs]
        self.eqn = caller
        return results

    def apply(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        key = (eqn.primitive, tuple(operands), tuple(eqn.params.items()))
        try:
            hash(key)
        except TypeError:
            return self._apply(eqn, operands)
        return self.once(key, lambda: self._apply(eqn, operands))

    def _rule(self, eqn: Eqn) -> Rule | None:
        """A primitive of the user's may have the name of one of JAX's."""
        is_namesake = _JAX_PRIMITIVES.get(eqn.name, eqn.primitive) is not eqn.primitive
        return self.rules.get(eqn.primitive) or (None if is_namesake else self.rules.get(eqn.name))

    def _apply(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        found = self._rule(eqn)
        if all(0 in v.shape for v in eqn.outputs):
            return [self.zeros(v.shape, v.dtype) for v in eqn.outputs]
        unknown = _unknown_parameters(eqn, found)
        if not eqn.varies and (unknown or not (found and found.symbolic)):
            return self.timeless(eqn, [self.settled(x) for x in operands])
        if found is None or unknown:
            raise self.refusal(
                f"pulsejax does not know how {' with '.join([eqn.name, *unknown[:1]])} treats the time axis.",
                Reason.NO_RULE,
                "Write it with other operations, or describe it with pulsejax.register_rule.",
            )
        mixed = any(x in self.tangled for x in operands)
        if mixed and (refolded := self._on_interleaved(eqn, operands)):
            return refolded
        if mixed and not found.moves:
            return self.apply(eqn, [self.settled(x) for x in operands])
        first = len(self.values)
        results = found.translate(self, eqn, *operands)
        results = [results] if isinstance(results, Value) else list(results)
        self.tangled.update(x for x in ancestors(results, lambda x: x not in operands) if mixed and x.number >= first)
        return results

    def guards(self, eqn: Eqn) -> list[Value]:
        """What a loop or a callback must wait for, beyond its frames existing."""
        return [self.taken] if self.taken is not None and is_hazardous(eqn) else []

    def timeless(self, eqn: Eqn, operands: Sequence[Value]) -> list[Value]:
        """An equation that has no time axis anywhere: on constants, edges or summaries."""
        assert not param_varies(tuple(eqn.params.values()))
        node: Node = Call(eqn) if is_hazardous(eqn) else traced(eqn)
        op = Map(tuple(map(all_of, [*operands, *self.guards(eqn)])), node)
        if len(eqn.outputs) > 1:
            return self.results(self.add(op, (), None), eqn.outputs)
        return [self.add(op, eqn.outputs[0].shape, eqn.outputs[0].dtype)]

    def _on_interleaved(self, eqn: Eqn, operands: list[Value]) -> list[Value] | None:
        """Per-frame work does not mind the order of frames, so after `[B, T] -> [B * T]` it runs on `[T * B]`."""
        streams = [x for x in operands if x.axes and not tangle.is_even(x)]
        folds = {x.op.folded if isinstance(x.op, Mix) else None for x in streams}
        shapes = [x.shape for x in streams] + [v.shape for v in eqn.outputs]
        sizes = {tuple(shape[axis] for axis in time_axes(shape)) for shape in shapes}
        totals = eqn.name in REDUCTIONS and not time_axes(eqn.outputs[0].shape)  # nor does a sum over all of them
        if len(folds) != 1 or not (len(sizes) == 1 or totals) or not (folded := folds.pop()):
            return None
        twins = [x.op.interleaved if isinstance(x.op, Mix) and x.op.interleaved else x for x in operands]
        results = self.apply(eqn, twins)
        if totals:
            return results
        made = ancestors(results, through=lambda value: value not in twins)
        if not all(is_per_frame(x) for x in made if x not in twins and x.timed):
            return None
        return [tangle.refold(self, x, folded) for x in results]


def _unknown_parameters(eqn: Eqn, rule: Rule | None) -> list[str]:
    if rule is None or rule.knows is None:
        return []
    return [key for key, param in eqn.params.items() if param is not None and key not in (*rule.knows, *_PLACEMENT)]

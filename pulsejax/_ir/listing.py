"""A step as text."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from pulsejax._ir import nodes
from pulsejax._ir.nested import Nested
from pulsejax._ir.steps import Grid, Kept, Key, Read, Step, Temporary, Tiles, Written
from pulsejax._ir.values import Value
from pulsejax._trace.graph import Eqn, Graph

_LONGEST_FORMULA = 100


def listing(step: Step, state: Mapping[Kept, object], names: Mapping[Value, str]) -> str:
    """`names` are those of the function's arguments."""
    printer = _Printer(names)
    lines = [f"step of {step.tick.pulse * step.tick.width}, after n steps"]
    for kept, types in state.items():
        lines.append(
            f"  state {printer.name(kept)}: {', '.join(_type(x.dtype, x.shape) for x in jax.tree.leaves(types))}"
        )
    lines += printer.lines(step.tiles, "  ")
    lines += [f"  flag {flag.name} if any {printer.name(read)}" for read, flag in step.checks]
    lines.append(f"  return {', '.join('None' if read is None else printer.name(read) for read in step.outputs)}")
    return "\n".join(lines)


def _type(dtype: object, shape: tuple[int, ...]) -> str:
    return "bundle" if dtype is None else f"{dtype}[{','.join(map(str, shape))}]"


class _Printer:
    def __init__(self, names: Mapping[Value, str]) -> None:
        self._values, self._temporaries = dict(names), dict[Temporary, str]()
        self._given = len(names)

    def value(self, x: Value) -> str:
        return self._values.setdefault(x, f"{'v' if x.timed else 'c'}{len(self._values) - self._given}")

    def name(self, key: Key) -> str:
        match key:
            case Read(value, spans, zeroed):
                placed = ", ".join(f"{start} :+{size}" for start, size in spans)
                return self.value(value) + (f"[{placed}]" if spans else "") + ("z" if zeroed else "")
            case Grid(formula, _, data):
                text = (
                    str(formula) if len(str(formula)) <= _LONGEST_FORMULA else f"{str(formula)[:_LONGEST_FORMULA]}..."
                )
                return "{" + "; ".join([text, *(f"{variable} = {self.name(read)}" for variable, read in data)]) + "}"
            case Kept(value, kind):
                return f"{self.value(value)}.{kind}"
            case Written(kept):
                return f"next {self.name(kept)}"
            case Temporary():
                return self._temporaries.setdefault(key, f"t{len(self._temporaries)}")

    def lines(self, tiles: Tiles, indent: str) -> Iterator[str]:
        for key, (node, inputs) in tiles.items():
            operands = ", ".join(map(self.name, inputs))
            typed = f": {_type(key.value.dtype, key.shape)}" if isinstance(key, Read) else ""
            line = f"  # {key.value.line}" if isinstance(key, Read) and key.value.line else ""
            yield f"{indent}{self.name(key)}{typed} = {_describe(node)}({operands}){line}"
            for body in node.bodies if isinstance(node, Nested) else ():
                yield f"{indent}  body giving {', '.join(map(self.name, body.results))}"
                yield from self.lines(body.tiles, indent + "    ")


def _describe(item: object) -> str:
    """A node with its fields, but without those that hold graphs or say nothing."""
    if isinstance(item, (nodes.Primitive, nodes.Call)):
        return item.name if isinstance(item, nodes.Primitive) else item.eqn.name
    if isinstance(item, enum.Enum):
        return item.name.lower()
    if isinstance(item, nodes.Convolution):
        return (
            f"Convolution<strides={item.window_strides} dilation={item.rhs_dilation} groups={item.feature_group_count}>"
        )
    if isinstance(item, (nodes.Gather, nodes.Select)):  # their grids say all
        return type(item).__name__
    if not dataclasses.is_dataclass(item):
        return str(item)
    fields = [(field.name, getattr(item, field.name)) for field in dataclasses.fields(item)]
    shown = [
        _describe(x) if dataclasses.is_dataclass(x) or isinstance(x, enum.Enum) else f"{name}={x}"
        for name, x in fields
        if name not in ("bodies", "carry")
        and not isinstance(x, (Graph, Eqn, np.dtype))
        and x not in (None, (), ((), ()))
    ]
    return type(item).__name__ + (f"<{' '.join(shown)}>" if shown else "")

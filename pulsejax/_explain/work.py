"""The arithmetic of one step. A multiply-add is two operations, any other function of an element one, a move none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pulsejax._plan.builder import RULES
from pulsejax._plan.ops import Index, Map
from pulsejax._plan.plan import Plan
from pulsejax._plan.recurrence import Recurrence
from pulsejax._plan.reduce import Reduce
from pulsejax._plan.scatter import Scatter
from pulsejax._plan.sliding import Convolution, Sliding
from pulsejax._plan.values import Grid, Read, Tile, Value
from pulsejax._plan.view import View
from pulsejax._trace.graph import Eqn, Graph, param_leaves

Sizes = tuple[int, ...]

_COPIES = ("concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "iota", "select_n", "stop_gradient")


def computed_tiles(plan: Plan) -> Iterator[tuple[Read, Tile]]:
    """The tiles that a step makes anew: not recalled from a buffer, and not the same at every step."""
    step = plan.step(plan.frame())
    varying = set()
    for key, tile in step.tiles.items():
        moving = (k in varying or (isinstance(k, Grid) and not step.frame.is_static(k.formula)) for k in tile.inputs)
        if isinstance(key, Read) and tile.inputs and (key.value.data or any(moving)):
            varying.add(key)
            recalled = key.value in plan.delays.delay and key.spans[0] != plan.own_span(key.value, step.frame)
            if not (recalled or key.zeroed):
                yield key, tile


def flops_of(key: Read, tile: Tile) -> int:
    value, op = key.value, key.value.op
    operands = [k.value.tile_shape(k.spans) for k in tile.inputs if isinstance(k, Read)]
    result = value.tile_shape(key.spans)
    if op.moves or isinstance(op, (Index, View)) or any(need.value.dtype is None for need in op.needs):
        return 0
    if isinstance(op, Scatter):
        return 0 if op.combine == "set" else sum(map(math.prod, operands[1:]))
    params = getattr(op, "params", None)
    if isinstance(params, Convolution):
        return _count("conv_general_dilated", params._asdict(), operands, result)
    if isinstance(op, Reduce):
        name, described = (params.name, params.params) if params else (op.kind, {})
        return sum(_count(name, described, operands[k:], result) for k in range(0, len(operands), len(op.needs)))
    if isinstance(params, str):
        return _count("select_n" if params == "select" else params, {}, operands, result)
    if value.eqn is None or not _is_whole(value, value.eqn):
        return max(map(math.prod, (result, *operands)))
    frames = key.spans[0].size if key.spans else 1
    if isinstance(op, Recurrence) or value.dtype is None:
        result = _sized(value.eqn.outputs[0].shape, frames)
    return _count(value.eqn.name, value.eqn.params, operands, result, frames)


def _is_whole(value: Value, eqn: Eqn) -> bool:
    """Whether the value is its equation on a tile, rather than one part of what a rule made of it."""
    shapes = [need.value.shape for need in value.op.needs]
    if not isinstance(value.op, Map):
        return isinstance(value.op, Sliding) or len(shapes) == len(eqn.inputs)
    return shapes == [v.shape for v in eqn.inputs] and (value.dtype is None or value.shape == eqn.outputs[0].shape)


def _sized(shape: Sequence[Any], frames: int) -> Sizes:
    return tuple(n if isinstance(n, int) else frames for n in shape)


def _count(name: str, params: Mapping[str, Any], operands: Sequence[Sizes], result: Sizes, frames: int = 1) -> int:
    size = math.prod(result)
    if name == "dot_general":
        return 2 * size * math.prod(operands[0][axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return 2 * size * math.prod(operands[1]) // max(operands[1][params["dimension_numbers"].rhs_spec[0]], 1)
    if name.startswith("reduce_window"):
        return size * math.prod(params["window_dimensions"])
    if name.startswith(("reduce", "arg", "cum")):
        return math.prod(operands[0])
    if name == "fft":
        points = max(size, math.prod(operands[0]))
        complex_only = params["fft_type"].name in ("FFT", "IFFT")
        return round((5 if complex_only else 2.5) * points * math.log2(max(math.prod(params["fft_lengths"]), 1)))
    if inner := [_graph_count(graph, frames) for graph in param_leaves(tuple(params.values()), Graph)]:
        rounds = _sized([params["length"]], frames)[0] if name == "scan" else 1
        return max(inner) if name == "cond" else rounds * sum(inner)
    return 0 if name in _COPIES or (name in RULES and RULES[name].moves) else size


def _graph_count(graph: Graph, frames: int) -> int:
    total = 0
    for eqn in graph.eqns:
        operands = [_sized(v.shape, frames) for v in eqn.inputs]
        total += sum(_count(eqn.name, eqn.params, operands, _sized(v.shape, frames), frames) for v in eqn.outputs[:1])
    return total

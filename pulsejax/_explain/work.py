"""The arithmetic of one step. A multiply-add is two operations, any other function of an element one, a move none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pulsejax._ir import nodes
from pulsejax._ir.steps import Grid, Read, Tile
from pulsejax._plan.plan import Plan
from pulsejax._rules import rules
from pulsejax._trace.graph import Graph, param_leaves

Sizes = tuple[int, ...]

_COPIES = ("concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "iota", "select_n", "stop_gradient")
_MOVES = {name for name, rule in rules().items() if rule.moves}


def computed_tiles(plan: Plan) -> Iterator[tuple[Read, Tile]]:
    """The tiles that a step makes anew, and not the same at every step."""
    step = plan.step(plan.tick())
    varying = set()
    for key, tile in step.tiles.items():
        moving = (k in varying or (isinstance(k, Grid) and not step.tick.is_static(k)) for k in tile.inputs)
        if isinstance(key, Read) and tile.inputs and (key.value.data or any(moving)):
            varying.add(key)
            yield key, tile


def flops_of(key: Read, tile: Tile) -> int:
    operands, frames = [k.shape for k in tile.inputs if isinstance(k, Read)], key.spans[0].size if key.spans else 1
    return 0 if key.value.op.moves else _of_node(tile.node, operands, key.shape, frames)


def _of_node(node: nodes.Node, operands: Sequence[Sizes], result: Sizes, frames: int) -> int:
    match node:
        case nodes.Update(combine):
            return 0 if combine is nodes.Combine.SET else sum(map(math.prod, operands[1:]))
        case nodes.Convolution():
            return _count("conv_general_dilated", vars(node), operands, result)
        case nodes.FrameConvolutions(inner, (_, axis, _)):
            return _of_node(inner, [operands[0], operands[1][:axis] + operands[1][axis + 1 :]], result, frames)
        case nodes.Contract(contracted, batch):
            return _count("dot_general", {"dimension_numbers": (contracted, batch)}, operands, result)
        case nodes.Fold():
            return math.prod(operands[0])
        case nodes.Rank(answer=answer):
            return 0 if answer is nodes.Answer.DOUBT else math.prod(operands[0])
        case nodes.OverKeys(inner=inner):
            count = 1 if isinstance(inner, nodes.Fold) else 2
            return sum(_of_node(inner, operands[k:], result, frames) for k in range(0, len(operands), count))
        case nodes.Primitive(eqn=eqn) | nodes.Call(eqn) if eqn is not None:
            return _count(
                eqn.name,
                eqn.params,
                operands,
                _sized(eqn.outputs[0].shape, frames) if len(eqn.outputs) > 1 else result,
                frames,
            )
        case nodes.Primitive(name):
            return _count(name, {}, operands, result)
        case nodes.Advance(nodes.Scan(body)):
            return frames * _graph_count(body, frames)
        case nodes.Advance(nodes.Total(inner=inner), carry):
            return _of_node(inner, operands, carry[0].shape, frames)
        case nodes.Advance():
            return max(map(math.prod, operands))
    return 0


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
    return 0 if name in _COPIES or name in _MOVES else size


def _graph_count(graph: Graph, frames: int) -> int:
    total = 0
    for eqn in graph.eqns:
        operands = [_sized(v.shape, frames) for v in eqn.inputs]
        total += sum(_count(eqn.name, eqn.params, operands, _sized(v.shape, frames), frames) for v in eqn.outputs[:1])
    return total

"""Primitives that move elements."""

from pulsejax._lower.flat.graphs import UNCHANGING, rule, shape_of
from pulsejax._lower.onnx.builder import Builder, Tensor
from pulsejax._lower.onnx.translate import GENERAL, REAL, Value
from pulsejax._trace.graph import Eqn


@rule(GENERAL, UNCHANGING)
def _unchanged(b: Builder, eqn: Eqn, *args: Value) -> tuple[Value, ...]:
    return args


@rule(REAL, "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack")
def _moved(b: Builder, eqn: Eqn, x: Tensor, *others: Tensor) -> Tensor | list[Tensor]:
    p, shape = eqn.params, shape_of(eqn.outputs[0])
    match eqn.name:
        case "broadcast_in_dim":
            return b.broadcast(x, shape, p["broadcast_dimensions"])
        case "concatenate":
            return b.concatenate([x, *others], p["dimension"])
        case "pad":
            return b.pad(x, others[0], p["padding_config"])
        case "reshape" if p["dimensions"] is not None:
            return b.reshape(b.transpose(x, p["dimensions"]), shape)
        case "rev":
            return b.slice(x, {axis: range(x.shape[axis])[::-1] for axis in p["dimensions"]})
        case "slice":
            return b.slice(x, dict(enumerate(map(range, p["start_indices"], p["limit_indices"], p["strides"]))))
        case "split":
            return b.split(x, p["sizes"], p["axis"])
        case "stack":
            each = (*shape[: p["axis"]], 1, *shape[p["axis"] + 1 :])
            return b.concatenate([b.reshape(y, each) for y in (x, *others)], p["axis"])
        case "tile":
            return b.op("Tile", [x, p["reps"]], shape)
        case "transpose":
            return b.transpose(x, p["permutation"])
        case "unstack":
            return [b.reshape(y, shape) for y in b.split(x, [1] * len(eqn.outputs), p["axis"])]
    return b.reshape(x, shape)

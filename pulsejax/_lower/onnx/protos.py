"""Blocks as ONNX's protocol buffers."""

import hashlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper

from pulsejax._lower.onnx.builder import ANY_SIZE, Block, Node, Tensor
from pulsejax._version import __version__

_OPSET, _IR_VERSION = 18, 8
_SMALL_BYTES = 1024  # such constants, shapes among them, stay in the graph
_PAGE = 2**16  # a runtime can map data that starts at a multiple of this


class Model:
    """What the outputs of `block` need. Equal constants are one initializer, for all branches."""

    def __init__(self, block: Block, names: list[str], metadata: Mapping[str, str]) -> None:
        self._needed: set[str] = set()
        self._names: dict[str, str] = {}
        self._constants: dict[object, Tensor] = {}
        self._proto = helper.make_model(
            self._graph(block, names),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="pulsejax",
            producer_version=__version__,
        )
        helper.set_model_props(self._proto, dict(metadata))
        self.weight_bytes = sum(x.size * x.stored.itemsize for x in self._constants.values())

    def write(self, file: BinaryIO, data: tuple[str, BinaryIO] | None = None) -> None:
        """`data` is the name and the file for weights that go beside the graph."""
        for x in self._constants.values():
            tensor = self._proto.graph.initializer.add(name=self._name(x.name), dims=x.shape, data_type=_type(x.stored))
            content = _bytes(x)
            if data is None or content.size <= _SMALL_BYTES:
                tensor.raw_data = content.tobytes()
                continue
            location, beside = data
            beside.write(bytes(-beside.tell() % _PAGE))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": beside.tell(), "length": content.size}.items():
                tensor.external_data.add(key=key, value=str(value))
            beside.write(content.data)
        file.write(self._proto.SerializeToString())

    def _name(self, name: str) -> str:
        """Numbered afresh, so that the same model gives the same file."""
        return self._names.setdefault(name, f"#{len(self._names)}" if name.startswith("#") else name)

    def _read(self, x: Tensor | None) -> str:
        if x is None:
            return ""
        if x.values is not None and x.node is None:
            x = self._constants.setdefault((x.shape, x.stored, hashlib.sha256(_bytes(x).data).digest()), x)
        self._needed.add(x.name)
        return self._name(x.name)

    def _graph(self, block: Block, names: list[str] | None = None) -> onnx.GraphProto:
        """Each output has a node of its own, since it may be a constant, an outer tensor or another output."""
        names = names or [self._name(f"#{id(block)}.{k}") for k in range(len(block.outputs))]
        pairs = list(zip(block.outputs, names, strict=True))
        nodes = [helper.make_node("Identity", [self._read(x)], [name]) for x, name in pairs]
        for node in reversed(block.nodes):
            if any(x.name in self._needed for x in node.outputs):
                nodes.append(self._node(node))
        inputs = [_info(x, self._name(x.name)) for x in block.inputs]
        return helper.make_graph(nodes[::-1], "stream", inputs, [_info(x, name) for x, name in pairs])

    def _node(self, node: Node) -> onnx.NodeProto:
        def attribute(x: Any) -> Any:
            if isinstance(x, Block):
                return self._graph(x)
            return _type(x) if isinstance(x, np.dtype) else x

        inputs, outputs = list(map(self._read, node.inputs)), [self._name(x.name) for x in node.outputs]
        return helper.make_node(node.op, inputs, outputs, **{key: attribute(x) for key, x in node.attributes.items()})


def _type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _info(x: Tensor, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type(x.stored), [None if n == ANY_SIZE else n for n in x.shape])


def _bytes(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.values, x.stored).reshape(-1).view(np.uint8)

"""A flat graph as ONNX's operators. Only `protos` needs the onnx package."""

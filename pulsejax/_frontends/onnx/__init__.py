"""An ONNX graph, run in JAX."""

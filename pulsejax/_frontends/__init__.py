"""PyTorch modules and ONNX graphs as JAX functions: two tables over one set of layers."""

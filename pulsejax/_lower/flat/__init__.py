"""What the native and ONNX back ends share. Both read a step as a flat graph of JAX's primitives."""

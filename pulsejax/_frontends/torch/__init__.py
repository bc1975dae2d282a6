"""A PyTorch module, recorded as ATen operations at each input shape and run in JAX."""

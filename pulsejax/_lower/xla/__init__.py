"""The XLA back end: rewrites into the forms that it runs fastest, and the evaluation of a step in JAX."""

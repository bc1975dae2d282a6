"""Exact integer arithmetic on positions and lengths. Nothing here knows JAX."""

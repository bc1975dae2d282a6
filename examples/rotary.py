"""Causal self-attention with rotary positions, as Mimi and SmolLM2 both use it."""

import jax
import jax.numpy as jnp
from checkpoint import Config, Weights


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """RoPE on [time, heads, width]. Feature k is paired with feature k + width / 2."""
    length, _, width = x.shape
    angles = jnp.arange(length)[:, None, None] * (1 / theta ** (jnp.arange(0, width, 2) / width))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    real, imaginary = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1)


def self_attention(config: Config, weights: Weights, x: jax.Array, window: int | None = None) -> jax.Array:
    """Each frame of [time, features] attends to itself and its past: `window` frames in all, if that is given."""
    theta = config.get("rope_parameters", config)["rope_theta"]  # transformers 5 nests it

    def heads(name: str, count: int) -> jax.Array:
        return (x @ weights[f"{name}.weight"].T).reshape(len(x), count, -1)

    queries = rotate(heads("q_proj", config["num_attention_heads"]), theta)
    keys = rotate(heads("k_proj", config["num_key_value_heads"]), theta)
    values = heads("v_proj", config["num_key_value_heads"])
    reach = None if window is None else (window - 1, 0)
    mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True, local_window_size=reach)
    return mixed.reshape(len(x), -1) @ weights["o_proj.weight"].T

"""SmolLM2, a Llama-style language model, over whole texts."""

import checkpoint
import jax
import jax.numpy as jnp
from checkpoint import Config, Source, Weights, section
from rotary import self_attention

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VARIANT = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_scaling": None}


def load(source: Source = PRETRAINED) -> tuple[Config, Weights]:
    """A checkpoint in the layout of `transformers`, by hub name or folder."""
    config, weights = checkpoint.load(source, "llama")
    checkpoint.require(source, config, _VARIANT)
    checkpoint.require(source, config.get("rope_parameters", {}), {"rope_type": "default"})
    checkpoint.verify(source, lambda w: forward(config, w, jnp.zeros(1, int)), weights)
    return config, weights


def forward(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    """For each of `tokens`, the logits of the next one: [time, vocabulary]."""

    def rms_norm(gain: jax.Array, x: jax.Array) -> jax.Array:
        return gain * (x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]))

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[tokens]
    for k in range(config["num_hidden_layers"]):
        layer = section(weights, f"model.layers.{k}")
        x = x + self_attention(config, section(layer, "self_attn"), rms_norm(layer["input_layernorm.weight"], x))
        x = x + swiglu(section(layer, "mlp"), rms_norm(layer["post_attention_layernorm.weight"], x))
    head = embedding if config["tie_word_embeddings"] else weights["lm_head.weight"]
    return rms_norm(weights["model.norm.weight"], x) @ head.T


def swiglu(weights: Weights, x: jax.Array) -> jax.Array:
    gate = jax.nn.silu(x @ weights["gate_proj.weight"].T)
    return (gate * (x @ weights["up_proj.weight"].T)) @ weights["down_proj.weight"].T

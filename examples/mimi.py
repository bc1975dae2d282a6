"""The Mimi audio codec (Défossez et al., 2024), over whole recordings. Arrays are [time, channels]."""

import math

import checkpoint
import jax
import jax.numpy as jnp
from checkpoint import Config, Source, Weights, section
from jax import lax
from jax.nn import elu
from rotary import self_attention

PRETRAINED = "kyutai/mimi"
LATENT_STRIDE = 2  # transformer frames per frame of codes
_VARIANT = {
    "audio_channels": 1,
    "num_residual_layers": 1,
    "use_causal_conv": True,
    "use_conv_shortcut": False,
    "pad_mode": "constant",
    "trim_right_ratio": 1.0,
    "hidden_act": "gelu",
    "attention_bias": False,
}


def load(source: Source = PRETRAINED) -> tuple[Config, Weights]:
    """A checkpoint in the layout of `transformers`, by hub name or folder."""
    config, weights = checkpoint.load(source, "mimi")
    checkpoint.require(source, config, _VARIANT)
    config.setdefault("num_quantizers", 32)
    checkpoint.verify(source, lambda w: decode(config, w, encode(config, w, jnp.zeros(frame_size(config)))), weights)
    return config, weights


def frame_size(config: Config) -> int:
    """Samples per frame of codes."""
    return LATENT_STRIDE * math.prod(config["upsampling_ratios"])


def encode(config: Config, weights: Weights, audio: jax.Array) -> jax.Array:
    """Mono samples to codes, [frames, num_quantizers]. A last, partial frame counts as one."""
    return quantise(config, weights, analyse(config, weights, audio))


def decode(config: Config, weights: Weights, codes: jax.Array) -> jax.Array:
    """Codes to mono samples. Leaving out the last columns of `codes` trades quality for bit rate."""
    return synthesise(config, weights, dequantise(config, weights, codes))


def analyse(config: Config, weights: Weights, audio: jax.Array) -> jax.Array:
    """Samples to latent frames. The gaps in a checkpoint's layer numbers are the activations."""
    layer = lambda k: section(weights, f"encoder.layers.{k}")
    strides = config["upsampling_ratios"][::-1]
    x = conv(layer(0), audio[:, None])
    for k, stride in enumerate(strides):
        x = conv(layer(3 * k + 3), elu(residual_block(layer(3 * k + 1), x)), stride)
    x = conv(layer(3 * len(strides) + 2), elu(x))
    x = transformer(config, section(weights, "encoder_transformer"), x)
    return conv(section(weights, "downsample"), x, LATENT_STRIDE, padding="edge", bias=False)


def synthesise(config: Config, weights: Weights, latents: jax.Array) -> jax.Array:
    """Latent frames to samples: the mirror image of `analyse`."""
    layer = lambda k: section(weights, f"decoder.layers.{k}")
    strides = config["upsampling_ratios"]
    x = transposed_conv(section(weights, "upsample"), latents, LATENT_STRIDE, config["upsample_groups"], bias=False)
    x = transformer(config, section(weights, "decoder_transformer"), x)
    x = conv(layer(0), x)
    for k, stride in enumerate(strides):
        x = residual_block(layer(3 * k + 3), transposed_conv(layer(3 * k + 2), elu(x), stride))
    return conv(layer(3 * len(strides) + 2), elu(x))[:, 0]


def conv(weights: Weights, x: jax.Array, stride: int = 1, padding: str = "constant", bias: bool = True) -> jax.Array:
    """Causal convolution. The end is padded to a whole stride, so that no input is dropped."""
    kernel = weights["conv.weight"]
    x = jnp.pad(x, [(kernel.shape[-1] - stride, -len(x) % stride), (0, 0)], padding)
    y = lax.conv_general_dilated(x[None], kernel, [stride], "VALID", dimension_numbers=("NWC", "OIW", "NWC"))
    return y[0] + (weights["conv.bias"] if bias else 0)


def transposed_conv(weights: Weights, x: jax.Array, stride: int, groups: int = 1, bias: bool = True) -> jax.Array:
    """Causal transposed convolution: `stride` frames out for each one in, without the overhang at the end."""
    inputs, outputs, width = weights["conv.weight"].shape
    kernel = weights["conv.weight"].reshape(groups, inputs // groups, outputs, width).swapaxes(0, 1)
    y = lax.conv_general_dilated(
        x[None],
        kernel.reshape(inputs // groups, groups * outputs, width)[..., ::-1],
        window_strides=[1],
        padding=[(width - 1, width - 1)],
        lhs_dilation=[stride],
        dimension_numbers=("NWC", "IOW", "NWC"),
        feature_group_count=groups,
    )
    return y[0, : len(x) * stride] + (weights["conv.bias"] if bias else 0)


def residual_block(weights: Weights, x: jax.Array) -> jax.Array:
    return x + conv(section(weights, "block.3"), elu(conv(section(weights, "block.1"), elu(x))))


def transformer(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    for k in range(config["num_hidden_layers"]):
        layer = section(weights, f"layers.{k}")
        y = layer_norm(config, section(layer, "input_layernorm"), x)
        y = self_attention(config, section(layer, "self_attn"), y, config["sliding_window"])
        x = x + y * layer["self_attn_layer_scale.scale"]
        y = layer_norm(config, section(layer, "post_attention_layernorm"), x)
        y = jax.nn.gelu(y @ layer["mlp.fc1.weight"].T, approximate=False) @ layer["mlp.fc2.weight"].T
        x = x + y * layer["mlp_layer_scale.scale"]
    return x


def layer_norm(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    scale = lax.rsqrt(x.var(-1, keepdims=True) + config["norm_eps"])
    return (x - x.mean(-1, keepdims=True)) * scale * weights["weight"] + weights["bias"]


def quantisers(config: Config, weights: Weights, count: int) -> list[tuple[jax.Array, list[jax.Array], jax.Array]]:
    """The first `count` codebooks, split into semantic and acoustic, each between its input and output projection."""

    def codebook(layer: Weights) -> jax.Array:
        return layer["codebook.embed_sum"] / jnp.maximum(layer["codebook.cluster_usage"], 1e-5)[:, None]

    def quantiser(kind: str, depth: int) -> tuple[jax.Array, list[jax.Array], jax.Array]:
        own = section(weights, f"quantizer.{kind}_residual_vector_quantizer")
        codebooks = [codebook(section(own, f"layers.{k}")) for k in range(depth)]
        return own["input_proj.weight"][..., 0].T, codebooks, own["output_proj.weight"][..., 0].T

    semantic = min(count, config["num_semantic_quantizers"])
    return [quantiser(kind, depth) for kind, depth in [("semantic", semantic), ("acoustic", count - semantic)] if depth]


def quantise(config: Config, weights: Weights, latents: jax.Array) -> jax.Array:
    """Residual vector quantisation: each codebook describes what the ones before it left over."""
    codes = []
    for projection, codebooks, _ in quantisers(config, weights, config["num_quantizers"]):
        residual = latents @ projection
        for codebook in codebooks:
            # The squared distance, less the residual's own square, which is the same for every entry.
            codes.append(jnp.argmin((codebook**2).sum(-1) - 2 * (residual @ codebook.T), axis=-1))
            residual = residual - codebook[codes[-1]]
    return jnp.stack(codes, axis=-1)


def dequantise(config: Config, weights: Weights, codes: jax.Array) -> jax.Array:
    columns = iter(codes.T)
    return sum(
        sum(codebook[next(columns)] for codebook in codebooks) @ projection
        for _, codebooks, projection in quantisers(config, weights, codes.shape[1])
    )

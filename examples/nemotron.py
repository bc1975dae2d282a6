"""The encoder of Nemotron's streaming speech recogniser, as one function of the whole 16 kHz waveform.

Log-mel features are subsampled by strided convolutions, and go through FastConformer layers whose attention sees its
own chunk of frames and a few earlier chunks. Tensors and settings have the names that `transformers` gives them.
"""

import dataclasses
import math

import checkpoint
import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Weights, section
from jax import lax

import pulsejax

RATE, HOP, WINDOW, FFT_SIZE = 16_000, 160, 400, 512
PREEMPHASIS = 0.97
SUPPORTED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
SUPPORTED_FRONT_END = {
    "sampling_rate": RATE,
    "hop_length": HOP,
    "win_length": WINDOW,
    "n_fft": FFT_SIZE,
    "preemphasis": PREEMPHASIS,
    "mel_filters_dtype": "float32",
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are the full-size encoder."""

    num_mel_bins: int = 80
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    conv_kernel_size: int = 9
    sliding_window: int = 71  # a frame and its left context
    default_num_lookahead_tokens: int = 13
    scale_input: bool = True
    attention_bias: bool = True
    convolution_bias: bool = True

    @property
    def halvings(self) -> int:
        return int(math.log2(self.subsampling_factor))

    @property
    def chunk(self) -> int:
        """Encoder frames that see each other."""
        return self.default_num_lookahead_tokens + 1

    @property
    def pulse(self) -> int:
        """Samples in one chunk."""
        return self.chunk * self.subsampling_factor * HOP


def encode(weights: Weights, wave: jax.Array, config: Config) -> jax.Array:
    """[samples] to [frames, hidden_size]."""
    x = subsample(section(weights, "subsampling"), log_mel(wave, config.num_mel_bins), config)
    if config.scale_input:
        x = x * math.sqrt(config.hidden_size)
    chunks = jnp.arange(len(x)) // config.chunk
    chunks_back = chunks[:, None] - chunks
    visible = (chunks_back >= 0) & (chunks_back <= (config.sliding_window - 1) // config.chunk)
    positions = relative_positions(len(x), config.hidden_size)
    for index in range(config.num_hidden_layers):
        x = conformer_layer(section(weights, f"layers.{index}"), x, positions, visible)
    return x


def log_mel(wave: jax.Array, bins: int) -> jax.Array:
    """One frame for each whole hop, centred on the hop's first sample."""
    emphasised = jnp.concatenate([wave[:1], wave[1:] - PREEMPHASIS * wave[:-1]])
    frames = jnp.pad(emphasised, WINDOW // 2)[HOP * jnp.arange(len(wave) // HOP)[:, None] + jnp.arange(WINDOW)]
    spectrum = jnp.fft.rfft(frames * np.hanning(WINDOW).astype(np.float32), FFT_SIZE)
    return jnp.log((spectrum.real**2 + spectrum.imag**2) @ mel_filters(bins) + 2.0**-24)


def mel_filters(bins: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel) and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, bins + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, np.exp(growth * (mels - 15)))
    hertz = np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    triangles = [np.interp(hertz, corners[k : k + 3], [0, 2 / (corners[k + 2] - corners[k]), 0]) for k in range(bins)]
    return np.stack(triangles, 1).astype(np.float32)


def subsample(weights: Weights, mel: jax.Array, config: Config) -> jax.Array:
    def halve(name: str, x: jax.Array) -> jax.Array:
        kernel, layout = weights[f"{name}.weight"], ("NHWC", "OIHW", "NHWC")
        x = lax.conv_general_dilated(
            x, kernel, (2, 2), [(2, 1), (2, 1)], dimension_numbers=layout, feature_group_count=x.shape[-1]
        )
        return x + weights[f"{name}.bias"]

    x = jax.nn.relu(halve("conv_in", mel[None, :, :, None]))
    for index in range(config.halvings - 1):
        x = halve(f"layers.{index}.depthwise_conv", x)
        x = jax.nn.relu(linear(weights, f"layers.{index}.pointwise_conv", x))
    return linear(weights, "linear", x[0].swapaxes(1, 2).reshape(x.shape[1], -1))


def relative_positions(length: int, width: int) -> jax.Array:
    """Sinusoids of every distance from a query back to a key, from `length - 1` down to `1 - length`."""
    angles = jnp.arange(length - 1, -length, -1)[:, None] * 10_000.0 ** (-jnp.arange(0, width, 2) / width)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(-1, width)


def conformer_layer(weights: Weights, x: jax.Array, positions: jax.Array, visible: jax.Array) -> jax.Array:
    x = x + 0.5 * feed_forward(section(weights, "feed_forward1"), layer_norm(weights, "norm_feed_forward1", x))
    x = x + attention(section(weights, "self_attn"), layer_norm(weights, "norm_self_att", x), positions, visible)
    x = x + convolution(section(weights, "conv"), layer_norm(weights, "norm_conv", x))
    x = x + 0.5 * feed_forward(section(weights, "feed_forward2"), layer_norm(weights, "norm_feed_forward2", x))
    return layer_norm(weights, "norm_out", x)


def attention(weights: Weights, x: jax.Array, positions: jax.Array, visible: jax.Array) -> jax.Array:
    heads, size = weights["bias_u"].shape
    q, k, v = (linear(weights, name, x).reshape(-1, heads, size) for name in ("q_proj", "k_proj", "v_proj"))
    distances = linear(weights, "relative_k_proj", positions).reshape(-1, heads, size)
    by_content = jnp.einsum("qhd,khd->hqk", q + weights["bias_u"], k)
    by_distance = jnp.einsum("qhd,rhd->hqr", q + weights["bias_v"], distances)
    scores = jnp.where(visible, (by_content + skew(by_distance)) / math.sqrt(size), -jnp.inf)
    return linear(weights, "o_proj", jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape))


def skew(scores: jax.Array) -> jax.Array:
    """Transformer-XL's shift: [heads, queries, distances] to [heads, queries, keys]."""
    heads, length, distances = scores.shape
    padded = jnp.pad(scores, ((0, 0), (0, 0), (1, 0)))
    return padded.reshape(heads, distances + 1, length)[:, 1:].reshape(scores.shape)[:, :, :length]


def convolution(weights: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.glu(linear(weights, "pointwise_conv1", x))
    kernel, layout = weights["depthwise_conv.weight"], ("NWC", "OIW", "NWC")
    x = lax.conv_general_dilated(
        x[None], kernel, (1,), [(kernel.shape[-1] - 1, 0)], dimension_numbers=layout, feature_group_count=len(kernel)
    )
    x = x[0] + weights.get("depthwise_conv.bias", 0)
    return linear(weights, "pointwise_conv2", jax.nn.silu(layer_norm(weights, "norm", x)))


def feed_forward(weights: Weights, x: jax.Array) -> jax.Array:
    return linear(weights, "linear2", jax.nn.silu(linear(weights, "linear1", x)))


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """A dense layer, or a convolution of kernel size 1."""
    matrix = weights[f"{name}.weight"]
    return jnp.inner(x, matrix.reshape(matrix.shape[:2])) + weights.get(f"{name}.bias", 0)


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def bind(weights: Weights, config: Config) -> pulsejax.Model:
    """The encoder, ready to stream a waveform one chunk at a time."""
    pulsed = pulsejax.pulsify(encode, config.pulse, in_axes=(None, 0))
    return pulsed.bind(weights, np.zeros(config.pulse, np.float32), config=config)


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that `encode` reads."""
    found: dict[str, tuple[int, ...]] = {}

    def add(name: str, *shape: int, bias: bool = True) -> None:
        found[f"{name}.weight"] = shape
        if bias:
            found[f"{name}.bias"] = shape[:1]

    width, channels, heads = config.hidden_size, config.subsampling_conv_channels, config.num_attention_heads
    add("subsampling.conv_in", channels, 1, 3, 3)
    bins = config.num_mel_bins // 2 + 1
    for index in range(config.halvings - 1):
        add(f"subsampling.layers.{index}.depthwise_conv", channels, 1, 3, 3)
        add(f"subsampling.layers.{index}.pointwise_conv", channels, channels, 1, 1)
        bins = bins // 2 + 1
    add("subsampling.linear", width, channels * bins)
    for layer in (f"layers.{index}" for index in range(config.num_hidden_layers)):
        for name in ("norm_feed_forward1", "norm_self_att", "norm_conv", "conv.norm", "norm_feed_forward2", "norm_out"):
            add(f"{layer}.{name}", width)
        for name in ("feed_forward1", "feed_forward2"):
            add(f"{layer}.{name}.linear1", config.intermediate_size, width, bias=config.attention_bias)
            add(f"{layer}.{name}.linear2", width, config.intermediate_size, bias=config.attention_bias)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            add(f"{layer}.self_attn.{name}", width, width, bias=config.attention_bias)
        add(f"{layer}.self_attn.relative_k_proj", width, width, bias=False)
        found[f"{layer}.self_attn.bias_u"] = found[f"{layer}.self_attn.bias_v"] = (heads, width // heads)
        add(f"{layer}.conv.pointwise_conv1", 2 * width, width, 1, bias=config.convolution_bias)
        add(f"{layer}.conv.depthwise_conv", width, 1, config.conv_kernel_size, bias=config.convolution_bias)
        add(f"{layer}.conv.pointwise_conv2", width, width, 1, bias=config.convolution_bias)
    return found


def random_weights(config: Config, seed: int = 0) -> Weights:
    """Untrained weights that keep the activations near unit scale. No bias is zero."""
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            return values / math.sqrt(math.prod(shape[1:]))
        return 0.1 * values + name.endswith(".weight")  # a norm's scale is near 1

    return {name: jax.device_put(draw(name, shape)) for name, shape in shapes(config).items()}


def load(source: checkpoint.Source) -> tuple[Weights, Config]:
    """The encoder of a `nemotron_asr_streaming` checkpoint, from a folder or by its name on the hub."""
    settings, tensors = checkpoint.load(source, "nemotron_asr_streaming")
    settings, weights = settings.get("encoder_config") or {}, section(tensors, "encoder")
    checkpoint.require(source, settings, SUPPORTED)
    for file in checkpoint.locate(source, ["*processor_config.json"]).glob("*processor_config.json"):
        processor = checkpoint.read_json(file)
        checkpoint.require(source, processor.get("feature_extractor", processor), SUPPORTED_FRONT_END)
    config = Config(**{field.name: settings.get(field.name, field.default) for field in dataclasses.fields(Config)})
    for name, shape in shapes(config).items():
        if name not in weights or weights[name].shape != shape:
            raise checkpoint.CheckpointError(f"{source} does not fit its config: no encoder.{name} of shape {shape}.")
    return weights, config

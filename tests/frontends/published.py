"""Models of `transformers`, unmodified, in small configurations."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from torch_parts import noise, stirred, torch

transformers = pytest.importorskip("transformers")


class Case(NamedTuple):
    module: Any
    x: np.ndarray
    pulse: int
    axis: int
    rest: tuple = ()
    options: dict = {}  # noqa: RUF012


def build(kind, **settings):
    torch.manual_seed(0)
    return stirred(kind(kind.config_class(**settings)))


def tokens(*shape):
    return np.random.default_rng(0).integers(0, 16, shape)


SEANET = {"upsampling_ratios": [3, 2], "num_filters": 4, "hidden_size": 8, "codebook_size": 16}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
LANGUAGE = {**LAYERS, "hidden_size": 16, "vocab_size": 16, "num_key_value_heads": 1, "use_cache": False}


def mimi():
    quantiser = {"num_quantizers": 3, "codebook_dim": 6, "vector_quantization_hidden_dimension": 6}
    attention = {**LAYERS, "num_key_value_heads": 2, "sliding_window": 5}
    return build(transformers.MimiModel, **SEANET, **quantiser, **attention, sampling_rate=1200, upsample_groups=4)


def encodec():
    return build(transformers.EncodecModel, **SEANET, sampling_rate=1200, target_bandwidths=[2.4])


def dac_decoder():
    model = build(transformers.DacModel, downsampling_ratios=[2, 3], encoder_hidden_size=2, decoder_hidden_size=16)
    return Case(model.decoder, noise(1, 8, 71), 2, 2)


def hifi_gan():
    sizes = {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4], "upsample_initial_channel": 16}
    blocks = {"resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[1, 3], [1, 3]]}
    return Case(build(transformers.SpeechT5HifiGan, model_in_dim=6, **sizes, **blocks), noise(41, 6), 2, 0)


def wav2vec2_features():
    convolutions = {"conv_dim": [8] * 7, "conv_bias": True, "feat_extract_norm": "layer"}
    model = build(transformers.Wav2Vec2Model, hidden_size=16, **LAYERS, **convolutions)
    return Case(model.feature_extractor, noise(1, 3001), 320, 1)


def nemotron_encoder():
    sizes = {"num_mel_bins": 12, "subsampling_conv_channels": 4, "hidden_size": 16, "conv_kernel_size": 3}
    model = build(
        transformers.NemotronAsrStreamingEncoder, **sizes, **LAYERS, sliding_window=7, default_num_lookahead_tokens=2
    )
    return Case(model, noise(1, 173, 12), 24, 1)


def language_model(kind, max_length=None, **settings):
    return Case(build(kind, **settings), tokens(1, 37), 4, 1, options={"max_length": max_length})


CASES = {
    "mimi_encode": lambda: Case(mimi().encode, noise(1, 1, 203), 12, 2),
    "mimi_decode": lambda: Case(mimi().decode, tokens(1, 3, 23), 1, 2),
    "encodec_encode": lambda: Case(encodec().encode, noise(1, 1, 203), 6, 2),
    "encodec_decode": lambda: Case(encodec().decode, tokens(1, 1, 3, 23), 1, 3, ([None],)),
    "dac_decoder": dac_decoder,
    "hifi_gan": hifi_gan,
    "wav2vec2_features": wav2vec2_features,
    "nemotron_encoder": nemotron_encoder,
    "llama": lambda: language_model(transformers.LlamaForCausalLM, 64, **LANGUAGE),
    "mistral": lambda: language_model(transformers.MistralForCausalLM, **LANGUAGE, sliding_window=6),
    "gpt2": lambda: language_model(
        transformers.GPT2LMHeadModel, 64, n_layer=2, n_head=2, n_embd=16, vocab_size=16, n_positions=64, use_cache=False
    ),
}

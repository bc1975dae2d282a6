import dataclasses
import json

import checkpoint
import jax
import nemotron
import numpy as np
import pytest
import synthetic
from checks import assert_streams
from safetensors.numpy import save_file

TINY = nemotron.Config(
    num_mel_bins=12,
    subsampling_conv_channels=4,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    conv_kernel_size=3,
    sliding_window=7,
    default_num_lookahead_tokens=2,
)


def speech(length):
    return synthetic.voice(length, nemotron.RATE) + synthetic.noise(length, 0.01)


def save(folder, weights, **settings):
    encoder = dataclasses.asdict(TINY) | settings
    (folder / "config.json").write_text(json.dumps({"model_type": "nemotron_asr_streaming", "encoder_config": encoder}))
    save_file({f"encoder.{name}": np.asarray(x) for name, x in weights.items()}, folder / "model.safetensors")


def test_streams_from_the_waveform_without_delay():
    weights = nemotron.random_weights(TINY)
    encode = lambda wave: nemotron.encode(weights, wave, TINY)
    model = assert_streams(encode, speech(20_000), pulse=TINY.pulse, lengths=[777, 5 * TINY.pulse + 3839])
    assert (model.out_pulse, model.delay, model.max_length) == (TINY.chunk, 0, None)
    assert "diag_gather" in str(model.explain())


def test_skew_picks_each_keys_distance():
    distances = np.broadcast_to(np.arange(4, -5, -1), (2, 5, 9))
    np.testing.assert_array_equal(nemotron.skew(distances)[1], np.arange(5)[:, None] - np.arange(5))


def test_full_depth_binds():
    narrow = nemotron.Config(subsampling_conv_channels=4, hidden_size=16, intermediate_size=16)
    model = nemotron.bind(nemotron.random_weights(narrow), narrow)
    assert (narrow.num_hidden_layers, narrow.pulse) == (24, 112 * nemotron.HOP)
    assert (model.out_pulse, model.delay) == (14, 0)


def test_loads_a_folder(tmp_path):
    weights = nemotron.random_weights(TINY)
    save(tmp_path, weights)
    loaded, config = nemotron.load(tmp_path)
    assert config == TINY
    jax.tree.map(np.testing.assert_array_equal, loaded, weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, "no encoder.layers.2"),
        ({"intermediate_size": 32}, r"linear1.weight of shape \(32, 16\)"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
    ],
)
def test_refuses_a_checkpoint_that_does_not_fit(tmp_path, settings, message):
    save(tmp_path, nemotron.random_weights(TINY), **settings)
    with pytest.raises(checkpoint.CheckpointError, match=message):
        nemotron.load(tmp_path)


def test_refuses_another_front_end(tmp_path):
    save(tmp_path, nemotron.random_weights(TINY))
    (tmp_path / "processor_config.json").write_text(json.dumps({"feature_extractor": {"hop_length": 80}}))
    with pytest.raises(checkpoint.CheckpointError, match="hop_length=80"):
        nemotron.load(tmp_path)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "variant",
    [{}, {"num_mel_bins": 128, "scale_input": False, "attention_bias": False, "convolution_bias": False}],
    ids=["default", "no_scale_or_bias"],
)
def test_matches_a_randomly_initialised_reference(tmp_path, variant):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    settings = transformers.NemotronAsrStreamingConfig(
        encoder_config={**sizes, "subsampling_conv_channels": 16, **variant}, decoder_hidden_size=8
    )
    reference = transformers.NemotronAsrStreamingForRNNT(settings).eval()
    with torch.no_grad():
        # The stock initialisation has zero biases, and attention too flat to show a wrong position.
        for parameter in reference.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    front_end = transformers.NemotronAsrStreamingFeatureExtractor(settings.encoder_config.num_mel_bins)
    reference.save_pretrained(tmp_path)
    front_end.save_pretrained(tmp_path)

    weights, config = nemotron.load(tmp_path)
    model = nemotron.bind(weights, config)
    assert config.pulse == 112 * nemotron.HOP
    for length in (1_000, config.pulse + 1, 3 * config.pulse - 1, 8 * config.pulse + 7_777):
        wave, stream = speech(length), model.stream()
        found = np.concatenate([*map(stream.push, np.array_split(wave, 11)), stream.close()])
        with torch.no_grad():
            output = reference.encoder(**front_end(wave, sampling_rate=nemotron.RATE, return_tensors="pt"))
        expected = output.last_hidden_state[output.attention_mask.bool()].numpy()
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * expected.std(), strict=True)
    assert "diag_gather" in str(model.explain())

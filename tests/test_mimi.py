"""Set PULSEJAX_RECORDING to an audio file to compare on its first 30 s, and pass -s to see the figures."""

import os
from functools import partial

import audio
import codec
import jax
import mimi
import numpy as np
import pytest
import synthetic
from checkpoint import CheckpointError
from checkpoints import attention_shapes, random_weights, run_within_memory_bound, save
from checks import assert_streams

TINY = {
    "model_type": "mimi",
    "sampling_rate": 1200,
    "upsampling_ratios": [3, 2],
    "num_filters": 4,
    "kernel_size": 5,
    "hidden_size": 8,
    "upsample_groups": 4,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "sliding_window": 5,
    "rope_theta": 100.0,
    "norm_eps": 1e-5,
    "num_quantizers": 3,
    "num_semantic_quantizers": 1,
    "codebook_size": 16,
    "codebook_dim": 6,
    "vector_quantization_hidden_dimension": 6,
}


def tiny_weights():
    shapes = {"downsample.conv.weight": (8, 8, 4), "upsample.conv.weight": (8, 2, 4)}

    def conv(name, *shape, transposed=False):
        shapes.update({f"{name}.conv.weight": shape, f"{name}.conv.bias": (shape[1 if transposed else 0],)})

    for name, shape in {"0": (4, 1, 5), "3": (8, 4, 4), "6": (16, 8, 6), "8": (8, 16, 3)}.items():
        conv(f"encoder.layers.{name}", *shape)
    for name, shape in {"0": (16, 8, 5), "2": (16, 8, 6), "5": (8, 4, 4), "8": (1, 4, 3)}.items():
        conv(f"decoder.layers.{name}", *shape, transposed=name in "25")
    for side, k, width in [("encoder", 1, 4), ("encoder", 4, 8), ("decoder", 3, 8), ("decoder", 6, 4)]:
        conv(f"{side}.layers.{k}.block.1", width // 2, width, 3)
        conv(f"{side}.layers.{k}.block.3", width, width // 2, 1)
    for layer in ["encoder_transformer.layers.0", "decoder_transformer.layers.0"]:
        shapes |= attention_shapes(layer, 8, 8)
        shapes |= {f"{layer}.mlp.fc1.weight": (12, 8), f"{layer}.mlp.fc2.weight": (8, 12)}
        shapes |= {f"{layer}.{a}_layernorm.{b}": (8,) for a in ["input", "post_attention"] for b in ["weight", "bias"]}
        shapes |= {f"{layer}.{name}_layer_scale.scale": (8,) for name in ["self_attn", "mlp"]}
    for kind, depth in [("semantic", 1), ("acoustic", 2)]:
        name = f"quantizer.{kind}_residual_vector_quantizer"
        shapes |= {f"{name}.input_proj.weight": (6, 8, 1), f"{name}.output_proj.weight": (8, 6, 1)}
        for k in range(depth):
            book = f"{name}.layers.{k}.codebook"
            shapes |= {f"{book}.embed_sum": (16, 6), f"{book}.cluster_usage": (16,), f"{book}.initialized": (1,)}
    return random_weights(shapes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mimi"), TINY, tiny_weights())


def test_encoder_streams_with_a_partial_last_frame(folder):
    config, weights = mimi.load(folder)
    both = lambda x: (mimi.encode(config, weights, x), mimi.analyse(config, weights, x))
    samples = synthetic.noise(200, 3)
    model = assert_streams(both, samples, pulse=12, lengths=[1, 127, 132])
    assert (model.out_pulse, model.delay, model.min_length) == ((1, 1), (0, 0), 1)
    assert all(len(set(column)) > 1 for column in np.asarray(jax.jit(both)(samples)[0]).T)


def test_decoder_streams(folder):
    codes = np.random.default_rng(0).integers(16, size=(11, 3))
    model = assert_streams(partial(mimi.decode, *mimi.load(folder)), codes, pulse=1, lengths=[1, 11])
    assert (model.out_pulse, model.delay) == (12, 0)


def test_codec_resamples_and_writes_the_offline_result(tmp_path, capsys):
    source, target = tmp_path / "in.wav", tmp_path / "out.wav"
    audio.write(source, synthetic.noise(250, 0.3), 2400)
    weights = tiny_weights()
    weights["decoder.layers.8.conv.weight"] /= 20  # or the file would clip
    codec.main([str(source), str(target), "--model", str(save(tmp_path, TINY, weights)), "--codebooks", "1"])
    assert "11 frames of codes at 400 bit/s" in capsys.readouterr().out
    offline = jax.jit(lambda x: mimi.decode(TINY, weights, mimi.encode(TINY, weights, x)[:, :1]))
    found, rate = audio.read(target)
    assert rate == 1200
    np.testing.assert_allclose(found, offline(audio.read(source, rate)[0])[:125], rtol=0, atol=2**-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "holds no samples"), (["--codebooks", "4"], "from 1 to 3, not 4"), (["--model", "./absent/"], "no folder")],
)
def test_codec_refuses_bad_input(folder, tmp_path, options, message):
    audio.write(tmp_path / "empty.wav", np.zeros(0), 1200)
    with pytest.raises(SystemExit, match=message):
        codec.main([str(tmp_path / "empty.wav"), str(tmp_path / "out.wav"), "--model", str(folder), *options])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "not 'mimi'"),
        ({"pad_mode": "reflect"}, "pad_mode='reflect', but only 'constant'"),
        ({"num_hidden_layers": 2}, "does not fit this model: it lacks"),
        ({"upsample_groups": 8}, "does not fit this model"),
    ],
)
def test_refuses_a_checkpoint_that_does_not_fit(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        mimi.load(save(tmp_path, TINY | settings, tiny_weights()))


def tie_margins(config, weights, latents, found, expected):
    """For each residual chain that parts ways: the relative gap between the distances to its two choices."""
    margins, first = [], 0
    for projection, codebooks, _ in mimi.quantisers(config, weights, found.shape[1]):
        residual, agreed = np.float64(latents) @ np.float64(projection), np.ones(len(found), bool)
        for k, codebook in enumerate(map(np.float64, codebooks), first):
            ours, theirs = (np.linalg.norm(residual - codebook[codes[:, k]], axis=1) for codes in (found, expected))
            margins += list(abs(ours / theirs - 1)[agreed & (found[:, k] != expected[:, k])])
            agreed &= found[:, k] == expected[:, k]
            residual -= codebook[expected[:, k]]
        first += len(codebooks)
    return margins


def compare_with_transformers(source, samples):
    import torch
    import transformers

    config, weights = mimi.load(source)
    assert len(samples) > config["sliding_window"] * mimi.frame_size(config) / mimi.LATENT_STRIDE
    pulses = codec.round_trip(codec.bind_encoder(config, weights), codec.bind_decoder(config, weights), [samples])
    codes, decoded = map(np.concatenate, zip(*pulses))
    reference, batch = transformers.MimiModel.from_pretrained(source), torch.tensor(samples)[None, None]
    with torch.no_grad():
        latents = reference.encoder(batch).latents
        reference_codes = reference.quantizer.encode(latents)[:, 0].T.numpy()
        reference_audio = reference.decode(torch.tensor(codes.T).long()[None]).audio_values[0, 0].numpy()
    offline_codes = np.asarray(jax.jit(partial(mimi.encode, config))(weights, samples))
    for name, expected in [("offline JAX", offline_codes), ("transformers", reference_codes)]:
        assert codes.shape == expected.shape
        margins = tie_margins(config, weights, latents[0].T.numpy(), codes, expected)
        print(f"{(codes != expected).sum()} of {codes.size} codes differ from {name}, after near-ties of {margins}")
        assert max(margins, default=0) < 1e-4
        assert (codes != expected).mean() < 0.005
    error = np.abs(decoded - reference_audio[: len(samples)]).max()
    print(f"largest error of the decoded audio: {error:.1e}, at a peak of {np.abs(decoded).max():.2f}")
    assert error < 1e-4


@pytest.mark.pretrained
def test_tiny_checkpoint_matches_transformers(folder):
    compare_with_transformers(folder, synthetic.noise(499, 3))


@pytest.mark.pretrained
def test_pretrained_matches_transformers():
    rate, length = 24_000, 14 * 24_000 + 777
    if recording := os.environ.get("PULSEJAX_RECORDING"):
        samples = audio.read(recording, rate)[0][: 30 * rate]
    else:
        samples = synthetic.voice(length, rate) + synthetic.noise(length, 0.003)
    compare_with_transformers(mimi.PRETRAINED, samples)


@pytest.mark.pretrained
def test_pretrained_codec_keeps_the_signal_in_bounded_memory(tmp_path):
    audio.write(tmp_path / "in.wav", synthetic.voice(32_100, 16_000), 16_000)
    run_within_memory_bound("codec", [tmp_path / "in.wav", tmp_path / "out.wav"], mimi.load()[1])
    decoded, rate = audio.read(tmp_path / "out.wav")
    assert np.corrcoef(decoded, audio.read(tmp_path / "in.wav", rate)[0])[0, 1] > 0.9

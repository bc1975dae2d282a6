import os

import audio
import jax
import numpy as np
import pytest
import silero
import soundfile
import synthetic
import vad
from checks import assert_streams
from safetensors.numpy import save_file


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    scale = lambda shape: 1.5 / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1
    return {name: rng.normal(0, scale(shape), shape).astype(np.float32) for name, shape in silero.SHAPES.items()}


def frames_of(pattern, threshold=0.5):
    """Segments, in frames, of a pattern in which # is speech, + is doubtful and . is silence."""
    found = vad.segments(({"#": 0.9, "+": 0.4, ".": 0.1}[mark] for mark in pattern), threshold)
    return [(round(start / vad.FRAME_SECONDS), round(end / vad.FRAME_SECONDS)) for start, end in found]


def test_streams_without_delay(weights):
    wave, lengths = synthetic.noise(3000, 0.5), [1, 1024, 2817]
    model = assert_streams(silero.speech_probability, weights, wave, pulse=512, in_axes=(None, 0), lengths=lengths)
    assert (model.delay, model.out_pulse) == (0, 1)
    assert [model.out_length(n) for n in lengths] == [1, 2, 6]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", []),
        ("..########....", [(2, 10)]),
        ("..########", [(2, 10)]),
        ("..#######....", []),
        ("####...####....", [(0, 11)]),
        ("########....########", [(0, 8), (12, 20)]),
        ("+++##++++++++....", [(3, 13)]),
    ],
)
def test_segments(pattern, expected):
    assert frames_of(pattern) == expected


def test_threshold_decides_what_starts_speech():
    assert frames_of("+" * 9) == []
    assert frames_of("+" * 9, threshold=0.3) == [(0, 9)]


def test_a_segment_is_reported_before_the_rest_is_read():
    frames = iter([0.9] * 10 + [0.0] * 100)
    next(vad.segments(frames))
    assert len(list(frames)) == 96


@pytest.mark.parametrize(
    ("length", "expected"),
    [(22_050, "0.00 s to 0.50 s 0.50 s of speech in 0.50 s"), (0, "0.00 s of speech in 0.00 s")],
)
def test_command_line_on_stereo_at_another_rate(tmp_path, capsys, weights, length, expected):
    save_file(weights | {"final_conv.bias": np.float32([20])}, tmp_path / "always.safetensors")
    soundfile.write(tmp_path / "in.wav", synthetic.noise((length, 2), 0.1), 44_100, "PCM_24")
    vad.main([str(tmp_path / "in.wav"), "--weights", str(tmp_path / "always.safetensors")])
    assert capsys.readouterr().out.split() == expected.split()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("some notes"), "not a safetensors file"),
        (lambda path: save_file({"other": np.zeros(3)}, path), "not the Silero VAD"),
    ],
)
def test_bad_weights_get_one_line(tmp_path, make, message):
    make(tmp_path / "weights")
    with pytest.raises(SystemExit, match=rf"^.*{message}.*$"):
        silero.load(tmp_path / "weights")


@pytest.mark.pretrained
def test_matches_sileros_onnx_model():
    """Set PULSEJAX_RECORDING to compare on a recording of speech instead of the synthetic voice."""
    import onnxruntime

    if recording := os.environ.get("PULSEJAX_RECORDING"):
        wave, _ = audio.read(recording, silero.RATE)
    else:
        wave = synthetic.voice(100_001, silero.RATE) + synthetic.noise(100_001, 0.003)
    reference = onnxruntime.InferenceSession(silero.package_file("silero_vad.onnx"))
    padded, state, expected = np.pad(wave, (64, 512)), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(wave), 512):
        inputs = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16_000)}
        probability, state = reference.run(None, inputs)
        expected.append(probability.item())
    assert min(expected) < 0.1 < 0.9 < max(expected)

    weights = silero.load()
    np.testing.assert_allclose(list(vad.probabilities(silero.bind(weights), [wave])), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(jax.jit(silero.speech_probability)(weights, wave), expected, rtol=0, atol=1e-4)

import re
import sys
import types

import denoise
import jax
import microphone
import numpy as np
import pytest
import soundfile
import synthetic
from checks import assert_streams

offline = jax.jit(denoise.denoise_channels, static_argnames="rate")


def noisy_voice(length, rate, channels=1):
    clean = np.stack([synthetic.voice(length, rate, seed) for seed in range(channels)], 1)
    return clean + synthetic.noise(clean.shape, 0.05), clean


def figures(pattern, capsys):
    return [float(x) for x in re.search(pattern, capsys.readouterr().out).groups()]


def test_streams_with_four_pieces_of_delay():
    noisy, _ = noisy_voice(6001, 8000)
    model = assert_streams(lambda x: denoise.denoise(x, 80), noisy[:, 0], pulse=80, lengths=[1, 81, 6001])
    assert model.delay == 4 * 80


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_reduces_noise_and_keeps_the_voice(rate):
    noisy, clean = noisy_voice(3 * rate, rate)
    cleaned, pause = np.asarray(offline(noisy, rate)), slice(int(2.1 * rate), int(2.4 * rate))
    assert denoise.decibels(clean, cleaned - clean) > denoise.decibels(clean, noisy - clean) + 5
    assert denoise.decibels(noisy[pause], cleaned[pause]) > 12


@pytest.mark.parametrize("earlier_level", [0, 0.01])
def test_follows_noise_that_grows(earlier_level):
    noise = np.concatenate([synthetic.noise((4000, 1), earlier_level, seed=1), synthetic.noise((20_000, 1), 0.05)])
    assert denoise.decibels(noise[-4000:], np.asarray(offline(noise, 8000))[-4000:]) > 10


def test_passes_sound_unchanged_where_the_gain_is_one(monkeypatch):
    monkeypatch.setattr(denoise, "LEAST_GAIN", 1.0)
    wave = synthetic.noise(333, 0.3)
    np.testing.assert_allclose(jax.jit(lambda x: denoise.denoise(x, 10))(wave), wave, atol=1e-6)


def test_runs_without_arguments(capsys):
    denoise.main([])
    difference, before, after = figures(r"offline: (\S+)\nsignal to noise: (\S+) dB before, (\S+) dB", capsys)
    assert difference < 1e-5
    assert after > before + 6


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "length"),
    [("in.flac", "PCM_24", 22_050, 2, 15_001), ("in.wav", "FLOAT", 48_000, 1, 3)],
)
def test_file_cleaned_in_place_keeps_its_rate_channels_length_and_format(
    tmp_path, name, subtype, rate, channels, length
):
    noisy, _ = noisy_voice(length, rate, channels)
    soundfile.write(tmp_path / name, noisy, rate, subtype)
    denoise.main([str(tmp_path / name), str(tmp_path / name)])
    cleaned, out_rate = soundfile.read(tmp_path / name, always_2d=True)
    assert (out_rate, cleaned.shape, soundfile.info(tmp_path / name).subtype) == (rate, noisy.shape, subtype)
    np.testing.assert_allclose(cleaned[:, -1:], offline(noisy[:, -1:], rate), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("some notes"), "not an audio file"),
        (lambda path: path.touch(), "not an audio file"),
        (lambda path: path.mkdir(), "not an audio file"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "holds no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 8000, "FLOAT"), "NaN"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, make, message):
    make(tmp_path / "in.wav")
    with pytest.raises(SystemExit, match=rf"^.*in\.wav.*{message}.*$"):
        denoise.main([str(tmp_path / "in.wav")])


def test_microphone_stand_in_plays_the_offline_result_late(tmp_path):
    noisy, _ = noisy_voice(6001, 8000, channels=2)
    soundfile.write(tmp_path / "in.wav", noisy, 8000, "FLOAT")
    microphone.main([str(tmp_path / "in.wav"), str(tmp_path / "out.wav")])
    played, _ = soundfile.read(tmp_path / "out.wav")
    expected = offline(np.pad(noisy, ((0, 400), (0, 0))), 8000)[: len(noisy)]
    np.testing.assert_allclose(played, np.pad(expected, ((320, 0), (0, 0))), atol=1e-4)


def test_callback_never_compiles_or_keeps_the_devices_buffer(caplog):
    noisy, _ = noisy_voice(6000, 8000)
    callback, buffer, played = microphone.Callback(8000, 1), np.empty((80, 1), np.float32), np.empty_like(noisy)
    with jax.log_compiles():
        for start in range(0, len(noisy), 80):
            buffer[:] = noisy[start : start + 80]
            callback(buffer, played[start : start + 80], 80, None, start == 160)
    assert "Compiling" not in caplog.text
    assert (callback.blocks, callback.dropouts) == (75, 1)
    np.testing.assert_allclose(played[320:], offline(noisy, 8000)[:-320], atol=1e-5)


def test_microphone_without_a_device_names_the_stand_in(monkeypatch):
    def no_device(*args, **kwargs):
        raise LookupError("no default device")

    monkeypatch.setitem(sys.modules, "sounddevice", types.SimpleNamespace(Stream=no_device, PortAudioError=LookupError))
    with pytest.raises(SystemExit, match=r"no default device\. Give a recording"):
        microphone.main(["--rate", "8000"])

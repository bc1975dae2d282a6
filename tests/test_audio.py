"""The examples' audio files: read in blocks, and replaced whole or not at all."""

import os
import sys
import threading

import audio
import numpy as np
import pytest
import soundfile


def tone(rate, seconds=1):
    return np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate) / 2


def copy(source, target):
    with audio.reading(source) as recording:
        with audio.writing(target, recording.rate, recording.channels, recording.subtype) as append:
            for block in recording.blocks():
                append(block)


def test_reading_mixes_down_and_resamples(tmp_path):
    soundfile.write(tmp_path / "in.flac", tone(44_100)[:, None] * [0.2, 0.6], 44_100, "PCM_24")
    samples, rate = audio.read(tmp_path / "in.flac", 16_000)
    assert (rate, samples.dtype) == (16_000, np.float32)
    np.testing.assert_allclose(samples[200:-200], 0.4 * tone(16_000)[200:-200], atol=1e-4)


@pytest.mark.parametrize(("name", "subtype"), [("a.mp3", None), ("a.ogg", "OPUS"), ("a.wav", "GSM610")])
def test_blocks_equal_one_whole_read(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, tone(8000, 5), 8000, subtype)
    np.testing.assert_allclose(audio.read(tmp_path / name)[0], soundfile.read(tmp_path / name)[0], atol=1e-6)


def test_flac_of_unknown_length_or_with_a_trailing_tag(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(8000), 8000)
    data = path.read_bytes()
    # An encoder that writes to a pipe leaves the count of samples at zero.
    for changed in (data[:22] + bytes(4) + data[26:], data + b"TAG" + bytes(125)):
        path.write_bytes(changed)
        np.testing.assert_allclose(audio.read(path)[0], tone(8000), atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_a_pipe_and_a_latin_1_name(tmp_path):
    audio.write(latin := tmp_path / os.fsdecode(b"caf\xe9.wav"), tone(8000), 8000)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[latin.read_bytes()], daemon=True).start()
    for path in (pipe, latin):
        np.testing.assert_allclose(audio.read(path)[0], tone(8000), atol=1e-4)


@pytest.mark.parametrize(
    ("source", "subtype", "target", "kept"),
    [
        ("a.wav", "FLOAT", "a.wav", "FLOAT"),
        ("a.wav", "ULAW", "b.AIF", "ULAW"),
        ("a.wav", "FLOAT", "b.flac", "PCM_24"),
        ("a.mp3", None, "b.wav", "PCM_16"),
        ("a.ogg", "OPUS", "b.ogg", "OPUS"),
        ("a.wav", "PCM_16", "b.opus", "OPUS"),
    ],
)
def test_the_sample_format_is_kept_where_the_container_allows(tmp_path, source, subtype, target, kept):
    soundfile.write(tmp_path / source, tone(8000), 8000, subtype)
    before, _ = audio.read(tmp_path / source)
    copy(tmp_path / source, tmp_path / target)
    assert soundfile.info(tmp_path / target).subtype == kept
    error = audio.read(tmp_path / target)[0] - before
    assert np.sqrt(np.mean(error**2)) < (0.04 if kept == "OPUS" else 1e-4)  # Opus is lossy


def test_only_integer_formats_clip_and_they_say_so(tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", [0.5, 3, -2], 8000, "FLOAT")
    for name, expected, warning in [("b.wav", [0.5, 3, -2], ""), ("b.flac", [0.5, 1, -1], "2 samples were clipped")]:
        copy(tmp_path / "a.wav", tmp_path / name)
        np.testing.assert_allclose(audio.read(tmp_path / name)[0], expected, atol=1e-6)
        assert capsys.readouterr().err.partition(": ")[2].startswith(warning)


def test_a_long_ogg(tmp_path):
    audio.write(tmp_path / "a.ogg", tone(48_000, 60), 48_000)
    assert soundfile.info(tmp_path / "a.ogg").duration == 60


def test_an_earlier_file_survives_a_failure_and_keeps_its_permissions_and_links(tmp_path):
    audio.write(path := tmp_path / "a.mp3", tone(8000), 8000)
    path.chmod(0o640)
    (link := tmp_path / "link.mp3").symlink_to(path)
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=r"cannot write .*96000 Hz"):
        audio.write(path, tone(8000), 96_000)
    with pytest.raises(KeyboardInterrupt), audio.writing(path, 8000, 1) as append:
        append(tone(8000, 2))
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    audio.write(link, tone(16_000), 16_000)
    assert (audio.read(path)[1], path.stat().st_mode & 0o777) == (16_000, 0o640)
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.parametrize(
    ("name", "message"), [("out.txt", "extension"), ("absent/out.wav", "no such folder"), ("folder.wav", "plain file")]
)
def test_bad_output_gets_one_line(tmp_path, name, message):
    (tmp_path / "folder.wav").mkdir()
    with pytest.raises(SystemExit, match=message):
        audio.write(tmp_path / name, np.zeros(4), 8000)

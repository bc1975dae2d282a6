import tracemalloc

import audio
import jax
import numpy as np
import pytest
import soundfile
import synthetic
import train


@pytest.fixture(scope="module")
def recording():
    clean = synthetic.voice(8000 + 4 * train.PULSE, train.RATE)[8000:]
    return clean + synthetic.noise(len(clean), 0.05), clean


def test_segments_continue_the_offline_run(recording):
    params, loss = train.initial_params(), jax.jit(train.segment_loss)
    errors = jax.jit(train.frame_errors)(params, *recording)
    first, progress = loss(params, train.start(params), *(x[: 2 * train.PULSE] for x in recording))
    second, _ = loss(params, progress, *(x[2 * train.PULSE :] for x in recording))
    np.testing.assert_allclose([first, second], [errors[:19].mean(), errors[19:39].mean()], rtol=1e-5)


def test_gradient_of_the_first_segment_is_the_offline_one(recording):
    params = train.initial_params()
    found, _ = jax.jit(jax.grad(train.segment_loss, has_aux=True))(params, train.start(params), *recording)
    expected = jax.jit(jax.grad(lambda params: train.frame_errors(params, *recording)[:-1].mean()))(params)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=0, atol=1e-4 * np.abs(gradient).max(), err_msg=name)


def test_learns_and_holds_no_more_arrays_as_it_goes():
    losses, held = [], []
    for _, loss in train.train(train.initial_params(), train.synthetic_segments(30)):
        losses.append(loss)
        held.append(sum(x.nbytes for x in jax.live_arrays()))
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) / 2
    assert held[-1] <= held[5]


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_blocks_are_the_recording_without_holding_it(tmp_path, rate):
    soundfile.write(tmp_path / "in.wav", synthetic.noise((20 * rate + 7, 2), 0.1), rate)
    whole, _ = audio.read(tmp_path / "in.wav", train.RATE)
    blocks = list(audio.read_blocks(tmp_path / "in.wav", train.RATE, 1000))
    np.testing.assert_allclose(blocks, whole[:320_000].reshape(-1, 1000), atol=1e-6)

    tracemalloc.start()
    for _ in audio.read_blocks(tmp_path / "in.wav", train.RATE, 1000):
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < whole.nbytes / 5


def test_command_line_saves_what_it_learned(tmp_path, capsys):
    soundfile.write(tmp_path / "in.flac", synthetic.voice(50_000, 22_050), 22_050)
    train.main([str(tmp_path / "in.flac"), "--save", str(tmp_path / "params.npz")])
    assert capsys.readouterr().out.split()[:3] == ["2", "s", "loss"]
    with np.load(tmp_path / "params.npz") as saved:
        for name, initial in train.initial_params().items():
            assert 0 < np.abs(saved[name] - initial).max() < 3 * train.LEARNING_RATE


def test_a_recording_shorter_than_a_segment_gets_one_line(tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros(100), 8000)
    with pytest.raises(SystemExit, match="shorter than one segment"):
        train.main([str(tmp_path / "in.wav")])

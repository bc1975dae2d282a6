import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pulsejax import PulsifyError, Reason, compress, pulsify
from pulsejax.testing import assert_streams

X = np.random.default_rng(0).normal(size=(37, 2, 3)).astype(np.float32)


def decode(logits):
    best = logits.argmax(1)
    return compress((best != 0) & (best != jnp.pad(best, (1, 0))[:-1]), best)


def peaks(x):
    """The mask looks ahead, and the frames do not."""
    level = jnp.pad(x.real.astype(np.float32).sum((1, 2)), 1)
    return compress((level[1:-1] > level[:-2]) & (level[1:-1] > level[2:]), x)


def test_greedy_ctc_decoding_gives_each_token_with_the_pulse_that_holds_it():
    model = pulsify(decode, 4).bind(X[:, 0])
    stream, logits = model.stream(), np.eye(3)[[0, 1, 1, 0, 1, 2, 2, 0, 0, 2]]
    pieces = [stream.push(logits[:4]), stream.push(logits[4:]), stream.close()]
    assert [piece.tolist() for piece in pieces] == [[1], [1, 2], [2]]
    assert (pieces[0].dtype, model.delay, model.explain().state_bytes) == (np.int32, 0, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool, np.complex64])
def test_frames_of_any_shape_and_dtype_wait_for_their_mask(dtype):
    x = (X > 0 if dtype is bool else 3 * X).astype(dtype)
    assert assert_streams(peaks, x, pulse=4, lengths=[1, 6, 37]).delay == 1


def test_a_frame_that_is_left_out_may_hold_anything():
    x = np.where(X[:, :1, :1] > 0, X, np.nan)
    pulsed, wanted = pulsify(lambda x: compress(~jnp.isnan(x[:, 0, 0]), x), 4), X[X[:, 0, 0] > 0]
    np.testing.assert_array_equal(pulsed(x), wanted)
    frames, count = jax.jit(pulsed)(x)
    np.testing.assert_array_equal(frames, np.pad(wanted, [(0, len(x) - len(wanted)), (0, 0), (0, 0)]))
    assert count == len(wanted)


def test_a_mask_must_run_along_time():
    with pytest.raises(PulsifyError, match="one boolean for each frame"):
        pulsify(lambda x: compress(x[:, 0] > 0, x)).bind(X)
    with pytest.raises(PulsifyError, match="axis 0, which must be time") as refusal:
        pulsify(lambda x: compress(x[0, 0] > 0, x[0, 1])).bind(X)
    assert refusal.value.reason is Reason.FUTURE

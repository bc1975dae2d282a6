"""Gathers, scatters and event lists, spelled as people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from wild.parts import noise, tokens, weight

import pulsejax


def test_flanger_with_a_fractional_delay_line():
    def flanger(x, control):
        delay = jnp.clip(3 + 2 * control, 0, 6)
        whole = jnp.floor(delay).astype(jnp.int32)
        t = jnp.arange(len(x))
        near, far = x[jnp.maximum(t - whole, 0)], x[jnp.maximum(t - whole - 1, 0)]
        return x + near + (delay - whole) * (far - near)

    assert assert_streams(flanger, noise(30), noise(30, seed=1), lengths=[1, 29]).delay == 0


def test_deformable_tap_chosen_by_argmax():
    def deform(x):
        offset = jnp.argmax(x @ weight(3, 5), axis=-1) - 2
        index = jnp.clip(jnp.arange(len(x)) + offset, 0, len(x) - 1)
        return jnp.take_along_axis(x, index[:, None], axis=0)

    assert assert_streams(deform, noise(30, 3), lengths=[1, 29]).delay == 2


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_spliced_context_out_of_bounds(mode):
    def splice(x):
        index = jnp.arange(len(x))[:, None] + jnp.array([0, 1, 3])
        return jnp.take(x, index, axis=0, mode=mode, fill_value=0.5 if mode == "fill" else None).reshape(len(x), -1)

    assert assert_streams(splice, noise(30, 2), lengths=[2, 29]).delay == 3


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_echo_scattered_out_of_bounds(mode):
    def echo(x):
        return x.at[jnp.arange(len(x)) + 3].add(0.5 * x, mode=mode)

    assert_streams(echo, noise(30), lengths=[2, 29])


def test_pitch_histogram_per_frame():
    def chroma(x):
        bins = jnp.digitize(x, jnp.array([-1.0, 0.0, 1.0]))
        counts = jax.vmap(lambda b: jnp.bincount(b, length=4))(bins)
        return counts, jnp.zeros((len(x), 4)).at[jnp.arange(len(x))[:, None], bins].add(x)

    assert assert_streams(chroma, noise(20, 6), lengths=[1, 19]).delay == (0, 0)


def test_next_token_log_probabilities():
    def score(ids):
        logits = jax.nn.log_softmax(weight(7, 7)[ids[:, :-1]])
        return logits[jnp.arange(2)[:, None], jnp.arange(ids.shape[1] - 1), ids[:, 1:]]

    assert assert_streams(score, tokens(7, 2, 20), in_axes=1, lengths=[2, 19]).delay == 1


def test_hashed_ngram_embedding():
    def embed(ids):
        shifted = [jnp.pad(ids, (k, 0), constant_values=1)[: len(ids)].astype(jnp.uint32) for k in range(3)]
        hashed = (shifted[0] * np.uint32(2654435761)) ^ (shifted[1] << 7) ^ (shifted[2] * 40503)
        return hashed, jnp.take(weight(13, 2), hashed % 13, axis=0)

    assert assert_streams(embed, tokens(999, 20), lengths=[1, 19]).delay == (0, 0)


def test_codebook_delay_pattern():
    def stagger(codes):
        out = jnp.full((3, codes.shape[1] + 2), -1)
        for k in range(3):
            out = lax.dynamic_update_slice(out, codes[k : k + 1], (k, k))
        return out

    assert assert_streams(stagger, tokens(9, 3, 20), in_axes=1, lengths=[1, 19]).delay == 0


def test_segment_sum_pooling():
    def pool(x):
        return jax.ops.segment_sum(x, jnp.arange(len(x)) // 4, num_segments=-(-len(x) // 4))

    assert assert_streams(pool, noise(30, 2), lengths=[1, 29]).delay == 0


def test_interleaved_channels():
    def interleave(x):
        return jnp.empty(2 * len(x)).at[0::2].set(x[:, 0]).at[1::2].set(x[:, 1])

    assert assert_streams(interleave, noise(20, 2), lengths=[1, 19]).delay == 0


def test_peak_picking_events():
    def peaks(x):
        flux = jnp.maximum(jnp.diff(x, axis=0, prepend=x[:1]), 0).sum(-1)
        largest = lax.reduce_window(flux, -jnp.inf, lax.max, (5,), (1,), "SAME")
        return pulsejax.nonzero((flux == largest) & (flux > 0.5))

    assert_streams(peaks, noise(40, 3), lengths=[2, 37])


def test_greedy_ctc_events_with_labels():
    def decode(logits):
        best = logits.argmax(-1)
        emits = (best != 0) & (best != jnp.concatenate([jnp.array([-1]), best[:-1]]))
        return {"labels": best, "hits": pulsejax.nonzero(jax.nn.one_hot(best, 3) * emits[:, None])}

    assert_streams(decode, noise(40, 3), lengths=[1, 37])

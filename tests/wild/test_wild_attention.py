"""Attention, with masks and positions spelled as people write them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from checks import assert_streams
from wild.parts import attend, noise, qkv, tokens, weight

import pulsejax


def test_numpy_band_mask():
    def layer(x):
        ones = np.ones((len(x), len(x)), bool)
        return attend(x, np.tril(ones, 1) & np.triu(ones, -4))

    assert assert_streams(layer, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 1


def test_wenet_chunk_mask_filled_in_a_loop():
    def layer(x):
        mask = np.zeros((len(x), len(x)), bool)
        for i in range(len(x)):
            mask[i, max((i // 4 - 1) * 4, 0) : (i // 4 + 1) * 4] = True
        return attend(x, mask)

    assert assert_streams(layer, noise(30, 4), pulse=4, lengths=[3, 27]).delay == 0


def test_swin_shifted_chunk_grid():
    def layers(x):
        i, j = jnp.indices((len(x), len(x)))
        x = x + attend(x, i // 4 == j // 4)
        return x + attend(x, (i + 2) // 4 == (j + 2) // 4)

    assert assert_streams(layers, noise(30, 4), pulse=4, lengths=[3, 27]).delay == 2


def test_equinox_rope_in_multihead_attention():
    mha = eqx.nn.MultiheadAttention(2, 8, use_query_bias=True, use_value_bias=True, key=jax.random.key(0))
    rope = jax.vmap(eqx.nn.RotaryPositionalEmbedding(4), in_axes=1, out_axes=1)

    def layer(x):
        mask = jnp.tri(len(x), dtype=bool) & ~jnp.tri(len(x), k=-6, dtype=bool)
        return mha(x, x, x, mask, process_heads=lambda q, k, v: (rope(q), rope(k), v))

    assert assert_streams(layer, noise(30, 8), pulse=3, lengths=[1, 26]).delay == 0


def test_prefix_tokens_seen_by_a_window():
    def layer(x):
        h = jnp.concatenate([weight(3, 4), x])
        i, j = jnp.ogrid[: len(h), : len(h)]
        return attend(h, (j < 3) | ((j <= i) & (j > i - 5)))[3:]

    assert assert_streams(layer, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 0


def test_learned_memory_keys_concatenated():
    def layer(x):
        q, k, v = qkv(x)
        k, v = jnp.concatenate([weight(2, 4), k]), jnp.concatenate([weight(2, 4, seed=1), v])
        lag = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        mask = jnp.pad((lag >= 0) & (lag < 5), ((0, 0), (2, 0)), constant_values=True)
        return jax.nn.softmax(jnp.where(mask, q @ k.T, -jnp.inf)) @ v

    assert assert_streams(layer, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 0


def test_sink_logit_appended_as_a_column():
    def layer(x):
        q, k, v = qkv(x)
        blocked = jnp.full((len(x), len(x)), -jnp.inf)
        scores = q @ k.T + jnp.triu(blocked, 1) + jnp.tril(blocked, -5)
        scores = jnp.concatenate([scores, jnp.full((len(x), 1), 0.5)], axis=-1)
        return jax.nn.softmax(scores)[:, :-1] @ v

    assert assert_streams(layer, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 0


def test_nano_gpt_with_a_stored_triangle():
    triangle = jnp.tril(jnp.ones((40, 40)))

    def gpt(ids):
        time = ids.shape[0]
        x = weight(11, 4)[ids] + weight(40, 4)[jnp.arange(time)]
        x = x + attend(x, triangle[:time, :time] != 0, fill=jnp.finfo(jnp.float32).min)
        return x @ weight(11, 4).T

    assert assert_streams(gpt, tokens(11, 40), pulse=1, max_length=40, lengths=[1, 40]).delay == 0


def test_flax_decoder_with_token_padding():
    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, ids):
            mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(jnp.ones_like(ids), ids > 0))
            x = nn.Embed(5, 4)(ids)
            return nn.MultiHeadDotProductAttention(2, bias_init=nn.initializers.ones)(nn.LayerNorm()(x), mask=mask)

    ids = tokens(5, 2, 24)
    ids[:, 0] = 1
    params = Decoder().init(jax.random.key(0), ids)
    assert_streams(Decoder().apply, params, ids, in_axes=(None, 1), pulse=4, max_length=32, lengths=[1, 23])


def test_padding_mask_applied_again_after_softmax():
    def layer(x, valid):
        q, k, v = qkv(x)
        lag = jnp.subtract.outer(jnp.arange(len(x)), jnp.arange(len(x)))
        mask = (abs(lag) <= 1) & valid[None, :]
        return jnp.where(mask, jax.nn.softmax(jnp.where(mask, q @ k.T, -1e4)), 0.0) @ v

    assert assert_streams(layer, noise(30, 4), noise(30) > 0.3, pulse=4, lengths=[1, 27]).delay == 1


def test_transformer_xl_by_diag_gather():
    def layer(x):
        time = len(x)
        distance = jnp.arange(time - 1, -time, -1)
        table = jnp.sin(distance[:, None] * weight(4)) @ weight(4, 4)
        bias = pulsejax.diag_gather(x @ table.T, time - 1, time)
        chunk = jnp.arange(time) // 4
        back = chunk[:, None] - chunk[None, :]
        return attend(x, (back >= 0) & (back <= 2), bias)

    assert assert_streams(layer, noise(30, 4), lengths=[3, 27]).delay == 0


def test_retention_with_a_truncated_decay():
    def retention(x):
        q, k, v = qkv(x)
        lag = jnp.arange(len(x), dtype=jnp.float32)[:, None] - jnp.arange(len(x), dtype=jnp.float32)
        decay = jnp.where((lag >= 0) & (lag < 6), 0.8**lag, 0.0)
        return (q @ k.T * decay) @ v

    assert assert_streams(retention, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 0


def test_cross_attention_between_rates():
    def layer(fast, slow):
        i, j = jnp.arange(len(fast))[:, None] // 2, jnp.arange(len(slow))[None, :]
        bias = (1.0 - ((j <= i) & (j >= i - 2)).astype(jnp.float32)) * -10000.0
        return jax.nn.softmax(fast @ slow.T + bias) @ slow

    assert assert_streams(layer, noise(30, 4), noise(15, 4), pulse=(4, 2), lengths=[2, 26]).delay == 0


def test_cross_attention_to_a_fixed_prompt():
    def layer(x, prompt):
        heads = lambda h: h.reshape(len(h), 2, 2)
        return jax.nn.dot_product_attention(heads(x), heads(prompt), heads(prompt)).reshape(x.shape)

    assert assert_streams(layer, noise(30, 4), noise(5, 4), in_axes=(0, None), lengths=[5, 27]).delay == 0


def test_gemma_layers_scanned_with_soft_capping():
    def stack(x):
        position = jnp.arange(x.shape[0])
        mask = (position[:, None] >= position) & (position[:, None] - 3 < position)

        def layer(h, w):
            scores = 5 * jnp.tanh((h @ w) @ h.T / 5)
            return h + jax.nn.softmax(jnp.where(mask, scores, -2.3819763e38)) @ h, None

        return jax.lax.scan(layer, x, weight(2, 4, 4))[0]

    assert assert_streams(stack, noise(30, 4), pulse=4, lengths=[1, 27]).delay == 0


def test_one_query_at_a_time_under_vmap():
    def layer(x):
        q, k, v = qkv(x)

        def row(t, query):
            lag = t - jnp.arange(len(x))
            scores = jnp.where((lag >= 0) & (lag <= 8) & (lag % 2 == 0), k @ query, -jnp.inf)
            return jnp.exp(scores - jax.nn.logsumexp(scores)) @ v

        return jax.vmap(row)(jnp.arange(len(x)), q)

    assert assert_streams(layer, noise(30, 4), pulse=3, lengths=[1, 26]).delay == 0


def test_packed_documents_in_a_window():
    def layer(x, starts):
        document = jnp.cumsum(starts)
        window = sum(jnp.eye(len(x), k=-k) for k in range(4)) > 0
        return attend(x, window & (document[:, None] == document[None, :]))

    assert assert_streams(layer, noise(30, 4), noise(30) > 0.8, pulse=4, lengths=[1, 27]).delay == 0


def test_heads_folded_into_the_batch():
    def layer(x):
        batch, time, _ = x.shape
        q, k, v = (h.reshape(batch, time, 2, 2).swapaxes(1, 2).reshape(-1, time, 2) for h in qkv(x))
        lag = jnp.arange(time)[:, None] - jnp.arange(time)
        scores = (q @ k.mT).reshape(batch, 2, time, time) - jnp.array([0.5, 0.25])[:, None, None] * lag
        weights = jax.nn.softmax(scores.at[:, :].add(jnp.where((lag < 0) | (lag > 4), -1e30, 0)))
        return (weights.reshape(-1, time, time) @ v).reshape(batch, 2, time, 2).swapaxes(1, 2).reshape(x.shape)

    assert assert_streams(layer, noise(2, 30, 4), in_axes=1, pulse=4, lengths=[1, 27]).delay == 0

"""The report's figures, against values derived by hand and against the Jacobian of the offline function."""

import html
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pulsejax
from pulsejax import PulsifyError, pulsify

WIDTH = 3
FRAME_BYTES = 4 * WIDTH


def normal(*shape):
    return 0.4 * np.random.default_rng(shape).standard_normal(shape, np.float32)


def conv(x, taps, padding, stride=1, dilation=1, upsample=1):
    kernel, layout = normal(taps, WIDTH, WIDTH), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], kernel, (stride,), [padding], (upsample,), (dilation,), layout)[0]


def attend(x, sees):
    i, j = jnp.arange(len(x))[:, None], jnp.arange(len(x))
    scores = x @ jnp.tanh(x).T
    weights = jax.nn.softmax(jnp.where(sees(i, j), scores, -1e9))
    return weights @ jnp.sin(x)


def window(i, j):
    return (i - j <= 4) & (j - i <= 1)


def chunks(i, j):
    return (i // 4 - j // 4 >= 0) & (i // 4 - j // 4 <= 1)


def rnn(x):
    def cell(state, frame):
        state = state + 0.1 * jnp.tanh(normal(WIDTH, WIDTH) @ state + frame)
        return state, state

    return lax.scan(cell, jnp.zeros(WIDTH), x)[1]


def overlap_add(x):
    index = 2 * jnp.arange(len(x))[:, None] + jnp.arange(5)
    return jnp.zeros((2 * len(x) + 3, WIDTH)).at[index].add(x[:, None] * normal(5, 1))


def explain(fn, pulse=4, sample_rate=None, **options):
    return pulsify(fn, pulse, **options).bind(normal(24, WIDTH)).explain(sample_rate)


def line(report, code):
    (found,) = [cost for cost in report.lines if code in cost.place.code]
    return found


def jacobian_pattern(fn, length):
    jacobian = np.asarray(jax.jit(jax.jacfwd(fn))(normal(length, WIDTH)))
    return (jacobian != 0).reshape(len(jacobian), -1, length, WIDTH).any((1, 3))


# name: the function, its options, and its look-ahead and receptive field
MODELS = {
    "pointwise": (jnp.tanh, {}, 0, 1),
    "causal": (lambda x: conv(x, 3, (2, 0)), {}, 0, 3),
    "valid": (lambda x: conv(x, 4, (0, 0)), {}, 3, 4),
    "dilated stack": (lambda x: conv(conv(x, 2, (3, 0), dilation=3), 3, (4, 4), dilation=4), {}, 4, 12),
    "strided": (lambda x: conv(conv(x, 4, (1, 1), stride=2), 3, (1, 1)), {}, 3, 8),
    "down and up": (lambda x: jnp.repeat(conv(x, 2, (0, 0), stride=2), 2, 0), {}, 1, 2),
    "transposed": (lambda x: conv(x, 4, (2, 2), upsample=2), {}, 1, 2),
    "overlap-add": (overlap_add, {}, 0, 3),
    "shifts cancel": (lambda x: jnp.sin(jnp.pad(x, ((2, 0), (0, 0))))[2:], {}, 0, 1),
    "branches": (lambda x: conv(x, 2, (0, 1)) + conv(jnp.sin(x), 3, (6, -4)), {}, 1, 8),
    "window twice": (lambda x: attend(x + attend(x, window), window), {}, 2, 11),
    "chunks twice": (lambda x: attend(x + attend(x, chunks), chunks), {}, 3, 12),
    "every other key": (lambda x: attend(x, lambda i, j: (i >= j) & (i - j < 7) & ((i - j) % 2 == 0)), {}, 0, 7),
    "sinks": (lambda x: attend(x, lambda i, j: (j <= i) & ((j < 2) | (i - j < 3))), {}, 0, None),
    "cache": (lambda x: attend(x, lambda i, j: j <= i), {"max_length": 64}, 0, None),
    "recurrence": (lambda x: rnn(conv(x, 3, (1, 1))), {}, 1, None),
    "first frame": (lambda x: jnp.sin(x) - x[:1], {}, 0, None),
    "edge padding": (lambda x: conv(jnp.pad(x, ((1, 1), (0, 0)), "edge"), 3, (0, 0)), {}, 1, 3),
    "reflect padding": (lambda x: conv(jnp.pad(x, ((2, 2), (0, 0)), "reflect"), 5, (0, 0)), {}, 2, 5),
}


@pytest.mark.parametrize("name", MODELS)
def test_figures_match_the_jacobian_and_the_model(name):
    fn, options, look_ahead, receptive_field = MODELS[name]
    model = pulsify(fn, 4, **options).bind(normal(24, WIDTH))
    report, truth = model.explain(), jacobian_pattern(fn, 39)
    (out,) = report.outputs
    np.testing.assert_array_equal(report.dependence(39), truth)
    assert (out.look_ahead, out.receptive_field) == (look_ahead, receptive_field)

    rows = np.arange(4 * out.rate, 8 * out.rate)
    first, last = truth[rows].argmax(1), 38 - truth[rows, ::-1].argmax(1)
    assert look_ahead == max((last + 1 - np.ceil((rows + 1) * 4 / out.rate)).max(), 0)
    assert (last - first + 1).max() == receptive_field if receptive_field else not first.any()

    assert (out.rate, out.delay) == (model.out_pulse, model.delay)
    assert sum(hop.added for hop in out.path) == out.latency == model.delay * 4 / out.rate
    assert report.state_bytes == sum(x.nbytes for x in jax.tree.leaves(model.init().buffers))
    assert (report.min_length, report.max_length) == (model.min_length, model.max_length)


def test_a_mask_from_data_counts_every_key_that_it_may_allow():
    def gated(x):
        return attend(x, lambda i, j: window(i, j) & ((x[:, 0] > 0) | (i == j)))

    i, j = np.indices((13, 13))
    np.testing.assert_array_equal(explain(gated).dependence(13), window(i, j))


def test_an_index_from_data_counts_every_frame_that_it_may_pick():
    def vibrato(x):
        return x[jnp.maximum(jnp.arange(len(x)) - jnp.clip(x[:, 0].astype(int), 0, 3), 0)]

    report, (i, j) = explain(vibrato), np.indices((13, 13))
    np.testing.assert_array_equal(report.dependence(13), (j <= i) & (i - j <= 3))
    assert report.outputs[0].receptive_field == 4


def encoder(x):
    wide = jnp.convolve(x, normal(5), "same")
    pooled = lax.reduce_window(wide, 0.0, lax.add, (2,), (2,), "VALID")
    ahead = pooled[3:]
    squashed = jnp.tanh(ahead)
    return squashed + pooled[:-3]


def test_delay_state_and_work_go_to_the_lines_that_cause_them():
    report = pulsify(encoder, 8).bind(normal(64)).explain(sample_rate=2000)
    (out,) = report.outputs
    assert [(hop.place.code.split()[0], hop.added, hop.total) for hop in out.path] == [("wide", 2, 2), ("ahead", 6, 8)]
    assert (out.rate, out.delay, out.latency, report.milliseconds(out.latency)) == (4, 4, 8, 4)
    costs = [(cost.place.code.split()[0], cost.delay, cost.state_bytes, cost.flops) for cost in report.lines]
    assert costs == [
        ("wide", 2, 4 * 4, 2 * 5 * 8),
        ("pooled", 0, 0, 8),
        ("ahead", 6, 0, 0),
        ("squashed", 0, 0, 4),
        ("return", 0, 3 * 4, 4),
    ]
    assert {(cost.place.file, cost.place.function) for cost in report.lines} == {(__file__, "encoder")}
    assert f"test_explain.py:{encoder.__code__.co_firstlineno + 1}" in str(report)
    assert "4 (4 ms)" in str(report)


def test_a_shared_buffer_goes_to_the_line_that_reads_furthest_back():
    def taps(x):
        near = x[3:-1]
        far = x[:-4]
        return jnp.sin(x[4:]) * near * far

    assert [(cost.place.code, cost.state_bytes) for cost in explain(taps).lines if cost.state_bytes] == [
        ("far = x[:-4]", 4 * FRAME_BYTES)
    ]


def test_overlapping_frames_are_kept_for_the_line_that_cuts_them():
    def framed(x):
        frames = x[4 * jnp.arange((len(x) - 2) // 4)[:, None] + jnp.arange(6)]
        return lax.conv(frames, normal(2, 6, 2), [1], "VALID")

    report = explain(framed)
    assert line(report, "frames =").state_bytes == report.state_bytes == 4 * FRAME_BYTES
    assert line(report, "frames =").delay == 4


def test_the_path_follows_the_branch_that_is_waited_for():
    def branches(x):
        late = jnp.sin(x[5:])
        soon = jnp.cos(x[2:])
        return jnp.pad(late, ((5, 0), (0, 0)))[:-2] * soon

    report = explain(branches)
    assert [(hop.place.code, hop.added) for hop in report.outputs[0].path] == [("soon = jnp.cos(x[2:])", 2)]
    assert line(report, "late =").delay == 5


def test_attention_keeps_keys_and_values_and_computes_one_tile():
    report = explain(lambda x: attend(x, window))
    queries, keys = 4, 4 + 4 + 1
    assert [(note.kind, note.detail, note.count) for note in report.notes] == [
        ("attention", f"a tile of {queries} queries by {keys} keys", 1)
    ]
    products = 2 * queries * keys * WIDTH + queries * WIDTH
    assert line(report, "scores =").flops == line(report, "return weights").flops == products
    assert line(report, "scores =").state_bytes == (5 + 1) * FRAME_BYTES  # keys, and a query that waits for its key
    assert line(report, "return weights").state_bytes == 5 * FRAME_BYTES
    assert [(hop.operation, hop.added) for hop in report.outputs[0].path] == [("attention", 1)]


def test_sinks_and_caches_are_noted():
    sinks, cache = (explain(MODELS[name][0], **MODELS[name][1]) for name in ("sinks", "cache"))
    assert "a tile of 4 queries by 2 + 6 keys" in str(sinks)
    assert "reads from the first 64 frames" in str(cache)
    assert cache.state_bytes == 2 * 64 * FRAME_BYTES


def test_the_skew_trick_is_reported_and_its_table_costs_nothing_per_step():
    def relative(x):
        length = len(x)
        table = jnp.sin(jnp.arange(length - 1, -length, -1)[:, None] * normal(WIDTH)) @ normal(WIDTH, WIDTH)
        padded = jnp.pad(x @ table.T, ((0, 0), (1, 0)))
        scores = padded.reshape(2 * length, length)[1:].reshape(length, 2 * length - 1)[:, :length]
        return jnp.where(chunks(*jnp.indices((length, length))), scores, 0) @ x

    report = explain(relative)
    assert ("diag_gather", "skews 4 by 11 to 4 by 8") in [(note.kind, note.detail) for note in report.notes]
    assert report.flops == 2 * 4 * 11 * WIDTH + 2 * 4 * 8 * WIDTH


@pytest.mark.parametrize(
    ("fn", "per_frame"),
    [
        (lambda x: x @ normal(WIDTH, 7) + 1, 2 * WIDTH * 7 + 7),
        (lambda x: conv(x, 5, (4, 0)), 2 * 5 * WIDTH * WIDTH),
        (lambda x: conv(x, 4, (3, 1), upsample=2), 2 * 4 * WIDTH * WIDTH),
        (lambda x: x.T.sum(0), WIDTH),
        (lambda x: jnp.cumsum(x, 0), WIDTH),
        (lambda x: x.T @ x, 2 * WIDTH * WIDTH),
        (jax.nn.relu, WIDTH),
        (rnn, 2 * WIDTH * WIDTH + 4 * WIDTH),
        (lambda x: lax.scan(lambda h, w: (h @ w, None), x, normal(5, WIDTH, WIDTH))[0], 5 * 2 * WIDTH * WIDTH),
        (lambda x: jnp.fft.rfft(x, 16), 2.5 * 16 * 4),
        (lambda x: jnp.concatenate([x[1:], x[:-1]], 1), 0),
    ],
)
def test_flops(fn, per_frame):
    assert explain(fn, pulse=6).flops == 6 * per_frame


def test_several_inputs_and_outputs():
    def vocoder(wave, mel):
        slow = conv(mel, 3, (1, 1))
        return {"mean": wave.mean(0), "slow": slow, "wave": wave * jnp.repeat(slow, 4, 0)}

    report = pulsify(vocoder, (8, 2)).bind(normal(24, WIDTH), normal(6, WIDTH)).explain(4000)
    figures = {
        out.name: (out.rate, out.delay, out.latency, out.look_ahead, out.receptive_field) for out in report.outputs
    }
    assert figures == {"['mean']": (None,) * 5, "['slow']": (2, 1, 4, 4, 12), "['wave']": (8, 4, 4, 7, 12)}
    assert ([port.pulse for port in report.inputs], report.pulse_multiple) == ([8, 2], 4)
    i, j = np.indices((20, 5))
    np.testing.assert_array_equal(report.dependence(20, "['wave']", 1), abs(i // 4 - j) <= 1)
    assert report.dependence(20, "['mean']").tolist() == [[True] * 20]
    assert not report.dependence(20, "['slow']").any()
    assert "at the end" in str(report)
    with pytest.raises(PulsifyError, match=r"cannot have length 21\. Try 24"):
        report.dependence(21)


def test_the_listed_pulses_are_the_ones_that_work():
    def strided(x):
        return conv(conv(x, 2, (0, 0), stride=2), 3, (0, 0), stride=3)

    assert explain(strided, pulse=12).pulse_multiple == 6
    assert explain(strided, pulse=6).outputs[0].rate == 1
    with pytest.raises(PulsifyError, match="multiple of 6"):
        explain(strided, pulse=9)


def test_a_deep_model_prints_on_one_screen():
    def deep(x):
        for _ in range(24):
            x = x + attend(x, window)
            x = x + conv(x, 3, (1, 1))
        return x

    report = explain(deep, sample_rate=100)
    (out,) = report.outputs
    assert (out.delay, out.look_ahead, out.receptive_field, len(out.path)) == (48, 48, 24 * 7 + 1, 48)
    assert line(report, "conv_general_dilated").delay == 24
    assert [note.count for note in report.notes] == [24]
    assert len(str(report).splitlines()) < 30
    assert max(map(len, str(report).splitlines())) <= 120


def test_minor_lines_share_one_row():
    scope = {"jnp": jnp}
    body = "    x = jnp.sin(x)\n" * 40
    exec(compile(f"def long(x):\n{body}    return x[2:]", "long.py", "exec"), scope)
    report = explain(scope["long"])
    assert len(report.lines) == 41
    assert "long.py:42" in str(report).partition("By source line")[2]
    assert str(report).splitlines()[-1].split()[:3] == ["29", "more", str(29 * 4 * WIDTH)]


def test_html_escapes_what_the_user_wrote():
    def marked(x):
        return {"<b>": x[1:] * 2}  # <script>&

    page = explain(marked)._repr_html_()
    assert "<script>" not in page and "'<b>'" not in page
    assert html.escape("# <script>&") in page and html.escape("['<b>']") in page


def test_plain_data():
    report = explain(lambda x: rnn(attend(x, window)), sample_rate=np.float32(50))
    data = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert isinstance(report, pulsejax.Report)
    assert (data["flops"], data["state_bytes"], data["sample_rate"]) == (report.flops, report.state_bytes, 50)
    assert data["outputs"][0]["receptive_field"] is None
    assert data["outputs"][0]["path"][0]["place"]["function"] == "attend"


@pytest.mark.parametrize("sample_rate", [0, -1, float("nan"), float("inf"), "16k"])
def test_bad_sample_rate(sample_rate):
    with pytest.raises(PulsifyError, match="sample_rate must be a positive number"):
        explain(jnp.tanh, sample_rate=sample_rate)


def test_bad_choices():
    report = explain(jnp.tanh)
    with pytest.raises(PulsifyError, match="no output 'logits'"):
        report.dependence(8, output="logits")
    with pytest.raises(PulsifyError, match="no input 1"):
        report.dependence(8, input=1)
    with pytest.raises(PulsifyError, match="length must be an integer from 1"):
        report.dependence(-3)

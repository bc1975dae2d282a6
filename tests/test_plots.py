"""What the pictures show, read back from their axes."""

import subprocess
import sys

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from test_explain import MODELS, WIDTH, attend, chunks, conv, explain, jacobian_pattern, normal, window

from pulsejax import PulsifyError, pulsify


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def picture(ax):
    ax.figure.canvas.draw()
    return np.asarray(ax.images[0].get_array())


def covered(ax, shape):
    """How many of the drawn tiles hold each cell. A highlighted tile is drawn twice."""
    count = np.zeros(shape, int)
    for left, top, right, bottom in {(*p.get_xy()[0], *p.get_xy()[2]) for p in ax.patches if len(p.get_xy())}:
        count[
            max(int(top + 0.5), 0) : max(int(bottom + 0.5), 0), max(int(left + 0.5), 0) : max(int(right + 0.5), 0)
        ] += 1
    return count


def test_dependence_shows_the_jacobian_and_when_frames_come_out():
    fn = MODELS["strided"][0]
    model = pulsify(fn, 4).bind(normal(24, WIDTH))
    ax = model.explain().plot_dependence(length=23)
    np.testing.assert_array_equal(picture(ax), jacobian_pattern(fn, 23))

    stream, arrived = model.stream(), []
    for count, frame in enumerate(normal(23, WIDTH), 1):
        arrived += [count] * len(stream.push(frame[None]))
    arrived += [23] * len(stream.close())
    assert (ax.lines[-1].get_xdata()[::2] + 0.5).tolist() == arrived


def test_the_default_length_shows_the_whole_receptive_field():
    report = explain(lambda x: conv(x, 2, (40, 0), dilation=40))
    assert np.flatnonzero(np.diff(np.flatnonzero(picture(report.plot_dependence())[-1])) == 40).tolist() == [0]


def test_the_default_length_respects_max_length():
    report = explain(MODELS["cache"][0], max_length=10)
    assert picture(report.plot_dependence()).shape == picture(report.plot_mask()).shape == (10, 10)


def test_delay_climbs_to_the_latency():
    ax = explain(lambda x: conv(attend(x, window), 5, (2, 2)), sample_rate=100).plot_delay()
    ax.figure.canvas.draw()
    every, path = ax.lines[:2]
    assert (sorted(set(every.get_ydata())), list(path.get_ydata())) == ([0, 1, 3], [0, 1, 3, 3])
    labels = [text.get_text().partition(" ")[2] for text in ax.get_legend().get_texts()]
    assert labels[2:] == ["conv_general_dilated: +2", "attention: +1"]
    np.testing.assert_allclose(ax.child_axes[0].get_ylim(), 10 * np.array(ax.get_ylim()))


def test_outputs_without_a_time_axis_can_be_drawn():
    report = explain(lambda x: conv(x, 3, (1, 1)).sum(0))
    assert picture(report.plot_dependence(9)).tolist() == [[True] * 9]
    assert report.plot_delay().lines[1].get_ydata()[-1] == 1


@pytest.mark.parametrize("sees", [window, chunks, lambda i, j: (j <= i) & ((j < 2) | (i - j < 3))])
def test_tiles_cover_the_mask(sees):
    ax = explain(lambda x: attend(x, sees)).plot_mask(length=27)
    mask = sees(*np.indices((27, 27)))
    np.testing.assert_array_equal(picture(ax), mask)
    tiles = covered(ax, mask.shape)
    assert tiles[mask].all() and tiles.sum(1).max() <= 9


def test_a_layer_and_axes_can_be_chosen():
    report, (_, ax) = explain(lambda x: attend(attend(x, window), chunks)), pyplot.subplots()
    assert report.plot_mask(layer=1, length=16, ax=ax) is ax
    np.testing.assert_array_equal(picture(ax), chunks(*np.indices((16, 16))))
    with pytest.raises(PulsifyError, match="no layer 2"):
        report.plot_mask(layer=2)


def test_no_attention_has_no_mask():
    with pytest.raises(PulsifyError, match="no attention"):
        explain(jnp.tanh).plot_mask()


def test_only_plots_need_matplotlib():
    script = """
import sys
sys.modules["matplotlib"] = None
import numpy, pulsejax
report = pulsejax.pulsify(lambda x: x[1:], 2).bind(numpy.ones(8)).explain()
print(report)
report.plot_delay()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "look-ahead" in run.stdout
    assert ".[plot]" in run.stderr.splitlines()[-1]

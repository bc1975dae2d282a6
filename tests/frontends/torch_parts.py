"""What the tests of `from_torch` share."""

import jax
import numpy as np
import pytest

from pulsejax import from_torch, pulsify

torch = pytest.importorskip("torch")


class Call(torch.nn.Module):
    """`fn(self, *args)` as a module with these parts, in evaluation mode."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def stirred(module):
    """Stock initialisation has zero biases, unit gains and flat attention, which hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, x in module.state_dict().items():
            if x.is_floating_point() and x.numel() > 1:
                noise = torch.randn(x.shape, generator=generator)
                x += (0.1 if x.ndim == 1 else 0.5 * x[0].numel() ** -0.5) * (noise.abs() if "_var" in name else noise)
    return module.eval()


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def leaves(tree):
    """As NumPy arrays, in the order in which they were returned."""
    if isinstance(tree, (dict, list, tuple)):
        return [y for item in (tree.values() if isinstance(tree, dict) else tree) for y in leaves(item)]
    return [] if tree is None else [tree.numpy(force=True) if torch.is_tensor(tree) else np.asarray(tree)]


def original(module, *args, **kwargs):
    with torch.no_grad():
        return leaves(module(*(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args), **kwargs))


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    for k, (y, wanted) in enumerate(zip(found, expected)):
        assert (y.shape, y.dtype) == (wanted.shape, jax.dtypes.canonicalize_dtype(wanted.dtype)), f"output {k}"
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind in "fc" else 0
        np.testing.assert_allclose(y, wanted, 1e-4 if scale else 0, 3e-5 * scale, err_msg=f"output {k}")


def streamed(model, x, axis):
    """The joined outputs. Summaries must be the last ones."""
    stream = model.stream()
    pieces = [leaves(stream.push(piece)) for piece in np.array_split(x, 5, axis)]
    last, axes = leaves(stream.close()), jax.tree.leaves(model.out_axes)
    return [*(np.concatenate(ys, axis) for axis, *ys in zip(axes, *pieces, last)), *last[len(axes) :]]


def assert_streams_like_torch(module, x, pulse, axis, *rest, max_length=None, length_multiple=1, **kwargs):
    in_axes = (axis, *[None] * len(rest))
    pulsed = pulsify(from_torch(module), pulse, in_axes=in_axes, max_length=max_length, length_multiple=length_multiple)
    model = pulsed.bind(x, *rest, **kwargs)
    assert model.min_length < x.shape[axis]
    assert_same(streamed(model, x, axis), original(module, x, *rest, **kwargs))
    return model

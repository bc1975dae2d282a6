"""What the tests of the models that load from safetensors share."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parents[1] / "examples"


def random_weights(shapes):
    """Matrices keep the scale of their input. Vectors (biases, gains, counts) are far from both 0 and 1."""
    rng = np.random.default_rng(0)
    draw = lambda shape: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) if shape[1:] else rng.uniform(0.1, 0.7, shape)
    return {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}


def attention_shapes(prefix, width, key_width):
    rows = {"q": width, "k": key_width, "v": key_width, "o": width}
    return {f"{prefix}.self_attn.{name}_proj.weight": (size, width) for name, size in rows.items()}


def save(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def run_within_memory_bound(script, arguments, weights):
    """Run an example in a process of its own, which may take 2.5 times the weights plus 1 GB. Returns its output."""
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    # getrusage would count the peak of the parent too.
    program = f"import sys, {script}; {script}.main(); print(open('/proc/self/status').read(), file=sys.stderr)"
    command = [sys.executable, "-c", program, *map(os.fspath, arguments)]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak, size = 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", done.stderr)[1]), sum(x.nbytes for x in weights.values())
    print(f"{script}.py: peak memory {peak / 1e6:.0f} MB, weights {size / 1e6:.0f} MB")
    assert peak < 2.5 * size + 1e9, f"{peak / 1e6:.0f} MB"
    return done.stdout

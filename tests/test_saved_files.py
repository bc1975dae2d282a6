"""Files that earlier releases wrote, in the middle of a stream, resume to the offline result."""

import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from saved_models import CASES, LENGTH, SAVED_AT

from pulsejax import Hits

SAVED = Path(__file__).parent / "saved"


def saved_streams():
    for archive in sorted(SAVED.glob("*.zip")):
        with zipfile.ZipFile(archive) as files:
            yield from ((archive.stem, name[:-4]) for name in files.namelist() if name.endswith(".npz"))


def outputs(tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda y: y is None or isinstance(y, Hits))
    return [np.asarray(y.indices)[: y.count] if isinstance(y, Hits) else y for y in leaves]


@pytest.mark.parametrize(("version", "name"), list(saved_streams()))
def test_a_saved_stream_resumes_to_the_offline_result(version, name, tmp_path):
    case = CASES[name]
    with zipfile.ZipFile(SAVED / f"{version}.zip") as files:
        path, returned = files.extract(f"{name}.npz", tmp_path), json.loads(files.read(f"{name}.json"))
    stream = case.bind().stream(resume=path)
    middles, lasts = outputs(stream.push(*case.cut(SAVED_AT, LENGTH))), outputs(stream.close())
    offline = outputs(jax.jit(case.fn)(*case.weights, *case.data))
    for middle, last, count, whole in zip(middles, lasts, returned, offline, strict=True):
        found, expected = (last, whole) if middle is None else (np.concatenate([middle, last]), whole[count:])
        tolerance = 4e-2 if whole.dtype == jnp.bfloat16 else 2e-5
        assert found.shape == expected.shape
        np.testing.assert_allclose(found.astype(float), np.asarray(expected, float), tolerance, tolerance)

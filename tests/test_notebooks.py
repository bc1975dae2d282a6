"""The notebooks run, and are stored with the pictures that they draw."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))
PRETRAINED = "3_real_audio.ipynb"


def pictures(notebook):
    """How many each cell shows."""
    return [sum("image/png" in out.get("data", {}) for out in cell.get("outputs", ())) for cell in notebook.cells]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.pretrained] * (name == PRETRAINED)) for name in NOTEBOOKS]
)
def test_it_runs_and_draws_the_stored_pictures(name, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(FOLDER / name, as_version=4)
    stored = pictures(notebook)
    nbclient.execute(notebook, cwd=FOLDER, timeout=600)
    assert pictures(notebook) == stored and any(stored)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_is_stored_without_warnings_or_local_paths(name):
    text = (FOLDER / name).read_text(encoding="utf-8")
    assert not re.search(r'"stderr"|"output_type": "error"|[\s"](/\w+){2,}/', text)

"""The package's layers, its rule table, and the code in its manual."""

import ast
import graphlib
import re
import runpy
from pathlib import Path

import jax
import pytest
from jax.extend.core import Primitive, primitives

import pulsejax
from pulsejax._rules import rules
from pulsejax._trace.flatten import INLINED

ROOT = Path(__file__).parent.parent
LAYERS = (
    "_version _cache _errors _compat _functions _events _frontends _index _trace _ir _define _facts _plan _rules "
    "_compile _lower _explain _runtime testing __init__"
).split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "pulsejax").rglob("*.py"):
        layer = path.relative_to(ROOT / "pulsejax").parts[0].removesuffix(".py")
        for name in imports(path):
            if name.startswith("pulsejax."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), f"{path} imports {name}"
            assert layer == "_compat" or not name.startswith(("jax._src", "jaxlib")), f"{path} imports {name}"
            assert layer != "_index" or not name.startswith("jax"), f"{path} imports {name}"


def test_no_modules_import_each_other():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "pulsejax").rglob("*.py")}
    used = {
        module: {part for name in imports(path) for part in (name, name.rpartition(".")[0]) if part in paths}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(used).static_order())) == len(paths)  # a cycle raises


def test_every_public_primitive_has_a_rule_or_a_reasoned_refusal():
    modules = (jax.lax, jax.lax.linalg, primitives)
    found = {p.name for module in modules for p in vars(module).values() if isinstance(p, Primitive)}
    assert len(found) > 150
    assert found - rules().keys() - INLINED.keys() == set()


def test_the_manuals_table_of_primitives_is_current():
    table = runpy.run_path(str(ROOT / "docs" / "list_primitives.py"))["page"]()
    assert (ROOT / "docs" / "primitives.md").read_text() == table


def test_the_reference_covers_the_public_names():
    reference = (ROOT / "docs" / "api.md").read_text()
    classes = (pulsejax.Pulsed, pulsejax.Model, pulsejax.Stream, pulsejax.Pool)
    members = [name for kind in classes for name in vars(kind) if not name.startswith(("_", "tree_"))]
    assert [name for name in (*pulsejax.__all__, *members) if not re.search(rf"[`.]{name}\b", reference)] == []


PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "model.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert "pulsejax" in script.read_text()
    runpy.run_path(str(script))

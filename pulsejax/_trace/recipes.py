"""What the search for a regime found, on disk, so that a second process traces only the lengths that are merged."""

import hashlib
import json
from typing import NamedTuple

import numpy as np

from pulsejax import _cache
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr
from pulsejax._trace.domain import Domain
from pulsejax._trace.graph import Graph, param_leaves


class Recipe(NamedTuple):
    lengths: list[int]
    domain: Domain
    outline: str  # of the graph that merging them gave


def outline(graph: Graph) -> str:
    """A digest of its operations, sizes and numbers."""
    operations = [
        (eqn.name, [(v.shape, v.dtype) for v in eqn.outputs], *param_leaves(tuple(eqn.params.values()), (int, Expr)))
        for eqn in graph.walk()
    ]
    constants = [v.constant for v in graph.constants()]
    numbers = [x for x in constants if isinstance(x, Pattern) or (isinstance(x, np.ndarray) and not x.ndim)]
    return hashlib.sha256(repr((operations, numbers)).encode()).hexdigest()


def recall(key: str) -> Recipe | None:
    if (entry := _cache.read(key)) is None:
        return None
    lengths, modulus, remainders, shortest, longest, digest = json.loads(entry)
    return Recipe(lengths, Domain(modulus, tuple(remainders), shortest, longest), digest)


def remember(key: str, recipe: Recipe) -> None:
    """A limit is not kept: it may come from a machine that was busy, or short of memory."""
    lengths, d, digest = recipe
    if d.limit is None:
        _cache.write(key, json.dumps([lengths, d.modulus, d.remainders, d.shortest, d.longest, digest]).encode())

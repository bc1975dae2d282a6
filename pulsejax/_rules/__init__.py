"""One file, with one table, for each family of primitives."""

from pulsejax._plan.builder import Rules
from pulsejax._rules import (
    axes,
    contract,
    control,
    extension,
    fourier,
    imported,
    indexing,
    movement,
    noise,
    pointwise,
    ranking,
    recurrent,
    refused,
    search,
    window,
)

_FAMILIES = (
    axes,
    contract,
    control,
    fourier,
    imported,
    indexing,
    movement,
    noise,
    pointwise,
    ranking,
    recurrent,
    refused,
    search,
    window,
    extension,
)


def rules() -> Rules:
    """Every rule, by the name of a primitive of JAX's, or by a primitive of the user's."""
    return {key: rule for family in _FAMILIES for key, rule in family.rule.items()}

"""The form of a rule."""

from collections.abc import Callable
from typing import Any

import jax

# The shape and dtype that PyTorch gives the first result.
Out = jax.ShapeDtypeStruct
# It takes that, and then the operation's arguments with their defaults filled in. Its results are cast afterwards.
# Where an argument is not supported, it raises NotImplementedError.
Rule = Callable[..., Any]


def table(rules: dict[str, Rule]) -> dict[str, Rule]:
    """Each key lists names, with spaces between."""
    return {name: rule for names, rule in rules.items() for name in names.split()}

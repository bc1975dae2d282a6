"""How each primitive becomes nests: one file for each family."""

from pulsejax._lower.native.rules import (  # noqa: F401
    complex_numbers,
    control,
    fourier,
    indexing,
    movement,
    ordering,
    pointwise,
    windows,
)

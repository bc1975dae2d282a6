"""How each primitive becomes operators: one file for each family."""

from pulsejax._lower.onnx.rules import (  # noqa: F401
    complex_numbers,
    control,
    fourier,
    indexing,
    movement,
    ordering,
    pointwise,
    windows,
)

"""Stream a JAX function that was written over whole sequences: exactly, or not at all."""

from pulsejax import testing
from pulsejax._errors import PulsifyError, Reason
from pulsejax._events import Hits, Picked, compress, nonzero
from pulsejax._explain.report import Report
from pulsejax._frontends.entry import from_onnx, from_torch
from pulsejax._functions import diag_gather
from pulsejax._ir.steps import Flag
from pulsejax._lower.program import State
from pulsejax._rules.extension import Window, register_rule
from pulsejax._runtime.model import Model
from pulsejax._runtime.pool import Pool
from pulsejax._runtime.pulsed import Pulsed, pulsify
from pulsejax._runtime.stream import Stream

__all__ = [
    "Flag",
    "Hits",
    "Model",
    "Picked",
    "Pool",
    "Pulsed",
    "PulsifyError",
    "Reason",
    "Report",
    "State",
    "Stream",
    "Window",
    "compress",
    "diag_gather",
    "from_onnx",
    "from_torch",
    "nonzero",
    "pulsify",
    "register_rule",
    "testing",
]

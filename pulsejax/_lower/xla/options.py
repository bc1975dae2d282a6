"""Compiler options for one step on the CPU."""

from typing import Any

from pulsejax import _compat
from pulsejax._ir.nested import walk
from pulsejax._ir.steps import Read, Step, Temporary
from pulsejax._lower.xla.forms import Product

_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"  # what XLA hands to its kernel library
_MOST_SMALL_ROWS, _MOST_SMALL_SIDE = 32, 128
_MOST_SERIAL_FLOPS = 2**23


def cpu_options(step: Step, batch: int) -> dict[str, Any]:
    shapes = [
        (batch * key.shape[0], node.linear.depth, key.shape[1])
        for key, (node, _) in walk(step.tiles)
        if isinstance(key, Temporary) and isinstance(node, Product)
    ]
    has_scores = any(isinstance(key, Read) and len(key.spans) > 1 for key, _ in walk(step.tiles))
    small = all(m == 1 or (m <= _MOST_SMALL_ROWS and max(k, n) <= _MOST_SMALL_SIDE) for m, k, n in shapes)
    short = bool(shapes) and sum(2 * m * k * n for m, k, n in shapes) <= _MOST_SERIAL_FLOPS
    options: dict[str, Any] = {_LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    if short and small and not has_scores:
        # XLA then writes each product out itself, which at this size is faster than calling a library.
        options[_LIBRARY] = ""
    if short:  # waking another thread takes longer than the work it would get
        options["xla_cpu_multi_thread_eigen"] = False
    if short or batch > 1:
        options["xla_cpu_prefer_vector_width"] = 512
    if batch > 1:
        # The default schedule holds every layer's temporaries at once, and each step would fault those pages in.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {name: value for name, value in options.items() if _compat.cpu_accepts(name, value)}

"""How many pulses a step should take when there is a backlog."""

import math

from pulsejax._ir.steps import Read
from pulsejax._lower.xla.linear import recognise
from pulsejax._lower.xla.tuning import LARGEST_PATCHES
from pulsejax._plan.plan import Plan

_TILE_ELEMENTS = 2**17  # the largest tile should stay in cache
_FEWEST_ROWS = 64  # and yet a matrix product needs rows to reuse its weights on


def widest(plan: Plan) -> int:
    tiles = plan.step(plan.tick()).tiles
    reads = [key for key in tiles if isinstance(key, Read) and key.value.data and key.spans]
    kept = [read for read in reads if read.value in plan.delays.delay and read.value.dtype is not None]
    own = [plan.own(x, plan.tick()).shape for x in {read.value for read in kept} | set(plan.inputs)]
    fewest = min(plan.delays.rate(x) for x in plan.delays.delay)
    largest = max(max(map(math.prod, own)), 1)
    width = max(_TILE_ELEMENTS // largest, min(_FEWEST_ROWS // fewest, 16 * _TILE_ELEMENTS // largest))
    for read in reads:
        if (linear := recognise(read, tiles[read])) is not None:  # a long kernel multiplies its input
            width = min(width, LARGEST_PATCHES // (math.prod(read.shape) // linear.columns * linear.depth))
        if len(read.spans) > 1:  # a wider tile of scores has more of its area outside the mask
            queries, keys = min(span.size for span in read.spans), max(span.size for span in read.spans)
            width = min(width, max(_FEWEST_ROWS, min(keys // 2, 4 * _FEWEST_ROWS)) // queries)
    return max(width, 1)

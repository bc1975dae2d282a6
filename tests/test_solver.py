"""The solver against isl, on sets that are too large for brute force or have no end."""

import math
import random

import islpy

from pulsejax._index import expr
from pulsejax._index.solve import greatest, possible

SPACE = "[n, j, u]"
RANGES = islpy.Set(f"{{ {SPACE} : n >= 0 and 0 <= u < 480 }}")
# Each expression is built twice, side by side, so that isl never sees what pulsejax has simplified.
VARIABLES = [
    (ours, islpy.PwAff(f"{{ {SPACE} -> [({name})] }}"))
    for name, ours in (("n", expr.var("n", 0)), ("j", expr.var("j")), ("u", expr.var("u", 0, 479)))
]


def number(value):
    return islpy.PwAff(f"{{ {SPACE} -> [({value})] }}")


def draw(rng, depth):
    if depth == 0:
        (x, isl_x), shift = rng.choice(VARIABLES), rng.randint(-40, 40)
        return x + shift, isl_x.add(number(shift))
    (a, isl_a), (b, isl_b) = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    k = rng.choice([2, 3, 4, 7, 16, 160])
    quotient = isl_a.div(number(k)).floor()
    return rng.choice(
        [
            (a + b, isl_a.add(isl_b)),
            (a - b, isl_a.sub(isl_b)),
            (k * a - b, isl_a.mul(number(k)).sub(isl_b)),
            (a // k, quotient),
            (a % k, isl_a.sub(quotient.mul(number(k)))),
            (expr.maximum(a, b), isl_a.max(isl_b)),
            (expr.minimum(a, b), isl_a.min(isl_b)),
        ]
    )


def query(seed):
    """A goal and a condition, and the true maximum. Most conditions are windows, as those of attention are."""
    rng = random.Random(seed)
    given, points = 1, RANGES
    for _ in range(rng.randint(1, 3)):
        (a, isl_a), width = draw(rng, rng.randint(1, 2)), rng.choice([1, 2, 9, 1000])
        given = expr.both(given, expr.within(a, 0, width))
        points = points.intersect(isl_a.ge_set(number(0))).intersect(isl_a.lt_set(number(width)))
    goal, isl_goal = draw(rng, rng.randint(0, 2))
    if points.is_empty():
        return goal, given, -math.inf
    best = islpy.Map.from_pw_aff(isl_goal.intersect_domain(points)).range().dim_max_val(0)
    return goal, given, math.inf if best.is_infty() else best.to_python()


def test_bounds_are_always_sound_and_nearly_always_tight():
    found = []
    for seed in range(300):
        goal, given, truth = query(seed)
        bound = greatest(goal, given)
        assert bound >= truth, (seed, goal, given)
        assert possible(given) or truth == -math.inf, (seed, given)
        found.append((bound, truth))
    finite = [bound == truth for bound, truth in found if math.isfinite(truth)]
    empty = [bound == truth for bound, truth in found if truth == -math.inf]
    assert len(finite) > 100 and sum(finite) >= 0.95 * len(finite)
    assert len(empty) > 20 and sum(empty) >= 0.95 * len(empty)

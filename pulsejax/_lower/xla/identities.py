"""XLA applies identities such as `log(exp(x)) = x`, which fail where the inner result overflows or underflows.

Offline, a slice between the two operations stops that. A tile needs no slice, so a step needs a barrier there.
"""

from pulsejax._ir.ops import is_made_by, primitive_of
from pulsejax._ir.values import Value, ancestors

_EXPONENTIALS = ("exp", "exp2", "pow")
_SQUARES = ("mul", "square", "integer_pow")
# What each primitive's operands are made by, where XLA has an identity. Of `pow` only the base counts.
_UNDONE = {"log": _EXPONENTIALS, "sqrt": _SQUARES, "mul": _EXPONENTIALS, "div": _EXPONENTIALS, "pow": _EXPONENTIALS}


def needs_barrier(value: Value) -> bool:
    primitive = primitive_of(value)
    if primitive is None or primitive.eqn is None or (names := _UNDONE.get(primitive.name)) is None:
        return False
    count = 1 if primitive.name == "pow" else len(value.operands)
    if not all(_comes_from(x, names) for x in value.operands[:count]):
        return False
    makers = [v.eqn for v in primitive.eqn.inputs[:count]]
    # Two equal factors that were computed apart are one tile, and so look like a square.
    return any(eqn is None or eqn.name not in names or (eqn.name == "mul" and len({*eqn.inputs}) > 1) for eqn in makers)


def _comes_from(value: Value, names: tuple[str, ...]) -> bool:
    return any(is_made_by(x, *names) for x in ancestors([value], through=lambda x: x.op.moves))

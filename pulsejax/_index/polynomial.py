"""Division by a size that depends on T, as when a reshape's row length does."""

from pulsejax._index.expr import Atom, Expr, Size, both, combine, has_product, of_atom, within
from pulsejax._index.solve import possible

_MOST_CARRIES = 16


def _cofactor(e: Size, factor: Atom) -> Size:
    """What `factor` is multiplied by in `e`."""
    parts: list[tuple[Size, int]] = []
    for atom, c in e.terms if isinstance(e, Expr) else ():
        if atom is factor:
            parts.append((1, c))
        elif atom.kind == "product" and of_atom(factor) in atom.args:
            first, second = atom.args
            parts.append((second if first is of_atom(factor) else first, c))
    return combine(parts)


def exact_ratio(e: Size, divisor: Size) -> tuple[Size, int] | None:
    """`e / divisor` as an expression over a positive integer, if it is one."""
    if isinstance(divisor, int):
        return (e if divisor > 0 else -e, abs(divisor)) if divisor else None
    factor, scale = divisor.terms[0]
    quotient = _cofactor(e, factor)
    return (quotient, scale) if scale > 0 and quotient * divisor - e * scale == 0 else None


def divide(e: Size, divisor: Size, given: Size) -> list[tuple[Size, Size, Size]] | None:
    """The cases of `divmod(e, divisor)`, each a condition, a quotient and a remainder. None if there are too many."""
    if isinstance(divisor, int):
        return [(1, e // divisor, e % divisor)]
    factor, scale = divisor.terms[0]
    quotient = _cofactor(e, factor) // scale
    remainder = e - quotient * divisor
    if has_product(remainder):
        return None
    if not possible(given, 1 - within(remainder, 0, divisor)):
        return [(1, quotient, remainder)]
    if possible(given, 1 - within(remainder, -_MOST_CARRIES * divisor, _MOST_CARRIES * divisor)):
        return None
    carries = range(-_MOST_CARRIES, _MOST_CARRIES)
    cases = [(within(remainder - c * divisor, 0, divisor), quotient + c, remainder - c * divisor) for c in carries]
    return [case for case in cases if possible(both(given, case[0]))]

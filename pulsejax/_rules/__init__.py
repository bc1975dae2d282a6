"""One file for each family of primitives. Importing them fills the rule table."""

from pulsejax._rules import axes, contract, control, indexing, movement, pointwise, recurrent, refused, window

__all__ = ["axes", "contract", "control", "indexing", "movement", "pointwise", "recurrent", "refused", "window"]

"""Which ATen operations have a rule. Others are replaced by PyTorch's own definitions, where it has them."""

import functools

import torch

from pulsejax._frontends.torch import movement, nn, pointwise, private, reductions, signal
from pulsejax._frontends.torch.rule import Rule

# A name stands for an operation's default overload. In POINTWISE it stands for all that work element by element.
_RULES = movement.RULES | nn.RULES | reductions.RULES | signal.RULES


@functools.cache
def rule_for(op: private.Op) -> Rule | None:
    if op.namespace != "aten" or private.is_written(op):
        return None
    name = op.__name__.removesuffix(".default")
    if name in _RULES:
        return _RULES[name]
    family = op.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in op.tags or family in pointwise.UNTAGGED
    return pointwise.RULES.get(family) if is_pointwise else None

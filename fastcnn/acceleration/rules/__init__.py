"""For each PyTorch function that the fused op can absorb, a rule that describes its result.

A rule is called with the function and its arguments, among which descriptions stand for the tensors
that have one. It raises `Obstacle` where the fused op could give another result, or where PyTorch
would raise.
"""

from fastcnn.acceleration.rules import arithmetic, convolutions, lookups, maxima, monotone, views
from fastcnn.acceleration.rules.table import RULES

__all__ = ["RULES", "arithmetic", "convolutions", "lookups", "maxima", "monotone", "views"]

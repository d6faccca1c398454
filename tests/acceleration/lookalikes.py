"""Models that resemble those of the zoo, but that the fused op would get wrong in training.

`reason` is part of what `accelerate` should say.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.acceleration.zoo import Base

LOOKALIKES = {}


class Lookalike(Base, registry=None):
    def __init_subclass__(cls):
        LOOKALIKES[cls.__name__] = cls


class Average(Lookalike):
    reason = "mean needs its whole output"

    def pool(self, scores):
        return F.relu(scores).mean(2)


class MaxAndAverage(Lookalike):
    reason = "avg_pool1d needs its whole output"

    def pool(self, scores):
        return scores.max(2)[0] + F.avg_pool1d(scores, scores.size(2)).squeeze(2)


class TopTwo(Lookalike):
    reason = "topk keeps 2"

    def pool(self, scores):
        return scores.topk(2, dim=2)[0].sum(2)


class ShortPool(Lookalike):
    reason = "windows at a time"

    def pool(self, scores):
        return F.max_pool1d(scores, scores.size(2) - 1)[:, :, 0]


class Gelu(Lookalike):
    reason = "gelu decreases"

    def pool(self, scores):
        return F.gelu(scores).max(2)[0]


class NegativeSlope(Lookalike):
    reason = "leaky_relu with these arguments decreases"

    def pool(self, scores):
        return F.leaky_relu(scores, -2.0).max(2)[0]


class TrainingNorm(Lookalike):
    reason = "batch_norm takes its statistics"

    def layer(self, k):
        norm = nn.BatchNorm1d(self.s.filters, track_running_stats=False)
        return nn.Sequential(super().layer(k), norm)


class DroppedWindows(Lookalike):
    reason = "dropout in training"

    def pool(self, scores):
        return F.dropout(scores, 0.5).max(2)[0]


class OverFilters(Lookalike):
    reason = "max is not over its windows"

    def pool(self, scores):
        return scores.max(1)[0][:, :1].expand(-1, self.s.filters)


class ViewForTranspose(Lookalike):
    reason = "view mixes"

    def pool(self, scores):
        return scores.view(len(scores), -1, self.s.filters).max(1)[0]


class Strided(Lookalike):
    reason = "stride"

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k, stride=2)


class Dilated(Lookalike):
    reason = "dilation"

    def layer(self, k):
        return nn.Conv1d(self.s.dim, self.s.filters, k, dilation=2, padding=k)


class Grouped(Lookalike):
    reason = "groups=2"

    def layer(self, k):
        return nn.Conv1d(self.s.dim, 2 * self.s.filters, k, groups=2)

    def pool(self, scores):
        return F.glu(scores.max(2)[0], 1)


class Image(Lookalike):
    reason = "slide along 2 dimensions"

    def layer(self, k):
        return nn.Conv2d(1, self.s.filters, (k, 3))

    def embed(self, ids):
        return self.embedding(ids).unsqueeze(1)

    def pool(self, scores):
        return F.adaptive_max_pool2d(scores, 1).flatten(1)


class Gated(Lookalike):
    reason = "mul needs its whole output"

    def pool(self, scores):
        return (scores.tanh() * scores.sigmoid()).max(2)[0]


class UsesIndices(Lookalike):
    reason = "indices are used"

    def pool(self, scores):
        values, indices = F.relu(scores).max(2)
        return values + indices


class HolesInTheMask(Lookalike):
    reason = "hides other windows than the last"

    def pool(self, scores):
        even = torch.arange(scores.size(2), device=scores.device) % 2 == 0
        return scores.masked_fill(even, -1e4).max(2)[0]


class WeakMask(Lookalike):
    reason = "not sure to hide"

    def pool(self, scores):
        late = torch.arange(scores.size(2), device=scores.device) > 0
        return (scores - late * 0.5).max(2)[0]


class EditedThroughAView(Lookalike):
    reason = "changed in place through another view"

    def pool(self, scores):
        scores.transpose(1, 2).tanh_()
        return scores.max(2)[0]

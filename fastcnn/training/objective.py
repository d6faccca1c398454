"""The loss, for one label to a text or for several."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fastcnn.runtime.labels import Labels
from fastcnn.text.ragged import Ragged
from fastcnn.training.recipe import Recipe


class Objective:
    def __init__(self, recipe: Recipe, labels: Labels, truth: Ragged, device: torch.device) -> None:
        self.labels, self._smoothing, self._device = labels, recipe.label_smoothing, device
        counts = np.bincount(truth.ids, minlength=len(labels.classes))
        self.priors = torch.from_numpy((counts + 0.5) / (len(truth) + 1)).float()
        weights = np.ones(len(counts))
        if recipe.class_weight == "balanced" and labels.is_multi:
            weights = (len(truth) - counts).clip(1) / counts.clip(1)
        elif recipe.class_weight == "balanced":
            weights = len(truth) / (len(counts) * counts.clip(1))
        elif isinstance(recipe.class_weight, Mapping):
            for label, weight in recipe.class_weight.items():
                if label not in labels.index:
                    raise ValueError(f"class_weight names {label!r}, which is not a label")
                weights[labels.index[label]] = weight
        self._weights = torch.from_numpy(weights).float().to(device)

    def targets(self, truth: Ragged) -> Tensor:
        """Class numbers, or with several labels a matrix of 0 and 1."""
        if not self.labels.is_multi:
            return torch.from_numpy(truth.ids).to(self._device, torch.int64)
        matrix = np.zeros((len(truth), len(self.labels.classes)), np.float32)
        matrix[np.repeat(np.arange(len(truth)), truth.lengths), truth.ids] = 1
        return torch.from_numpy(matrix).to(self._device)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The sum over the rows."""
        if self.labels.is_multi:
            smoothed = targets * (1 - self._smoothing) + self._smoothing / targets.shape[1]
            return binary_cross_entropy_with_logits(
                logits, smoothed, pos_weight=self._weights, reduction="sum"
            )
        # Weighting whole rows, since torch's own weights would tilt the smoothing as well.
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=self._smoothing)
        return losses @ self._weights[targets]

    def tally(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Sums over the rows: loss, rows wholly right, labels right, labels given and true."""
        if self.labels.is_multi:
            chosen = torch.from_numpy(self.labels.chosen(logits.cpu().numpy())).to(targets)
            counts = [(chosen == targets).all(1), chosen * targets, chosen + targets]
        else:
            right = logits.argmax(1) == targets
            counts = [right, right, 2 * torch.ones_like(targets)]
        return torch.stack([self.loss(logits, targets), *(c.sum().float() for c in counts)])

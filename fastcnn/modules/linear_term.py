"""The classifier's default network: a TextCNN with a linear term beside its filters."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn.modules.textcnn import TextCNN
from fastcnn.reference.textcnn import Inputs, split_inputs
from fastcnn.text.lexicon import PAD, UNKNOWN


class LinearTerm(nn.Module):
    """Adds the sum of the ids' weights, over the square root of their number, to some logits.

    A text with no known token gets `prior` in place of its logits.
    """

    def __init__(self, vocab_size: int, num_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocab_size, num_classes))
        self.prior = nn.Parameter(torch.zeros(num_classes))

    def forward(self, inputs: Inputs, logits: Tensor) -> Tensor:
        ids, _ = split_inputs(inputs, mask_padding=False)
        if ids.is_floating_point():
            raise TypeError("the linear term needs ids; call filters_only() to score vectors")
        ids = ids.long()
        # Float32 would lose digits over a long text. Apple's GPUs have nothing wider.
        wide = torch.float32 if ids.is_mps else torch.float64
        is_token = (ids != PAD).to(wide)
        if torch.compiler.is_exporting() or not ids.numel():  # ONNX would get a loop over texts
            sums = (self.weight[ids].to(wide) * is_token[..., None]).sum(1)
        else:
            distinct, places = ids.unique(return_inverse=True)
            rows = self.weight[distinct].to(wide)
            sums = nn.functional.embedding_bag(
                places, rows, mode="sum", per_sample_weights=is_token
            )
        term = (sums / is_token.sum(1, keepdim=True).clamp(min=1).sqrt()).to(self.weight.dtype)
        return torch.where((ids > UNKNOWN).any(1, keepdim=True), logits + term, self.prior)


class TextCNNWithLinearTerm(TextCNN):
    """Takes `TextCNN`'s arguments."""

    def __init__(self, vocab_size: int, embed_dim: int, num_classes: int, **options: Any) -> None:
        super().__init__(vocab_size, embed_dim, num_classes, **options)
        self.linear = LinearTerm(vocab_size, num_classes)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.linear(inputs, super().forward(inputs))

    def filters_only(self) -> TextCNN:
        """The plain `TextCNN` within, which shares this one's layers."""
        plain: Any = copy.copy(self)
        plain.__class__, plain._modules = TextCNN, self._modules.copy()
        del plain.linear
        return plain

"""The fused TextCNN."""

from torch import Tensor, nn

from fastcnn import reference
from fastcnn.modules.dropout import drop_out
from fastcnn.modules.layers import fused_windows


class TextCNN(reference.TextCNN):
    """`fastcnn.reference.TextCNN`, with its arguments and state dict, on the fused kernels."""

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(drop_out(features, self.dropout))

    def _pool(
        self,
        x: Tensor,
        embedding: nn.Embedding | None,
        static_embedding: nn.Embedding | None,
        lengths: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return fused_windows(x, embedding, static_embedding, self.convs, lengths, self.activation)

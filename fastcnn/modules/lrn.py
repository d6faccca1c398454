"""The fused LocalResponseNorm."""

from torch import Tensor, nn

from fastcnn.functional import local_response_norm


class LocalResponseNorm(nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm` in one pass each way, saving only the input."""

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)

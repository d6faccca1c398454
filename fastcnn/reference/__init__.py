"""The same ops and models in plain PyTorch: the definition that the kernels are tested against."""

from fastcnn.reference.charfcn import LRNCharFCN
from fastcnn.reference.functional import (
    conv_pool,
    embed_conv_pool,
    local_response_norm,
    relu_pool_lrn,
)
from fastcnn.reference.textcnn import TextCNN

__all__ = [
    "LRNCharFCN",
    "TextCNN",
    "conv_pool",
    "embed_conv_pool",
    "local_response_norm",
    "relu_pool_lrn",
]

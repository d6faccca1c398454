"""Fused kernels and drop-in modules for convolutional text classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastcnn import functional, optim, reference
from fastcnn.backends import use_backend
from fastcnn.frozen import freeze
from fastcnn.modules.charfcn import LRNCharFCN
from fastcnn.modules.layers import fused_features
from fastcnn.modules.lrn import LocalResponseNorm
from fastcnn.modules.textcnn import TextCNN

if TYPE_CHECKING:
    from fastcnn.classifier import Classifier, load

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "LRNCharFCN",
    "LocalResponseNorm",
    "TextCNN",
    "freeze",
    "functional",
    "fused_features",
    "load",
    "optim",
    "reference",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # The classifier brings the tokenizers and the trainer, which a user of the modules never needs.
    if name in ("Classifier", "load"):
        return getattr(import_module("fastcnn.classifier"), name)
    raise AttributeError(f"module 'fastcnn' has no attribute {name!r}")

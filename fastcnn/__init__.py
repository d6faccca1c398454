"""Fused kernels and drop-in modules for convolutional text classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastcnn.packages import require

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "LRNCharFCN",
    "LocalResponseNorm",
    "TextCNN",
    "accelerate",
    "audit",
    "freeze",
    "functional",
    "fused_features",
    "load",
    "optim",
    "reference",
    "use_backend",
]

# Each name is imported from its module on first use, so that prediction never waits for torch.
_MODULE_OF = {
    "Classifier": "classifier",
    "LRNCharFCN": "modules.charfcn",
    "LocalResponseNorm": "modules.lrn",
    "TextCNN": "modules.textcnn",
    "accelerate": "acceleration.forward",
    "audit": "auditing",
    "freeze": "frozen",
    "functional": "functional",
    "fused_features": "modules.layers",
    "load": "classifier",
    "optim": "optim",
    "reference": "reference",
    "use_backend": "backends",
}

if TYPE_CHECKING:
    from fastcnn import functional, optim, reference
    from fastcnn.acceleration.forward import accelerate
    from fastcnn.auditing import audit
    from fastcnn.backends import use_backend
    from fastcnn.classifier import Classifier, load
    from fastcnn.frozen import freeze
    from fastcnn.modules.charfcn import LRNCharFCN
    from fastcnn.modules.layers import fused_features
    from fastcnn.modules.lrn import LocalResponseNorm
    from fastcnn.modules.textcnn import TextCNN
else:  # hidden from type checkers, which would then accept any name

    def __getattr__(name: str) -> Any:
        if (home := _MODULE_OF.get(name)) is None:
            raise AttributeError(f"module 'fastcnn' has no attribute {name!r}")
        if home not in ("classifier", "auditing"):
            require("torch", f"fastcnn.{name}")
        module = import_module(f"fastcnn.{home}")
        globals()[name] = module if home == name else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""From arrays to an `nn.Module`, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcnn.modules.charfcn import LRNCharFCN
from fastcnn.modules.linear_term import TextCNNWithLinearTerm
from fastcnn.modules.textcnn import TextCNN
from fastcnn.networks.architecture import CHARACTER_FAMILIES, TABLE, TEXTCNN, Architecture


def build_network(architecture: Architecture, arrays: Mapping[str, Any] | None = None) -> Any:
    """The network that `architecture` describes: newly initialised, or with copies of `arrays`."""
    options = dict(architecture)
    family = options.pop("family")
    textcnn = TextCNNWithLinearTerm if options.pop("linear", False) else TextCNN
    kind = textcnn if family == TEXTCNN else LRNCharFCN
    options |= CHARACTER_FAMILIES.get(family, {})
    if arrays is None:
        return kind(**options)
    weights = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
    if family == TEXTCNN:
        options["pretrained"] = weights[TABLE]  # spares drawing a random table
    with torch.random.fork_rng(devices=[]):
        network = kind(**options)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def as_arrays(weights: Mapping[str, Tensor]) -> dict[str, NDArray[np.float32]]:
    """Copies of a state dict's tensors."""
    return {
        name: np.array(tensor.detach().to("cpu", torch.float32).numpy(), order="C")
        for name, tensor in weights.items()
    }

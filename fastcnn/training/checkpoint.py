"""The state of an unfinished run, as one safetensors file."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fastcnn.runtime.writing import write_atomically

FILE_NAME = "checkpoint.safetensors"
_TENSOR, _ITEMS = "$tensor", "$items"


def holds_checkpoint(path: Path) -> bool:
    """Whether writing there would replace a run's state. Raises if it would replace other data."""
    if not path.exists() or not path.stat().st_size:
        return False
    with open(path, "rb") as stream:
        start = stream.read(200)
    if not (b'"__metadata__":{"state"' in start and b"fingerprint" in start):
        raise ValueError(f"{path} is not fastcnn's, and training would replace it")
    return True


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.detach().cpu().contiguous()
            return {_TENSOR: name}
        if isinstance(value, dict):  # as pairs, because an optimizer's keys are numbers
            return {_ITEMS: [[key, plain(item)] for key, item in value.items()]}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    metadata = {"state": json.dumps(plain(state))}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:

            def revive(value: dict[str, Any]) -> Any:
                if _TENSOR in value:
                    return file.get_tensor(value[_TENSOR]).clone()
                return dict(value[_ITEMS])

            return json.loads(file.metadata()["state"], object_hook=revive)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); delete it to start again") from None

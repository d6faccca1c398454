"""A model as an ONNX graph of standard operators, with the vocabulary that feeds it."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn.datafiles.lines import StrPath
from fastcnn.networks.build import build_network
from fastcnn.runtime.model import Model
from fastcnn.runtime.storage import describe_text
from fastcnn.runtime.writing import json_bytes, write_atomically
from fastcnn.text.lexicon import PAD, UNKNOWN
from fastcnn.text.vocabulary import Vocabulary


class _Graph(nn.Module):
    """Pads its input itself, so that callers need only make their rows equally long."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = build_network(model.architecture, model.weights())
        self.margin, self.max_length = model.margin, model.max_length
        self.is_multi = model.labels.is_multi

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        width: Any = self.max_length
        if self.margin < self.max_length:
            width = torch.sym_min(ids.shape[1] + self.margin, self.max_length)
        padded = nn.functional.pad(ids, (0, self.margin), value=PAD)
        logits = self.network(padded[:, :width])
        return logits, logits.sigmoid() if self.is_multi else logits.softmax(1)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def export_onnx(model: Model, folder: StrPath) -> list[Path]:
    """Write model.onnx and vocabulary.json into `folder`, and return their paths."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("export needs onnx and onnxscript: pip install 'fastcnn[onnx]'")
    folder = Path(folder)
    paths = [folder / "model.onnx", folder / "vocabulary.json"]
    is_earlier_export = paths[1].is_file() and b'"multi_label": ' in paths[1].read_bytes()
    if not is_earlier_export and (taken := next(filter(Path.exists, paths), None)):
        raise ValueError(f"{taken} is not fastcnn's, and exporting would replace it")
    folder.mkdir(parents=True, exist_ok=True)
    dynamic = torch.export.Dim.DYNAMIC
    with _quiet_exporter():
        program = torch.onnx.export(
            _Graph(model).eval(),
            (torch.ones(2, 8, dtype=torch.int64),),
            input_names=["ids"],
            output_names=["logits", "probabilities"],
            dynamic_shapes=({0: dynamic, 1: dynamic},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    vocabulary = {
        "labels": model.labels.classes,
        "multi_label": model.labels.is_multi,
        "max_length": model.max_length,
        "pad_id": PAD,
        **describe_text(model),
    }
    if isinstance(model.encoder, Vocabulary):
        vocabulary |= {"unknown_id": UNKNOWN, "pairs": model.encoder.pairs.tolist()}
    write_atomically(paths[1], json_bytes(vocabulary))  # first, as it marks the pair as ours
    write_atomically(paths[0], program.model_proto.SerializeToString())
    return paths

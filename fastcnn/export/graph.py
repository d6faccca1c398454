"""A model as an ONNX graph of standard operators."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn.networks.build import build_network
from fastcnn.runtime.model import Model
from fastcnn.text.lexicon import PAD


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


def onnx_graph(model: Model) -> bytes:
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
    return program.model_proto.SerializeToString()

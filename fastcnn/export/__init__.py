"""A model for other languages: an ONNX graph, and a file that says exactly how to feed it."""

import importlib.util
from pathlib import Path
from typing import Any

from fastcnn.datafiles.lines import StrPath
from fastcnn.export.graph import onnx_graph
from fastcnn.export.steps import steps_and_tables
from fastcnn.export.worked_examples import worked_examples
from fastcnn.runtime.model import Model
from fastcnn.runtime.storage import describe_text
from fastcnn.runtime.writing import json_bytes, write_atomically
from fastcnn.text.lexicon import PAD, UNKNOWN
from fastcnn.text.vocabulary import Vocabulary


def vocabulary_file(model: Model) -> bytes:
    """JSON with a line for each step, test and other key, so that a person can read its top."""
    steps, tables = steps_and_tables(model)
    content: dict[str, Any] = {
        "steps": steps,
        "labels": model.labels.classes,
        "multi_label": model.labels.is_multi,
        "may_be_empty": model.labels.may_be_empty,
        "cutoffs": model.labels.cutoffs or [0.0] * len(model.labels.classes),
        "max_length": model.max_length,
        "pad_id": PAD,
        "tests": worked_examples(model),
        **describe_text(model),
    }
    if isinstance(model.encoder, Vocabulary):
        content |= {"unknown_id": UNKNOWN, "pairs": model.encoder.pairs.tolist()}

    def entry(key: str, value: Any) -> bytes:
        if key in ("steps", "tests"):
            return b"%s: [\n  %s\n]" % (json_bytes(key), b",\n  ".join(map(json_bytes, value)))
        return b"%s: %s" % (json_bytes(key), json_bytes(value))

    return b"{\n%s\n}\n" % b",\n".join(entry(*item) for item in (content | tables).items())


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
    graph, vocabulary = onnx_graph(model), vocabulary_file(model)
    write_atomically(paths[1], vocabulary)  # first, as it marks the pair as ours
    write_atomically(paths[0], graph)
    return paths

"""The model folder, described in docs/model-format.md.

model.json names the weights file by its checksum and is replaced last, in one step. So a folder
holds the old model or the new one at every instant.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

import fastcnn
from fastcnn.pipeline.labels import Labels
from fastcnn.pipeline.model import Model, build_network
from fastcnn.pipeline.writing import json_bytes, remove_partial_files, write_atomically
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.dataset import Source
from fastcnn.text.files import StrPath
from fastcnn.text.layout import Layout
from fastcnn.text.segmenters import Cut
from fastcnn.text.tokenizer import CUSTOM, Tokenizer
from fastcnn.text.vocabulary import Vocabulary

FORMAT = "fastcnn-classifier"
FORMAT_VERSION = 1
MANIFEST = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_PAIRS = "vocabulary.pairs"


def _weights_name(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return f"weights-{digest.hexdigest()[:16]}.safetensors"


def holds_model(folder: StrPath) -> bool:
    """Whether saving there would replace a model. Raises if it would replace anything else."""
    manifest = Path(folder, MANIFEST)
    if Path(folder).exists() and not Path(folder).is_dir():
        raise ValueError(f"{folder} is a file, but a model is saved as a folder")
    if not manifest.exists():
        return False
    with open(manifest, "rb") as stream:
        start = stream.read(200)
    if start and FORMAT.encode() not in start:
        raise ValueError(f"{manifest} is not fastcnn's, and saving would replace it")
    return True


def describe_text(model: Model) -> dict[str, Any]:
    """Everything that turns a text into ids, but for the pairs."""
    encoder = model.encoder
    if isinstance(encoder, CharEncoder):
        return {"characters": dataclasses.asdict(encoder)}
    return {
        "tokenizer": encoder.tokenizer.name,
        "stop_words": list(encoder.tokenizer.stop_words),
        "dictionary": list(encoder.tokenizer.dictionary),
        "tokens": encoder.tokens,
    }


def save(model: Model, folder: StrPath) -> None:
    holds_model(folder)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: t.cpu().contiguous() for name, t in model.network.state_dict().items()}
    if isinstance(model.encoder, Vocabulary):
        tensors[_PAIRS] = torch.from_numpy(model.encoder.pairs)
    weights = safetensors.torch.save(tensors)
    name = _weights_name([weights])
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": fastcnn.__version__,
        "weights": name,
        "labels": dataclasses.asdict(model.labels),
        "network": model.architecture,
        "max_length": model.max_length,
        "source": dataclasses.asdict(model.source),
        "settings": model.settings,
        "history": model.history,
        "text": describe_text(model),
    }
    write_atomically(folder / name, weights)
    write_atomically(folder / MANIFEST, json_bytes(manifest))
    remove_partial_files(folder)
    for path in folder.iterdir():
        if _WEIGHTS.fullmatch(path.name) and path.name != name:
            path.unlink(missing_ok=True)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a fastcnn model: {problem}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} does not describe a fastcnn model")
    version = manifest.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has model format {version}, but fastcnn {fastcnn.__version__} reads only "
            f"format {FORMAT_VERSION}; upgrade fastcnn"
        )
    return manifest


def load(folder: StrPath, cut: Cut | None = None) -> Model:
    folder = Path(folder)
    manifest = _read_manifest(folder)
    text = manifest.get("text")
    is_custom = isinstance(text, dict) and text.get("tokenizer") == CUSTOM
    if is_custom and not callable(cut):
        raise ValueError(
            f"{folder} was trained with a tokenizer function, and code is never saved; pass it "
            "again, as fastcnn.load(path, tokenizer=...) or --tokenizer module:function"
        )
    if cut is not None and not is_custom:
        raise ValueError(f"{folder} has its own tokenizer, so another cannot be given")
    try:
        return _assemble(folder, manifest, cut)
    except KeyError as error:
        raise ValueError(f"{folder} is damaged: {error} is missing") from None
    except (TypeError, ValueError, IndexError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{folder} is damaged: {error}") from None


def _assemble(folder: Path, manifest: dict[str, Any], cut: Cut | None) -> Model:
    name, text = manifest["weights"], manifest["text"]
    if not _WEIGHTS.fullmatch(name) or not (folder / name).is_file():
        raise ValueError(f"{name} is missing")
    with open(folder / name, "rb") as stream:
        if _weights_name(iter(lambda: stream.read(1 << 16), b"")) != name:
            raise ValueError(f"{name} is cut short or altered")
    # These map the file, so the model keeps only copies of them.
    tensors = safetensors.torch.load_file(folder / name)

    architecture, labels = manifest["network"], Labels(**manifest["labels"])
    encoder: Vocabulary | CharEncoder
    if "characters" in text:
        encoder = CharEncoder(**text["characters"])
    else:
        tokenizer = Tokenizer(text["tokenizer"], text["stop_words"], text["dictionary"], cut)
        encoder = Vocabulary(tokenizer, text["tokens"], tensors.pop(_PAIRS).numpy().copy())
        if len(encoder) != architecture["vocab_size"]:
            raise ValueError("its vocabulary does not fit its weights")
    if len(labels.classes) != architecture["num_classes"]:
        raise ValueError("its labels do not fit its weights")
    network = build_network(architecture, tensors)
    layout = manifest["source"]["layout"]
    source = Source(layout and Layout(**layout), manifest["source"]["class_names"])
    records = (manifest["settings"], manifest["history"], source)
    return Model(encoder, manifest["max_length"], architecture, network, labels, *records)

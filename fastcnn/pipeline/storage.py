"""The model folder, described in docs/model-format.md.

model.json names the weights file by its checksum and is replaced last, in one step. So a folder
holds the old model or the new one at every instant. Saves take turns, under a lock. Loading takes
no lock, so it works in a read-only folder: it starts again if the model was replaced meanwhile.
"""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch

import fastcnn
from fastcnn.datafiles.dataset import Source
from fastcnn.datafiles.layout import Layout
from fastcnn.datafiles.lines import StrPath
from fastcnn.pipeline.labels import Labels
from fastcnn.pipeline.manifest import check_manifest, check_network
from fastcnn.pipeline.model import Model, build_network
from fastcnn.pipeline.writing import json_bytes, locked, remove_partial_files, write_atomically
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.segmenters import Cut
from fastcnn.text.tokenizer import CUSTOM, Tokenizer
from fastcnn.text.vocabulary import Vocabulary

FORMAT = "fastcnn-classifier"
FORMAT_VERSION = 2
MANIFEST = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_PAIRS = "vocabulary.pairs"
_LOCK = ".fastcnn-saving.lock"


class Occupied(ValueError):
    """Saving would replace something that it was not asked to."""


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
        raise Occupied(f"{manifest} is not fastcnn's, and saving would replace it")
    return True


def describe_text(model: Model) -> dict[str, Any]:
    """Everything that turns a text into ids, but for the pairs."""
    encoder = model.encoder
    if isinstance(encoder, CharEncoder):
        return {"characters": dataclasses.asdict(encoder)}
    return {
        "tokenizer": encoder.tokenizer.name,
        "normalization": "NFC" if encoder.tokenizer.composes else None,
        "stop_words": list(encoder.tokenizer.stop_words),
        "dictionary": list(encoder.tokenizer.dictionary),
        "tokens": encoder.tokens,
    }


def save(model: Model, folder: StrPath, replace: bool = True) -> None:
    holds_model(folder)
    folder = Path(folder)
    tensors = {name: t.cpu().contiguous() for name, t in model.module.state_dict().items()}
    try:
        check_network(model.architecture, tensors)
    except ValueError as error:
        raise ValueError(
            f"the network was changed so that it could not be loaded: {error}"
        ) from None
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
    description = json_bytes(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK):
        if holds_model(folder) and not replace:
            raise Occupied(f"{folder} already holds a model")
        replaced, is_new = _current_weights(folder), not (folder / name).exists()
        remove_partial_files(folder, f"{MANIFEST}|{_WEIGHTS.pattern}")
        write_atomically(folder / name, weights)
        try:
            write_atomically(folder / MANIFEST, description)
        except OSError:
            if is_new:
                (folder / name).unlink()
            raise
        if replaced and replaced != name:
            (folder / replaced).unlink(missing_ok=True)


def _current_weights(folder: Path) -> str | None:
    """The name that the folder's model.json gives its weights, read without parsing it all."""
    try:
        with open(folder / MANIFEST, "rb") as stream:
            named = _WEIGHTS.search(stream.read(4096).decode(errors="replace"))
    except FileNotFoundError:
        return None
    return named[0] if named else None


def _read_manifest(folder: Path, stream: BinaryIO) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.load(stream)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} does not describe a fastcnn model")
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{folder} is damaged: format_version is {version!r:.60}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has model format {version}, but fastcnn {fastcnn.__version__} reads only "
            f"formats up to {FORMAT_VERSION}; upgrade fastcnn"
        )
    if version == 1 and isinstance(text := manifest.get("text"), dict):
        text["normalization"] = None
    return manifest


def _read_weights(folder: Path, name: str) -> dict[str, torch.Tensor]:
    """They map the file, so the model must keep only copies of them."""
    if not _WEIGHTS.fullmatch(name):
        raise ValueError(f"weights is {name!r:.60}, not the name of a weights file")
    try:
        with open(folder / name, "rb") as stream:
            tensors = safetensors.torch.load_file(folder / name)
            if _weights_name(iter(lambda: stream.read(1 << 16), b"")) == name:
                return tensors
    except FileNotFoundError:
        raise ValueError(f"{name} is missing") from None
    except (safetensors.SafetensorError, RuntimeError):
        pass
    raise ValueError(f"{name} is cut short or altered")


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The description and the weights of one and the same save."""
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a fastcnn model: {problem}")
    while True:
        with open(path, "rb") as stream:
            manifest = _read_manifest(folder, stream)
            try:
                return manifest, _read_weights(folder, str(manifest.get("weights")))
            except ValueError as error:
                if os.path.samestat(os.fstat(stream.fileno()), path.stat()):  # not replaced
                    raise ValueError(f"{folder} is damaged: {error}") from None


def load(folder: StrPath, cut: Cut | None = None) -> Model:
    folder = Path(folder)
    manifest, tensors = _read_files(folder)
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
        return _assemble(manifest, tensors, cut)
    except KeyError as error:
        raise ValueError(f"{folder} is damaged: {error} is missing") from None
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ValueError(f"{folder} is damaged: {' '.join(str(error).split())}") from None


def _assemble(manifest: dict[str, Any], tensors: dict[str, torch.Tensor], cut: Cut | None) -> Model:
    check_manifest(manifest)
    architecture, text, pairs = manifest["network"], manifest["text"], tensors.pop(_PAIRS, None)
    check_network(architecture, tensors)
    encoder: Vocabulary | CharEncoder
    if pairs is None:
        encoder = CharEncoder(**text["characters"])
        fits = encoder.alphabet_size == architecture["alphabet_size"]
    else:
        words = (text["stop_words"], text["dictionary"])
        tokenizer = Tokenizer(text["tokenizer"], *words, cut, text["normalization"] == "NFC")
        encoder = Vocabulary(tokenizer, text["tokens"], pairs.numpy().copy())
        fits = len(encoder) == architecture["vocab_size"]
    if not fits:
        raise ValueError("its vocabulary does not fit its weights")
    network, labels = build_network(architecture, tensors), Labels(**manifest["labels"])
    layout = manifest["source"]["layout"]
    source = Source(layout and Layout(**layout), manifest["source"]["class_names"])
    records = (manifest["settings"], manifest["history"], source)
    return Model(encoder, manifest["max_length"], architecture, network, labels, *records)

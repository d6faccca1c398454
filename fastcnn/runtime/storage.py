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
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

import fastcnn
from fastcnn.datafiles.layout import Layout
from fastcnn.datafiles.lines import StrPath
from fastcnn.datafiles.source import Source
from fastcnn.networks.device import UnusableDevice
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.manifest import check_manifest, check_network
from fastcnn.runtime.model import Model
from fastcnn.runtime.packing import PAIRS, pack, unpack
from fastcnn.runtime.writing import json_bytes, locked, remove_partial_files, write_atomically
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.segmenters import Cut
from fastcnn.text.tokenizer import CUSTOM, Tokenizer
from fastcnn.text.vocabulary import Vocabulary

FORMAT = "fastcnn-classifier"
FORMAT_VERSION = 3
MANIFEST = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_DTYPES = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"},
    **{"I32": "<i4", "U16": "<u2", "I8": "i1", "U8": "u1"},
}
_LOCK = ".fastcnn-saving.lock"


class Occupied(ValueError):
    """Saving would replace something that it was not asked to."""


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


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


def saved_form(model: Model) -> tuple[dict[str, Any], bytes]:
    """What the folder's two files hold: the description, and the weights."""
    arrays = dict(model.weights())
    try:
        check_network(model.architecture, arrays)
    except ValueError as error:
        raise ValueError(
            f"the network was changed so that it could not be loaded: {error}"
        ) from None
    if isinstance(model.encoder, Vocabulary):
        arrays[PAIRS] = model.encoder.pairs
    weights = safetensors.numpy.save(pack(arrays))
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": fastcnn.__version__,
        "weights": _weights_name(weights),
        "labels": dataclasses.asdict(model.labels),
        "network": model.architecture,
        "max_length": model.max_length,
        "source": dataclasses.asdict(model.source),
        "settings": model.settings,
        "history": model.history,
        "text": describe_text(model),
    }
    return manifest, weights


def saved_size(model: Model) -> int:
    """The bytes in the folder that `save` writes."""
    manifest, weights = saved_form(model)
    return len(json_bytes(manifest)) + len(weights)


def save(model: Model, folder: StrPath, replace: bool = True) -> None:
    holds_model(folder)
    manifest, weights = saved_form(model)
    folder, name, description = Path(folder), manifest["weights"], json_bytes(manifest)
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
    _upgrade(manifest, folder)
    return manifest


def _upgrade(manifest: dict[str, Any], origin: object) -> None:
    """Rewrite an earlier format's description as today's."""
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{origin} is damaged: format_version is {version!r:.60}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{origin} has model format {version}, but fastcnn {fastcnn.__version__} reads only "
            f"formats up to {FORMAT_VERSION}; upgrade fastcnn"
        )
    if version == 1 and isinstance(text := manifest.get("text"), dict):
        text["normalization"] = None


def _read_weights(folder: Path, name: str) -> bytes:
    if not _WEIGHTS.fullmatch(name):
        raise ValueError(f"weights is {name!r:.60}, not the name of a weights file")
    try:
        weights = (folder / name).read_bytes()
    except FileNotFoundError:
        raise ValueError(f"{name} is missing") from None
    if _weights_name(weights) != name:
        raise ValueError(f"{name} is cut short or altered")
    return weights


def _arrays(weights: bytes) -> dict[str, Any]:
    """A network that its user gave another floating-point type is read as float32."""
    arrays = {}
    for name, tensor in safetensors.deserialize(weights):
        array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        if tensor["dtype"] == "BF16":  # the high half of a float32
            array = (array.astype(np.uint32) << 16).view(np.float32)
        arrays[name] = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    return unpack(arrays)


def _read_files(folder: Path) -> tuple[dict[str, Any], bytes]:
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


def load(folder: StrPath, cut: Cut | None = None, **placement: Any) -> Model:
    """`placement` is the model's `device` and `memory_budget`."""
    return _checked_model(folder, *_read_files(Path(folder)), cut, placement)


def from_saved_form(
    manifest: dict[str, Any], weights: bytes, cut: Cut | None, placement: dict[str, Any]
) -> Model:
    origin = "the pickled model"
    _upgrade(manifest, origin)
    return _checked_model(origin, manifest, weights, cut, placement)


def _checked_model(
    origin: object,
    manifest: dict[str, Any],
    weights: bytes,
    cut: Cut | None,
    placement: dict[str, Any],
) -> Model:
    text = manifest.get("text")
    is_custom = isinstance(text, dict) and text.get("tokenizer") == CUSTOM
    if is_custom and not callable(cut):
        raise ValueError(
            f"{origin} was trained with a tokenizer function, and code is never saved; pass it "
            "again, as fastcnn.load(path, tokenizer=...) or --tokenizer module:function"
        )
    if cut is not None and not is_custom:
        raise ValueError(f"{origin} has its own tokenizer, so another cannot be given")
    try:
        return _assemble(manifest, _arrays(weights), cut, placement)
    except UnusableDevice:
        raise
    except KeyError as error:
        raise ValueError(f"{origin} is damaged: {error} is missing") from None
    except (TypeError, ValueError, IndexError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{origin} is damaged: {' '.join(str(error).split())}") from None


def _assemble(
    manifest: dict[str, Any], arrays: dict[str, Any], cut: Cut | None, placement: dict[str, Any]
) -> Model:
    check_manifest(manifest)
    architecture, text, pairs = manifest["network"], manifest["text"], arrays.pop(PAIRS, None)
    check_network(architecture, arrays)
    encoder: Vocabulary | CharEncoder
    if pairs is None:
        encoder = CharEncoder(**text["characters"])
        fits = encoder.alphabet_size == architecture["alphabet_size"]
    else:
        words = (text["stop_words"], text["dictionary"])
        tokenizer = Tokenizer(text["tokenizer"], *words, cut, text["normalization"] == "NFC")
        encoder = Vocabulary(tokenizer, text["tokens"], pairs)
        fits = len(encoder) == architecture["vocab_size"]
    if not fits:
        raise ValueError("its vocabulary does not fit its weights")
    layout = manifest["source"]["layout"]
    source = Source(layout and Layout(**layout), manifest["source"]["class_names"])
    records = (Labels(**manifest["labels"]), manifest["settings"], manifest["history"], source)
    return Model(encoder, manifest["max_length"], architecture, arrays, *records, **placement)

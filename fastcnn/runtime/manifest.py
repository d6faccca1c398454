"""Checks of a model's description against its weights, made before anything is built from it."""

import sys
from collections.abc import Mapping
from typing import Any

from fastcnn.networks.architecture import FAMILIES, LINEAR, PRIOR, TABLE, TEXTCNN
from fastcnn.runtime.labels import INDICATOR, SETS, SINGLE, Label
from fastcnn.runtime.scorer import Arrays

_TEXTCNN_KEYS = {"vocab_size", "embed_dim", "kernel_sizes", "num_filters", "padding", "linear"}
_CHARACTER_KEYS = {"alphabet_size", "length"}
_WEIGHTS_PER_CHARACTER = 4096  # at least, in every character network's head


def _require(holds: object, key: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{key} is {value!r:.60}, not {wanted}")


def _count(key: str, value: Any, least: int = 1, most: int = sys.maxsize // 4) -> int:
    limits = f"from {least}" + (f" to {most:,}" if type(value) is int and value > most else "")
    _require(type(value) is int and least <= value <= most, key, value, f"a whole number {limits}")
    return value


def _strings(key: str, value: Any) -> None:
    _require(
        type(value) is list and set(map(type, value)) <= {str}, key, value, "a list of strings"
    )


def _for_each_width(key: str, value: Any, widths: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * widths
    _require(len(values) == widths, key, value, "one number for each width")
    return values


def _textcnn_shapes(network: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    widths = network["kernel_sizes"]
    _require(
        isinstance(widths, list | tuple) and widths, "kernel_sizes", widths, "a list of widths"
    )
    rows, dim = (_count(key, network[key]) for key in ("vocab_size", "embed_dim"))
    counts, pads = (_for_each_width(k, network[k], len(widths)) for k in ("num_filters", "padding"))
    shapes: dict[str, tuple[int, ...]] = {TABLE: (rows, dim)}
    for index, (width, count, pad) in enumerate(zip(widths, counts, pads, strict=True)):
        shape = (_count("num_filters", count), 1, _count("kernel_sizes", width), dim)
        shapes |= {f"convs.{index}.weight": shape, f"convs.{index}.bias": (count,)}
        _count("padding", pad, 0, width - 1)
    classes = network["num_classes"]
    if network.get("linear"):
        shapes |= {LINEAR: (rows, classes), PRIOR: (classes,)}
    return shapes | {"fc.weight": (classes, sum(counts)), "fc.bias": (classes,)}


def check_network(network: Mapping[str, Any], weights: Arrays) -> None:
    """Raise unless `network` describes these weights, so that building it costs what they do."""
    family, dropout = network["family"], network["dropout"]
    _require(family in FAMILIES, "family", family, f"one of {', '.join(FAMILIES)}")
    keys = {
        "family",
        "num_classes",
        "dropout",
        *(_TEXTCNN_KEYS if family == TEXTCNN else _CHARACTER_KEYS),
    }
    _require(network.keys() <= keys, "network", sorted(network.keys() - keys), "known settings")
    _require(type(dropout) in (int, float) and 0 <= dropout <= 1, "dropout", dropout, "from 0 to 1")
    _count("num_classes", network["num_classes"])
    found = {name: tuple(array.shape) for name, array in weights.items()}
    if family == TEXTCNN:
        expected = _textcnn_shapes(network)
    else:
        size = sum(array.size for array in weights.values())
        _count("length", network["length"], 1, size // _WEIGHTS_PER_CHARACTER)
        filters, _, width = found["convs.0.weight"]
        first = (filters, _count("alphabet_size", network["alphabet_size"]), width)
        expected = found | {"convs.0.weight": first, "output.bias": (network["num_classes"],)}
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise ValueError(f"{name} has the shape {found.get(name)}, not {expected.get(name)}")


def check_manifest(manifest: Mapping[str, Any]) -> None:
    """All but the network."""
    for key in ("labels", "network", "text", "source", "settings"):
        _require(isinstance(manifest[key], dict), key, manifest[key], "an object")
    _require(isinstance(manifest["history"], list), "history", manifest["history"], "a list")
    labels, network, text = manifest["labels"], manifest["network"], manifest["text"]
    classes, form = labels["classes"], labels["form"]
    is_list = isinstance(classes, list) and all(isinstance(label, Label) for label in classes)
    _require(is_list and len(set(classes)) == len(classes), "classes", classes, "distinct labels")
    _require(form in (SINGLE, SETS, INDICATOR), "form", form, f"{SINGLE}, {SETS} or {INDICATOR}")
    _require(
        type(labels["may_be_empty"]) is bool, "may_be_empty", labels["may_be_empty"], "a boolean"
    )
    if len(classes) != network["num_classes"]:
        raise ValueError("its labels do not fit its weights")
    if (cutoffs := labels.get("cutoffs")) is not None:
        fits = type(cutoffs) is list and len(cutoffs) == len(classes)
        are_numbers = fits and all(type(x) in (int, float) and abs(x) < 1e30 for x in cutoffs)
        _require(are_numbers, "cutoffs", cutoffs, "a number for each class")
    max_length = _count("max_length", manifest["max_length"])
    if network["family"] == TEXTCNN:
        for key in ("tokens", "stop_words", "dictionary"):
            _strings(key, text[key])
        form = text["normalization"]
        _require(form in ("NFC", None), "normalization", form, '"NFC" or null')
    elif not max_length == network["length"] == text["characters"]["length"]:
        raise ValueError("max_length differs from the length of its network or its encoder")
    names, layout = manifest["source"]["class_names"], manifest["source"]["layout"]
    _require(isinstance(names, dict), "class_names", names, "an object")
    for key in ("columns", "text_columns", "label_columns") if layout is not None else ():
        _strings(key, layout[key])
    for key in ("delimiter", "label_separator") if layout is not None else ():
        _require(
            layout[key] is None or (type(layout[key]) is str and layout[key]),
            key,
            layout[key],
            "a string",
        )

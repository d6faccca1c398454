"""Between a model's arrays and the smaller ones that a compressed model's file holds.

Packing never changes a value. It is `compress` that rounds a model so that it packs well.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import TABLE
from fastcnn.runtime.compressed_table import CompressedTable

PAIRS = "vocabulary.pairs"
_SCALES = ".scales"
_TABLE_PARTS = {
    **{"grades": np.uint8, "bits": np.uint8, "steps": np.float32},
    **{"scales": np.float16, "codes": np.uint8, "basis": np.float16},
}


def _narrowed(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """A byte for each weight, and a scale for each output."""
    largest = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    # With a scale of 16 significant bits every product is exact, so narrowing the result again
    # finds the same bytes and scales.
    fractions, exponents = np.frexp(largest / 127)
    scales = np.ldexp(np.ceil(fractions * 2**16), exponents - 16)
    return np.round(weight / np.where(scales, scales, 1)).astype(np.int8), scales


def rounded(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """The nearest weights that pack into a byte each."""
    codes, scales = _narrowed(weight)
    return codes * scales


def _is_rounded(weight: NDArray[Any]) -> bool:
    if weight.dtype != np.float32 or weight.ndim < 2:
        return False
    parts = (weight[-1:], weight)  # one row is enough to turn nearly every other array away
    return all(np.isfinite(part).all() and np.array_equal(rounded(part), part) for part in parts)


def pack(arrays: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    packed: dict[str, NDArray[Any]] = {}
    is_compressed = isinstance(arrays.get(TABLE), CompressedTable)
    for name, array in arrays.items():
        if isinstance(array, CompressedTable):
            for part, dtype in _TABLE_PARTS.items():
                packed[f"embedding.{part}"] = getattr(array, part).astype(dtype, copy=False)
        elif name == PAIRS and is_compressed and array.max(initial=0) < 2**16:
            packed[name] = array.astype(np.uint16)
        elif _is_rounded(array):
            packed[name], packed[name + _SCALES] = _narrowed(array)
        else:
            packed[name] = array
    return {name: np.ascontiguousarray(array) for name, array in packed.items()}


def unpack(packed: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Floats must have been widened to float32 already."""
    arrays: dict[str, Any] = dict(packed)
    for name, array in packed.items():
        if name == PAIRS:
            arrays[name] = array.astype(np.int32, casting="safe", copy=False)
        elif array.dtype == np.int8:
            scales = arrays.pop(name + _SCALES)
            if scales.shape != (len(array), *[1] * (array.ndim - 1)):
                raise ValueError(f"{name + _SCALES} does not have one scale for each output")
            arrays[name] = array * scales
    if "embedding.codes" in arrays:
        parts = {part: arrays.pop(f"embedding.{part}") for part in _TABLE_PARTS}
        arrays[TABLE] = CompressedTable(**parts, firsts=np.ascontiguousarray(arrays[PAIRS][:, 0]))
    return arrays

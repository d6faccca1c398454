"""Fitting an embedding table into a number of bytes, with the least change to the logits.

1. Turn the vectors into coefficients that are uncorrelated, and in which equal errors move the
   logits equally.
2. Sort the rows into grades by importance: how often a row is met, times its squared size.
3. Give each next bit to the coefficient, in the grade, where it removes the most error.

The method and its constants were chosen on the dev rows of the six accuracy sets.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import TABLE
from fastcnn.runtime.compressed_table import (
    MOST_BITS,
    SPARE_BYTES,
    CompressedTable,
    in_chunks,
    middle_code,
    row_bytes,
)
from fastcnn.text.lexicon import Ids

Floats = NDArray[np.float32]

_GRADES = 16  # for tokens, and as many for pairs; each is a quarter as important as the last
_SPANS = np.geomspace(3, 24, 10, dtype=np.float32)  # tried for the codes, in standard deviations
_SAMPLE_ROWS = 2000  # of a grade, on which the spans are tried
_TINY = 1e-30


def _sensitivity(arrays: Mapping[str, Any]) -> NDArray[np.float64]:
    """S [dim, dim], such that an error e in a vector adds about e S e to the logits' error."""
    layers = [arrays[f"convs.{n}.weight"] for n in range(sum("convs." in k for k in arrays) // 2)]
    effects = np.linalg.norm(arrays["fc.weight"].astype(np.float64), axis=0)
    effects_by_layer = np.split(effects, np.cumsum([len(layer) for layer in layers]))
    taps = np.concatenate(
        [
            (layer * effect[:, None, None, None]).reshape(-1, layer.shape[-1])
            for layer, effect in zip(layers, effects_by_layer, strict=False)
        ]
    )
    return taps.T @ taps


def _basis(sensitivity: NDArray[np.float64], vectors: Floats, frequencies: Floats) -> Floats:
    """Step 1. The result is rounded to float16, as it will be saved."""
    strengths, directions = np.linalg.eigh(sensitivity)
    # The floor keeps the directions that no filter reads within float16's range.
    strengths = np.sqrt(np.maximum(strengths / (strengths[-1] + _TINY), 1e-4))
    spread = np.zeros_like(sensitivity)
    for rows in in_chunks(np.arange(len(vectors)), len(sensitivity)):
        evened = vectors[rows] @ (directions * strengths) * frequencies[rows, None] ** 0.25
        spread += evened.T @ evened
    rotation = np.linalg.eigh(spread)[1][:, ::-1]
    return (rotation.T @ (directions / strengths).T).astype(np.float16).astype(np.float32)


def _levels(values: Floats, bits: NDArray[np.uint8], steps: Floats) -> Floats:
    """The nearest codes, less the middle one."""
    middle = middle_code(bits)
    return np.clip(np.round(values / steps + middle), 0, 2 * middle) - middle


def _unit_rows(coefficients: Floats, deviations: Floats, bits: NDArray[np.uint8]) -> Floats:
    """Each column, and then each row's stored part, brought to a mean square of 1."""
    values = coefficients / deviations * (bits > 0)
    squares = np.square(values).sum(1, keepdims=True) / max(int(np.count_nonzero(bits)), 1)
    return values / np.sqrt(squares + _TINY)


class TableCoder:
    def __init__(self, arrays: Mapping[str, Any], firsts: Ids) -> None:
        vectors = np.array(arrays[TABLE], np.float32)
        rows, dim = vectors.shape
        tokens = rows - len(firsts)
        vectors[tokens:] -= vectors[firsts]  # training starts a pair from its first token
        # Tokens and pairs are each in order of frequency, so Zipf's law stands in for the counts.
        ranks = np.concatenate([np.arange(tokens), np.arange(len(firsts))])
        frequencies = (1 / (ranks + 10)).astype(np.float32)

        self._firsts = np.ascontiguousarray(firsts)
        self._basis = _basis(_sensitivity(arrays), vectors, frequencies)
        inverse = np.linalg.inv(self._basis.astype(np.float64)).astype(np.float32)
        self._coefficients = vectors @ inverse

        sizes = np.einsum("ij,ij->i", self._coefficients, self._coefficients)
        importance = np.log2(frequencies * sizes + _TINY) / 2
        grades = np.minimum(importance.max() - importance, _GRADES - 1).astype(np.uint8)
        grades[tokens:] += _GRADES
        used, numbers = np.unique(grades, return_inverse=True)
        self._grades = numbers.astype(np.uint8)
        self._members = [np.flatnonzero(grades == grade) for grade in used]
        self._deviations, self._wanted_bits = np.empty((2, len(used), dim), np.float32)
        for grade, members in enumerate(self._members):
            squares = np.square(self._coefficients[members])
            self._deviations[grade] = np.sqrt(squares.mean(0) + _TINY)
            error = frequencies[members] @ squares / len(members)  # if nothing were stored
            self._wanted_bits[grade] = np.log2(error + _TINY) / 2  # a bit quarters the error

    def _share_bits(self, code_bytes: int) -> NDArray[np.uint8]:
        """Step 3: all get the bits that they want plus one amount, the largest that fits."""
        counts = np.bincount(self._grades)

        def bits_with(extra: float) -> NDArray[np.uint8]:
            return np.clip(self._wanted_bits + extra, 0, MOST_BITS).astype(np.uint8)

        fits, too_much = -128.0, 128.0  # beyond the exponents of float32
        while too_much - fits > 1e-4:
            extra = (fits + too_much) / 2
            if counts @ row_bytes(bits_with(extra)) <= code_bytes:
                fits = extra
            else:
                too_much = extra
        return bits_with(fits)

    def _unit_steps(self, grade: int, bits: NDArray[np.uint8]) -> Floats:
        """For each column, the step that best trades rounding against clipping."""
        members = self._members[grade]
        sample = self._coefficients[members[:: len(members) // _SAMPLE_ROWS + 1]]
        values = _unit_rows(sample, self._deviations[grade], bits)
        tried = _SPANS[:, None] / np.exp2(bits, dtype=np.float32)
        errors = [np.square(_levels(values, bits, step) * step - values).sum(0) for step in tried]
        return tried[np.argmin(errors, 0), np.arange(len(bits))]

    def table(self, code_bytes: int) -> CompressedTable:
        """The most faithful table whose codes take no more than `code_bytes`."""
        all_bits = self._share_bits(code_bytes)
        sizes = row_bytes(all_bits)[self._grades]
        all_steps, scales = np.empty_like(self._deviations), np.empty(len(sizes), np.float16)
        codes, starts = np.zeros(sizes.sum() + SPARE_BYTES, np.uint8), np.cumsum(sizes) - sizes
        for grade, (bits, deviations) in enumerate(zip(all_bits, self._deviations, strict=True)):
            unit_steps = self._unit_steps(grade, bits)
            all_steps[grade] = unit_steps * deviations
            is_stored = np.arange(MOST_BITS) < bits[:, None]
            for rows in in_chunks(self._members[grade], len(bits)):
                exact = self._coefficients[rows] * (bits > 0)
                levels = _levels(_unit_rows(exact, deviations, bits), bits, unit_steps)
                # The scale that keeps a row's length along its true direction. Least squares would
                # shorten every row, and errors that all lean one way add up.
                overlap = (levels * all_steps[grade] * exact).sum(1)
                scales[rows] = np.square(exact).sum(1) / (overlap + _TINY)
                whole = (levels + middle_code(bits)).astype(np.uint8)
                stream = np.unpackbits(whole[..., None], 2, bitorder="little")[:, is_stored]
                packed = np.packbits(stream, 1, bitorder="little")
                codes[starts[rows, None] + np.arange(packed.shape[1])] = packed
        parts = (all_bits, all_steps, scales.astype(np.float32), codes, self._basis, self._firsts)
        return CompressedTable(self._grades, *parts)

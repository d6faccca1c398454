"""An embedding table in a few bits for each weight, whose rows are decoded one at a time.

docs/model-format.md gives the layout, and compression.py chooses what goes in it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.lexicon import Ids

MOST_BITS = 8
SPARE_BYTES = 2  # after the last row, so that every code can be read as two bytes
_WEIGHTS_PER_CHUNK = 1 << 19


def row_bytes(bits: NDArray[np.uint8]) -> NDArray[np.int64]:
    return (bits.sum(-1, dtype=np.int64) + 7) // 8


def middle_code(bits: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The code that would stand for 0. It lies between two, so that even one bit is of use."""
    return (np.exp2(bits, dtype=np.float32) - 1) / 2


def in_chunks(rows: NDArray[Any], dim: int) -> list[NDArray[Any]]:
    return np.array_split(rows, len(rows) * dim // _WEIGHTS_PER_CHUNK + 1)


@dataclass(frozen=True, eq=False)
class CompressedTable:
    """A row is its coefficients times `basis`; a pair adds its first token's coefficients.

    Rows of like importance share a *grade*, which says how finely each coefficient is stored:
    coefficient = (code - middle code) * the grade's step * the row's scale.
    """

    grades: NDArray[np.uint8]  # [rows]
    bits: NDArray[np.uint8]  # [grades, dim]
    steps: NDArray[np.float32]  # [grades, dim]
    scales: NDArray[np.float32]  # [rows]
    codes: NDArray[np.uint8]  # each row's codes, lowest bit first, from a new byte
    basis: NDArray[np.float32]  # [dim, dim]
    firsts: Ids  # [pairs]: the last rows are pairs, and these are their first tokens

    def __post_init__(self) -> None:
        """Native code follows these arrays without looking, so a damaged file must stop here."""
        (rows, dim), kinds = self.shape, len(self.bits)
        for name, dtype, shape, end in (
            ("bits", np.uint8, (kinds, dim), MOST_BITS + 1),
            ("grades", np.uint8, (rows,), kinds),
            ("steps", np.float32, (kinds, dim), np.inf),
            ("scales", np.float32, (rows,), np.inf),
            ("firsts", np.int32, (len(self.firsts),), rows - len(self.firsts)),
        ):
            array = getattr(self, name)
            is_laid_out = array.dtype == dtype and array.shape == shape
            if not is_laid_out or not ((array >= 0) & (array < end)).all():
                raise ValueError(f"the compressed table's {name} do not fit the rest of it")
        if self.basis.dtype != np.float32 or self.basis.shape != (dim, dim):
            raise ValueError("the compressed table's basis is not a square of floats")
        size = row_bytes(self.bits)[self.grades].sum() + SPARE_BYTES
        if self.codes.dtype != np.uint8 or self.codes.shape != (size,):
            raise ValueError(f"the compressed table's codes are not {size:,} bytes")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.grades), len(self.basis)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Each row's first byte in `codes`."""
        sizes = row_bytes(self.bits)[self.grades]
        return np.cumsum(sizes) - sizes

    def _coefficients(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        grades, widths = self.grades[ids], self.bits.astype(np.int32)
        byte, shift = np.divmod(np.cumsum(widths, 1, dtype=np.int32) - widths, 8)
        places = self.starts[ids, None] + byte[grades]
        words = self.codes[places] | self.codes[places + 1].astype(np.int32) << 8
        codes = (words >> shift[grades]) & ((1 << widths) - 1)[grades]
        levels = codes.astype(np.float32) - middle_code(self.bits)[grades]
        return levels * self.steps[grades] * self.scales[ids, None]

    def __getitem__(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        """[len(ids), dim], for a one-dimensional array of ids."""
        coefficients, tokens = self._coefficients(ids), len(self.grades) - len(self.firsts)
        pairs = np.flatnonzero(ids >= tokens)
        coefficients[pairs] += self._coefficients(self.firsts[ids[pairs] - tokens])
        return coefficients @ self.basis

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        table = np.empty(self.shape, dtype or np.float32)
        for ids in in_chunks(np.arange(len(table)), len(self.basis)):
            table[ids] = self[ids]
        return table

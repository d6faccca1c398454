"""Rows of ids of differing lengths, and padded batches of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.lexicon import Ids

_POSITIONS_PER_BATCH = 1 << 17


@dataclass(frozen=True)
class Ragged:
    """The ids of many texts, end to end."""

    ids: Ids
    lengths: Ids
    cut: int = 0  # how many of the texts went on past a limit

    def __len__(self) -> int:
        return len(self.lengths)

    def __add__(self, other: "Ragged") -> "Ragged":
        ids, lengths = np.append(self.ids, other.ids), np.append(self.lengths, other.lengths)
        return Ragged(ids, lengths, self.cut + other.cut)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def clipped(self, limit: int) -> "Ragged":
        """Without the last id of each row that has `limit` + 1."""
        longer = self.lengths > limit
        if not (cut := int(np.count_nonzero(longer))):
            return self
        ids = np.delete(self.ids, self.starts[longer] + limit)
        return Ragged(ids, np.minimum(self.lengths, limit), cut)

    def take(self, rows: NDArray[np.int64]) -> "Ragged":
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return Ragged(self.ids[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)

    def part(self, rows: slice) -> "Ragged":
        lengths, start = self.lengths[rows], self.starts[rows.start]
        return Ragged(self.ids[start : start + lengths.sum()], lengths)

    def padded(self, max_length: int, margin: int) -> Ids:
        """[texts, width], with `margin` pads after the longest text, up to `max_length`.

        Once a filter's width of padding follows a text, more adds no new window. So with that
        margin a text scores as it would padded to `max_length`, whatever else is in its batch.
        """
        width = min(max_length, self.longest + margin)
        batch = np.zeros((len(self), width), np.int32)  # PAD is 0
        batch[np.arange(width, dtype=np.int32) < self.lengths[:, None]] = self.ids
        return batch

    def batches(self, max_length: int, margin: int, most_rows: int) -> Iterator[tuple[slice, Ids]]:
        """Consecutive rows and their `padded` ids, of which each batch has a bounded number."""
        width = min(self.longest + margin, max_length)
        step = min(_POSITIONS_PER_BATCH // width + 1, most_rows)
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            yield rows, (self if step >= len(self) else self.part(rows)).padded(max_length, margin)

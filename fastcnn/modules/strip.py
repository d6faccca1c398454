"""The layout that lets a stack of convolutions skip blank tails.

Past a text's last character, every layer's output is one constant vector. So each layer runs on a
single strip: every text's live prefix with the few blanks its last windows read, and one blank
window that gives the next layer's constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_BUCKET_BITS = 6


@dataclass
class _Rows:
    """Where the texts lie among one layer's output rows."""

    starts: Indices
    live: Indices
    blank: int

    def pick(self, counts: Indices) -> Indices:
        """The rows of the first `counts[b]` positions of each text in turn."""
        text = np.repeat(np.arange(len(counts)), counts)
        position = np.arange(len(text)) - (np.cumsum(counts) - counts)[text]
        return np.where(position < self.live[text], self.starts[text] + position, self.blank)


def plan_strips(
    live: Indices, length: int, layers: Sequence[tuple[int, int]]
) -> tuple[list[Indices], Indices]:
    """For each (width, pool) layer, the rows of the previous output that make up its strip.

    The first layer's rows are those of the flattened ids with one blank appended. Also returns the
    last output's row for each position of each text, [B, positions].
    """
    batch = len(live)
    rows = _Rows(np.arange(batch) * length, live, batch * length)
    strips = []
    for width, pool in layers:
        length = (length - width + 1) // pool
        live = np.minimum(-(-rows.live // pool), length)
        # Texts start on multiples of the pool, so that one pooling serves the whole strip.
        margin = -(-(width - 1) // pool)
        sizes = np.where(live > 0, live + margin, 0)
        strip = rows.pick(sizes * pool)
        blanks = _bucket(len(strip) + (1 + margin) * pool) - len(strip)
        strips.append(np.concatenate([strip, np.full(blanks, rows.blank)]))
        rows = _Rows(np.cumsum(sizes) - sizes, live, int(sizes.sum()))
    return strips, rows.pick(np.full(batch, length)).reshape(batch, length)


def _bucket(size: int) -> int:
    """Round up by at most 3%: oneDNN and cuDNN prepare a kernel for each new length."""
    step = 1 << max(size.bit_length() - _BUCKET_BITS, 0)
    return -(-size // step) * step

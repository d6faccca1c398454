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
_FOLD = 256  # outputs per fold; oneDNN's backward pass is up to 4 times slower on one long row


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
    """For each (width, pool) layer, the rows of the previous output that make up its folded strip.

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
        strips.append(_fold(strip, rows.blank, width, pool))
        rows = _Rows(np.cumsum(sizes) - sizes, live, int(sizes.sum()))
    return strips, rows.pick(np.full(batch, length)).reshape(batch, length)


def _fold(strip: Indices, blank: int, width: int, pool: int) -> Indices:
    """Append a blank window, and cut into overlapping rows whose outputs join up again.

    Few shapes result, which matters since oneDNN and cuDNN prepare a kernel for each.
    """
    outputs, grain = len(strip) + pool, 8 * pool
    fold = -(-min(outputs, _FOLD) // grain) * grain
    blanks = -(-outputs // fold) * fold + width - 1 - len(strip)
    padded = np.concatenate([strip, np.full(blanks, blank)])
    return np.lib.stride_tricks.sliding_window_view(padded, fold + width - 1)[::fold]

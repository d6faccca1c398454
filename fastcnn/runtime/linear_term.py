"""The linear term of the default model, in numpy. docs/model-format.md defines it.

csrc/core/predict/linear_term.h and modules/linear_term.py compute the same.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import LINEAR, PRIOR
from fastcnn.text.lexicon import PAD, UNKNOWN, Ids


def length_scales(lengths: Any) -> NDArray[np.float32]:
    """What the sum of a text's weights is multiplied by."""
    return (np.maximum(lengths, 1) ** -0.5).astype(np.float32)


def has_known_token(ids: Ids) -> Any:
    return (ids > UNKNOWN).any(-1)


def with_linear_term(
    arrays: Mapping[str, Any], ids: Ids, logits: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The model's logits for padded `ids`, given those of its filters."""
    if LINEAR not in arrays:
        return logits
    rows = [row[row != PAD] for row in ids]
    terms = [arrays[LINEAR][row].sum(0, np.float64) / max(len(row), 1) ** 0.5 for row in rows]
    return np.where(
        has_known_token(ids)[:, None], logits + np.array(terms, np.float32), arrays[PRIOR]
    )

"""The weights that a TextCNN starts from."""

import math

import numpy as np

from fastcnn.networks.architecture import TABLE, Architecture
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import PAD, UNKNOWN
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.learner import State
from fastcnn.training.recipe import Recipe
from fastcnn.training.textcnn.pretrained import Pretrained

_CACHE_LINE = 16  # floats


def aligned_zeros(*shape: int) -> Floats:
    """Starting on a cache line, which spares the kernels from loads that straddle two."""
    memory = np.zeros(math.prod(shape) + _CACHE_LINE, np.float32)
    start = -memory.ctypes.data // memory.itemsize % _CACHE_LINE
    return memory[start : start + math.prod(shape)].reshape(shape)


def _layer(init: str, shape: tuple[int, ...], random: np.random.Generator) -> tuple[Floats, Floats]:
    """A weight and its bias."""
    inputs, outputs = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    if init == "xavier":
        weight = random.normal(0, math.sqrt(2 / (inputs + outputs)), shape)
    elif init == "kim":
        weight = np.zeros(shape) if len(shape) == 2 else random.uniform(-0.01, 0.01, shape)
    else:
        weight = random.uniform(-1, 1, shape) / math.sqrt(inputs)  # as torch's layers start
    bias = random.uniform(-1, 1, shape[0]) / math.sqrt(inputs) * (init == "torch")
    return weight.astype(np.float32), bias.astype(np.float32)


def _draw_vectors(init: str, rows: Floats, random: np.random.Generator) -> None:
    if init == "kim":
        random.random(out=rows, dtype=np.float32)
        rows -= 0.5
    else:
        random.standard_normal(out=rows, dtype=np.float32)
    rows *= {"kim": 0.5, "small": 0.1}.get(init, 1)


def first_weights(
    recipe: Recipe,
    architecture: Architecture,
    vocabulary: Vocabulary,
    texts: Ragged,
    pretrained: Pretrained | None,
) -> State:
    """By their names in the state dict.

    Unless it is pretrained, the row of a pair is zero, as is that of a token not in `texts`.
    """
    random, dim = np.random.default_rng([recipe.seed, 2]), recipe.embed_dim
    widths, counts = recipe.kernel_sizes, recipe.num_filters
    counts = (counts,) * len(widths) if isinstance(counts, int) else counts
    if len(counts) != len(widths):
        raise ValueError(f"num_filters has {len(counts)} values for {len(widths)} kernel sizes")
    shapes: dict[str, tuple[int, ...]] = {
        f"convs.{index}": (count, 1, width, dim)
        for index, (count, width) in enumerate(zip(counts, widths, strict=True))
    }
    shapes["fc"] = (architecture["num_classes"], sum(counts))

    weights = {TABLE: aligned_zeros(architecture["vocab_size"], dim)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"], weights[f"{name}.bias"] = _layer(recipe.init, shape, random)
    table, firsts = weights[TABLE], vocabulary.first_tokens()
    rows, is_met = table[: len(vocabulary.tokens)], np.zeros(len(vocabulary.tokens), bool)
    is_met[firsts[texts.ids]] = True
    _draw_vectors(recipe.init, rows, random)
    deviation, rows[~is_met] = rows[:1000].std(), 0
    if pretrained is not None:
        # Tokens without a vector start at the scale of those with one.
        rows *= np.sqrt(np.square(pretrained.vectors).mean()) / deviation
        table[pretrained.ids] = pretrained.vectors
        pairs = pretrained.ids[pretrained.ids >= len(rows)]
        table[pairs] -= table[firsts[pairs]]  # a pair's row is added to its first token's
    rows[[PAD, UNKNOWN]] = 0
    return weights

"""The settings that a run starts from: a published recipe, or one that suits the data."""

import math
from typing import Any

_CHINESE_STOP_WORDS = (
    *"的了和与及或是在也都就而且但把被让给对从向于之其这那吗呢吧啊呀着过得地",
    *'，。、；：？！“”‘’（）《》【】…—·"-',
)
_WIDE = {"kernel_sizes": (2, 3, 4), "num_filters": 256, "check_every": 100, "patience": 10}
PRESETS: dict[str, dict[str, Any]] = {
    "thucnews": {**_WIDE, "tokenizer": "char", "max_length": 32, "batch_size": 128},
    "cnews": {
        **_WIDE,
        **{"tokenizer": "jieba", "max_length": 256, "max_tokens": 100_000, "init": "xavier"},
        **{"batch_size": 32, "learning_rate": 1e-5, "epoch_decay": 0.9, "dropout": 0.4},
    },
    "headlines": {
        **{"tokenizer": "jieba", "stop_words": _CHINESE_STOP_WORDS, "max_length": 75},
        **{"embed_dim": 150, "learning_rate": 5e-5, "epochs": 5},
    },
    "kim": {
        **{"tokenizer": "english", "padding": 4, "init": "kim", "max_norm": 3.0, "epochs": 25},
        **{"optimizer": "adadelta", "learning_rate": 1.0, "select": "accuracy", "patience": 8},
    },
}
CHARACTER_MODEL = {
    **{"max_length": 1014, "batch_size": 128, "epochs": 5, "learning_rate": 5e-4},
    **{"optimizer": "muon", "schedule": "linear", "patience": 3, "dev_fraction": 0.05},
}
MOST_PAIRS = 100_000
# No text is met twice, so none can be learned by heart, and each must teach all that it can.
_ONE_EPOCH = {
    **dict.fromkeys(("dropout", "token_dropout", "pair_dropout", "adversarial"), 0.0),
    **{"learning_rate": 5e-3, "embedding_learning_rate": 0.1},
}


def default_dev_fraction(rows: int) -> float:
    return min(0.05, 2000 / rows)


def default_pair_min_count(tokens: int) -> int:
    return 1 if tokens < 100_000 else 2 if tokens < 500_000 else 4


def default_linear_share(rows: int, has_vectors: bool) -> float:
    """The filters earn more of a say with more rows, or with pretrained vectors."""
    share = min(max(0.67 - 0.05 * math.log2(rows / 5000), 0.4), 0.67)
    return round(min(share, 0.5) if has_vectors else share, 2)


def pretrained_settings(defaults: dict[str, Any], uses: float) -> dict[str, Any]:
    """With few `uses` of the average token, vectors barely move, and stay like unseen words'."""
    rate = defaults["embedding_learning_rate"] * min(max(uses / 60, 0.14), 1)
    return {**defaults, "embed_dim": 128, "embedding_learning_rate": round(rate, 4)}


def default_settings(
    rows: int, tokens: int, distinct_tokens: int, is_multi: bool, given_epochs: int | None
) -> dict[str, Any]:
    """The recipe for `rows` training texts with `tokens` in all; docs/accuracy.md explains."""
    mean_length = tokens / rows
    # A longer text says the same thing more often, so more of it can be hidden.
    token_dropout = min(max(0.06 * math.log2(max(mean_length, 1) / 7), 0.03), 0.4)
    settings = {
        **{"init": "small", "embed_dim": 128, "kernel_sizes": (1, 2, 3), "padding": 1},
        "num_filters": (128, 96, 64),  # more gain little, and every one costs time in prediction
        **{"optimizer": "adamw", "schedule": "linear", "select": "accuracy", "patience": 8},
        **{"learning_rate": 2e-3, "embedding_learning_rate": 0.05},
        **{"max_pairs": MOST_PAIRS, "pair_min_count": default_pair_min_count(tokens)},
        **{"token_dropout": round(token_dropout, 2), "label_smoothing": 0.0 if is_multi else 0.2},
    }
    if rows < 20_000:
        settings |= {"embed_dim": 64, "dropout": 0.3, "pair_dropout": 0.4, "adversarial": 0.5}
        batch_size, epochs = 32, 5
    else:
        settings |= {"dropout": 0.1, "pair_dropout": 0.1}
        # The second pass doubles the time, and gains only where many tokens are rare.
        settings |= {"adversarial": 0.25 if tokens < 100 * distinct_tokens else 0.0}
        batch_size, epochs = 128, 4 if tokens < 10_000_000 else 2
    if mean_length > 200:
        settings |= {"kernel_sizes": (1, 2), "num_filters": (256, 128), "pair_dropout": 0.1}
    if given_epochs == 1:
        settings |= _ONE_EPOCH
    least_steps = 1000 if is_multi else 400
    epochs = min(max(epochs, round(least_steps / math.ceil(rows / batch_size))), 60)
    return {**settings, "batch_size": batch_size, "epochs": epochs}

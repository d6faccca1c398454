"""Texts with their ids and outputs, against which to check a tokenizer in another language."""

from typing import Any

import numpy as np

from fastcnn.runtime.model import Model
from fastcnn.text.vocabulary import RESERVED, Vocabulary

# Model-written. Each has something that a port is likely to get wrong.
_TEXTS = (
    "",
    " \t\r\n\u3000",
    "The team's new chip doesn’t cost $1,299.50 (or 12.5%), it'll be rock'n'roll: 'cheap'!",
    "银行行长在重庆说，NBA球员李小禾买了3台iPhone15。",
    "ＡＩ　ｃｈｉｐｓ① ½ ㎏ ﬁne İSTANBUL Straße ΟΔΟΣ Привет",
    "Café cafe\u0301 \u1112\u1161\u11ab국어 にほんご ภาษาไทย हिन्दी",
    "😀 👨\u200d👩\u200d👧 🇫🇷 𠮷野 zero\u200bwidth soft\u00adhyphen no\u00a0break bell\x07",
    "<PAD> <UNK> a_b c++ e-mail@host.example",
    "球队在决赛中夺冠" * 60 + "，" + "the final game " * 30,
)
_SAMPLES = 12  # of each list in the vocabulary
_LONGEST = 20_000  # tokens; a model that reads more gets no text that is too long for it


def _texts_for(model: Model) -> list[str]:
    """The fixed texts, then ones that meet this model's own tokens, pairs and length."""
    vocabulary, repeats = model.encoder, min(model.max_length, _LONGEST) // 2 + 2
    if not isinstance(vocabulary, Vocabulary):
        return [*_TEXTS, "a b" * repeats]
    tokens, tokenizer = vocabulary.tokens, vocabulary.tokenizer
    lists = (
        tokens[len(RESERVED) :],
        [f"{tokens[first]} {tokens[second]}" for first, second in vocabulary.pairs.tolist()],
        [f"{word} {tokens[-1]}" for word in tokenizer.stop_words],
        [entry.partition(" ")[0] for entry in tokenizer.dictionary],
    )
    samples = [" ".join(some[:: len(some) // _SAMPLES + 1]) for some in lists if some]
    return [*_TEXTS, *samples, f"{tokens[-1]} {tokens[len(tokens) // 2]} " * repeats]


def ids_of(model: Model, text: str) -> list[int]:
    """What the graph takes for a text, without padding."""
    if isinstance(model.encoder, Vocabulary):
        return model.encoder.encode([text], model.max_length).ids.tolist()
    return np.trim_zeros(model.encoder.encode_ragged([text]).ids, "b").tolist()


def worked_examples(model: Model) -> list[dict[str, Any]]:
    examples = []
    for text in _texts_for(model):
        (logits,) = model.logits([text], workers=1)
        example: dict[str, Any] = {"text": text}
        if isinstance(model.encoder, Vocabulary):
            example["tokens"] = model.encoder.tokenizer(text, model.max_length)
        else:
            example["characters"] = model.encoder.normalize(text)
        scores = {"logits": logits, "probabilities": model.labels.probabilities(logits)}
        example["ids"] = ids_of(model, text)
        example |= {name: rows[0].astype(float).round(6).tolist() for name, rows in scores.items()}
        examples.append(example | {"labels": model.labels.decide(logits)[0]})
    return examples

"""Starting a TextCNN from vectors that were learned elsewhere: a file's, or an encoder's."""

from dataclasses import dataclass

import numpy as np

from fastcnn.datafiles.vectors import read_vectors
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import Ids
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import RESERVED, Vocabulary
from fastcnn.training.recipe import Choices
from fastcnn.training.reporter import Reporter
from fastcnn.training.textcnn.pretrained.encoder import encoder_vectors
from fastcnn.training.textcnn.pretrained.words import Words

_DIRECTIONS = 128  # more gained nothing
_ENCODER_NORM = 3.0  # the length of its vectors, near that of word2vec's
_LEAST_COVERED = 0.7
_TINY = 1e-12


@dataclass(frozen=True)
class Pretrained:
    """A row for each of `ids`: `vectors` start the table, `directions` serve the linear term."""

    ids: Ids
    vectors: Floats
    directions: Floats


def _principal_parts(vectors: Floats, count: int) -> Floats:
    """At most `count` columns that say most about how the words differ, in rows of about length 1.

    The strongest directions are damped, since they tell more of a word's form than of its meaning.
    """
    centred = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _TINY)
    centred -= centred.mean(0)
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    axes *= (variances.clip(0) + 0.1 * variances.mean() + _TINY) ** -0.25
    parts = centred @ axes[:, : -count - 1 : -1].astype(np.float32)
    return parts / np.float32(np.sqrt(np.square(parts).sum(1).mean()) + _TINY)


def with_pretrained(
    words: Words, texts: Ragged, choices: Choices, reporter: Reporter
) -> tuple[Vocabulary, Pretrained]:
    """The vocabulary with the unseen words that have a vector, and the vectors."""
    if (source := choices["encoder"]) is not None:
        found = encoder_vectors(source, words)
    else:
        found = read_vectors(source := choices["vectors"], words.take, choices["vector_words"])
    old, (vocabulary, places) = words.vocabulary, words.widened(found)
    ids = np.array(list(places.values()), np.int32)
    has_vector = np.isin(np.arange(len(old.tokens)), ids)
    if not has_vector.any():
        raise ValueError(f"{source} has a vector for none of the tokens; is it for this tokenizer?")
    vectors = np.stack([found[word] for word in places])
    if choices["encoder"] is None:
        pretrained = Pretrained(ids, vectors, _principal_parts(vectors, _DIRECTIONS))
    else:
        vectors = _principal_parts(vectors, choices["embed_dim"])
        pretrained = Pretrained(ids, _ENCODER_NORM * vectors, vectors)
    covered = has_vector[old.first_tokens()[texts.ids]].mean()
    reporter.say(
        f"{source}: vectors of {vectors.shape[1]} for {has_vector.sum():,} of "
        f"{len(old.tokens) - len(RESERVED):,} tokens, covering {covered:.1%} of the text, and for "
        f"{len(vocabulary) - len(old):,} unseen words"
    )
    if choices["encoder"] is not None and covered < _LEAST_COVERED:
        reporter.notice(
            f"The encoder {source} knows only {covered:.0%} of the text, and may do more harm "
            "than good; choose one for the texts' language"
        )
    return vocabulary, pretrained

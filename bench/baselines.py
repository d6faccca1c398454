"""What fastcnn's accuracy is compared with. Each is tried in a few forms, and the best counts."""

import functools
import random
import tempfile
from pathlib import Path

import numpy as np

from fastcnn.text.tokenizer import Tokenizer, is_unspaced


def _percent(predicted, rows):
    return 100 * float(np.mean([a == row.label for a, row in zip(predicted, rows, strict=True)]))


def svm(train, test):
    """A linear SVM on TF-IDF 1-2-grams: of characters, or of words without and with marks."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    texts, labels = [row.text for row in train], [row.label for row in train]
    forms = [{"analyzer": "char"}] if is_unspaced(texts) else [{}, {"token_pattern": r"\w+|\S"}]
    found = []
    for form in forms:
        features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, **form)
        model = make_pipeline(features, LinearSVC(random_state=0)).fit(texts, labels)
        found.append(_percent(model.predict([row.text for row in test]), test))
    return found


def fasttext(train, test):
    """Without and with bigrams, on fastcnn's tokens, with more epochs for fewer rows."""
    from fasttext import train_supervised

    tokenizer = Tokenizer("char" if is_unspaced([row.text for row in train]) else "english")
    lines = [
        f"__label__{row.label.replace(' ', '_')} {' '.join(tokenizer(row.text))}\n" for row in train
    ]
    texts = [" ".join(tokenizer(row.text)) for row in test]
    names = {f"__label__{row.label.replace(' ', '_')}": row.label for row in train}
    settings = {"epoch": min(max(200_000 // len(train), 5), 100), "lr": 0.5, "dim": 20}
    found = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        path.write_text("".join(random.Random(0).sample(lines, len(lines))), "utf-8")
        for size in (1, 2):
            model = train_supervised(str(path), wordNgrams=size, thread=1, verbose=0, **settings)
            found.append(_percent([names[best] for (best,) in model.predict(texts)[0]], test))
    return found


@functools.cache
def _embedder(name):
    """Gives texts' vectors, computing each only once."""
    from sentence_transformers import SentenceTransformer

    model, known = SentenceTransformer(name), {}

    def embed(rows):
        new = sorted({row.text for row in rows} - known.keys())
        known.update(zip(new, model.encode(new, normalize_embeddings=True), strict=True))
        return np.stack([known[row.text] for row in rows])

    return embed


def whole_encoder(name, train, test):
    """Logistic regression on the encoder's vectors of whole texts, at three penalties."""
    from sklearn.linear_model import LogisticRegression

    known, unknown = _embedder(name)(train), _embedder(name)(test)
    mean = known.mean(0)
    spread = np.linalg.norm(known - mean, axis=1).mean()  # tiny for some encoders
    known, unknown, labels = (
        (known - mean) / spread,
        (unknown - mean) / spread,
        [r.label for r in train],
    )
    models = (LogisticRegression(alpha=a, max_iter=1000).fit(known, labels) for a in (1, 0.1, 0.01))
    return [_percent(model.predict(unknown), test) for model in models]


def baselines(encoder):
    if encoder is None:
        return {"svm": svm, "fasttext": fasttext}
    return {"whole_encoder": functools.partial(whole_encoder, encoder)}

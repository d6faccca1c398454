"""What each route says about a model, as values for JSON."""

from typing import Any

from starlette.exceptions import HTTPException

from fastcnn.classifier import Classifier
from fastcnn.runtime.explain import explain
from fastcnn.runtime.labels import Ranking
from fastcnn.runtime.model import worker_count
from fastcnn.server import MAX_LABELS
from fastcnn.server.queries import Query
from fastcnn.text.tokenizer import CUSTOM, RULES

Record = dict[str, Any]


class Answers:
    def __init__(self, classifier: Classifier) -> None:
        self._model = model = classifier.fitted
        tokenizer = getattr(getattr(model.encoder, "tokenizer", None), "name", None)
        self._labels, self._names = model.labels, model.labels.by_name()
        self._explains = tokenizer is not None
        # A user's tokenizer function may not be thread-safe.
        self.threads = 1 if tokenizer == CUSTOM else worker_count(classifier.workers)
        self.are_quick = tokenizer in RULES and model.device in (None, "cpu")
        self._ranked(["中文 text"], None, None)  # so that no request waits for dictionaries to load

    def _ranked(
        self, texts: list[str], count: int | None, threshold: float | None
    ) -> list[Ranking]:
        # Requests run side by side, each on one worker: with more, a segmenter would fork.
        batches = self._model.logits(texts, workers=1)
        return [row for logits in batches for row in self._labels.ranked(logits, count, threshold)]

    def about(self) -> Record:
        labels = self._labels
        return {
            "labels": labels.classes,
            "multi_label": labels.is_multi,
            "explains": self._explains,
        }

    def predict(self, query: Query) -> list[Record]:
        count = len(query.texts) * min(query.top_k or 1, len(self._labels.classes))
        if query.top_k and count > MAX_LABELS:
            raise HTTPException(
                413, f"texts times top_k is {count:,} labels, over the limit of {MAX_LABELS:,}"
            )
        ranked = self._ranked(query.texts, query.top_k, query.threshold)
        if query.top_k or self._labels.is_multi:
            return [{"labels": labels, "probabilities": shares} for labels, shares in ranked]
        found = ((labels[0], shares[0]) if labels else (None, None) for labels, shares in ranked)
        return [{"label": label, "probability": share} for label, share in found]

    def explain(self, query: Query) -> list[Record]:
        label: Any = query.label
        try:
            explanations = explain(self._model, query.texts, self._names.get(label, label))
        except ValueError as error:  # an unknown label, or a model that has no explanations
            raise HTTPException(400, f"{error!s:.2000}") from None
        return [{**vars(one), "phrases": list(map(vars, one.phrases))} for one in explanations]

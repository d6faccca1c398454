"""Cross-validation: every label is judged by a model that has seen no copy of its text."""

from collections.abc import Mapping

import numpy as np

from fastcnn.auditing.copies import Numbers
from fastcnn.auditing.second_opinion import SecondOpinion
from fastcnn.classifier import Classifier
from fastcnn.runtime.examples import Examples
from fastcnn.runtime.labels import SETS, SINGLE, Label, Labels, Mask
from fastcnn.runtime.metrics import Report
from fastcnn.runtime.mistakes import Mistake, Rescore, find_mistakes
from fastcnn.runtime.scorer import Floats
from fastcnn.training.textcnn.blend import Mixer

_MODELS_SHARE = 0.5  # beside the second opinion's


class CrossValidation:
    """`digests` tell which of the examples are copies. Those with no text take no part."""

    def __init__(self, examples: Examples, labels: Labels, digests: Numbers, seed: int) -> None:
        self._examples, self._labels, self._seed = examples, labels, seed
        self.rows = np.flatnonzero(digests)
        _, firsts, groups = np.unique(digests[self.rows], return_index=True, return_inverse=True)
        self._groups, self._firsts = groups, self.rows[firsts]  # a group is a text's copies
        self.distinct_texts = len(firsts)

        truth = labels.encode([examples.labels[row] for row in self.rows.tolist()])
        owners = np.repeat(groups, truth.lengths)
        owners, classes = np.divmod(
            np.unique(owners * len(labels.classes) + truth.ids), len(labels.classes)
        )
        sizes = np.bincount(classes, minlength=len(labels.classes))
        self.texts_with: Mapping[Label, int] = dict(
            zip(labels.classes, sizes.tolist(), strict=True)
        )
        # A group is dealt by its rarest class, so that every fold has its share of that class.
        self._strata = np.full(len(firsts), -1)
        order = np.lexsort((classes, sizes[classes]))
        labelled, rarest = np.unique(owners[order], return_index=True)
        self._strata[labelled] = classes[order][rarest]

        self._opinion = None
        if not labels.is_multi:
            is_agreed = np.bincount(owners, minlength=len(firsts)) == 1
            texts = [examples.texts[row] for row in self._firsts.tolist()]
            learned = np.where(is_agreed, self._strata, -1)
            self._opinion = SecondOpinion(texts, learned, len(labels.classes))

    def deal(self, folds: int) -> Numbers:
        """The fold of each of `rows`."""
        order = np.random.default_rng(self._seed).permutation(self.distinct_texts)
        order = order[np.argsort(self._strata[order], kind="stable")]
        return (np.argsort(order) % folds)[self._groups]

    def judge(self, classifier: Classifier, is_held: Mask) -> list[Mistake] | None:
        """The mistakes on the held rows; None if the others leave nothing to learn."""
        train = self._examples.take(self.rows[~is_held].tolist())
        form = SETS if self._labels.is_multi else SINGLE
        try:
            known = Labels.of(train.labels, form, []).index
        except ValueError:
            return None
        fold = Classifier(**classifier.get_params())
        if isinstance(weights := vars(fold)["class_weight"], Mapping):
            fold.set_params(class_weight={k: v for k, v in weights.items() if k in known})
        # Sets, since lists of 0 and 1 could pass for a matrix.
        fold.fit(train.texts, [set(row) if form == SETS else row[0] for row in train.labels])
        # Shuffled, because scores are mixed a batch at a time and a file may be sorted by class.
        order = np.random.default_rng(self._seed).permutation(np.flatnonzero(is_held))
        model, held = fold.fitted, self.rows[order].tolist()
        rescore = self._rescorer(model.labels, self._groups[order])
        examples, report = self._examples.take(held), Report(model.labels)
        return find_mistakes(model, examples, fold.workers, report, held, rescore)

    def _rescorer(self, known: Labels, groups: Numbers) -> Rescore | None:
        if (opinion := self._opinion) is None:
            return None
        columns = [self._labels.index[label] for label in known.classes]

        def rescore(batch: slice, logits: Floats) -> Floats:
            scores = opinion.scores(groups[batch])[:, columns]
            return Mixer(logits, scores, False).mix(_MODELS_SHARE, logits, scores)

        return rescore

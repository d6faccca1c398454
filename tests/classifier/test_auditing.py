from itertools import pairwise

import numpy as np
import pandas
import pytest

import fastcnn
from fastcnn import Classifier
from fastcnn.auditing.ranking import likeliest_errors_first
from fastcnn.auditing.second_opinion import SecondOpinion
from fastcnn.runtime.explain import telling_phrases
from fastcnn.runtime.mistakes import Mistake
from tests.classifier.sample import LABELS, TEXTS, topics


@pytest.fixture
def fits(monkeypatch):
    """The classifier and the texts of every training."""
    calls, fit = [], Classifier.fit

    def noting(self, texts, labels):
        calls.append((self, texts))
        return fit(self, texts, labels)

    monkeypatch.setattr(Classifier, "fit", noting)
    return calls


def test_errors_are_the_wrong_predictions_surest_first(fitted):
    labels = [LABELS[-1] if row < 30 else label for row, label in enumerate(LABELS)]
    labels[40] = "unheard of"
    found, predicted = fitted.errors(TEXTS, labels), fitted.predict(TEXTS)
    assert sorted(one.index for one in found) == np.flatnonzero(predicted != labels).tolist()
    shares = fitted.predict_proba([one.text for one in found])
    assert [one.probability for one in found] == pytest.approx(
        sorted(shares.max(1))[::-1], abs=1e-6
    )
    for one, own in zip(found, shares, strict=True):
        assert (one.label, one.predicted) == (labels[one.index], predicted[one.index])
        by_class = dict(zip(fitted.classes_, own, strict=True))
        assert one.label_probability == pytest.approx(by_class.get(one.label, 0), abs=1e-6)
        assert 1 <= len(one.phrases) <= 3
    with pytest.raises(ValueError, match="none of the labels"):
        fitted.errors(TEXTS[:2], [1, 2])


def test_phrases_tell_one_class_from_the_other_and_never_overlap(fitted):
    (phrases,) = telling_phrases(fitted.fitted, TEXTS[:1], [{0: 1, 1: -1}], 5)
    ours, theirs = (
        {(p.start, p.end): p.contribution for p in fitted.explain(TEXTS[:1], label)[0].phrases}
        for label in fitted.classes_[:2]
    )
    gaps = {span: ours[span] - theirs[span] for span in ours if span[1]}
    assert phrases[0].contribution == pytest.approx(max(gaps.values()), abs=1e-5)
    spans = sorted((phrase.start, phrase.end) for phrase in phrases)
    assert all(left[1] <= right[0] for left, right in pairwise(spans))


def test_planted_errors_come_first_in_a_sorted_file(fits):
    texts, labels = topics(900, 6, telling=0.65)
    labels, texts = map(list, zip(*sorted(zip(labels, texts, strict=True)), strict=True))
    truth, planted = list(labels), range(0, 900, 30)
    for row in planted:
        labels[row] = (labels[row] + 1 + row // 30 % 5) % 6
    found = fastcnn.audit(texts, labels)
    first = [one for one in found.suspects[:30] if one.index in planted]
    assert len(first) >= 27
    assert sum(one.predicted == truth[one.index] for one in first) >= 26
    assert all(one.text == texts[one.index] and one.phrases for one in first)
    assert (found.judged, found.rare, found.conflicts, found.overlaps) == (900, [], [], None)
    assert 0.9 < found.agreement < 0.97
    assert [classifier.epochs for classifier, _ in fits] == [1] * 5
    assert fastcnn.audit(texts, labels, workers=2) == found


def test_copies_share_a_fold_and_are_reported(fits):
    texts, labels = topics(60, 3, telling=0.8)
    texts += [text.upper() for text in texts] + [f" {texts[7]}".replace("w", "ｗ"), "", " "]
    labels += [*labels, (labels[7] + 1) % 3, 0, 1]
    with pytest.warns(UserWarning, match="Left out 2 rows with empty text"):
        found = fastcnn.audit(texts, labels, ["new", texts[3].title(), "", texts[3]], folds=3)
    for _, trained in fits:
        for row in range(60):
            assert (texts[row] in trained) == (texts[60 + row] in trained)
        assert (texts[7] in trained) == (texts[120] in trained)
    assert sum(len(trained) for _, trained in fits) == 2 * 121
    assert found.conflicts == [[120, 7, 67]]  # the odd one out first
    assert found.overlaps == [([1, 3], [3, 63])]
    assert found.suspects[0].index == 120
    assert "test text 1; text 3" in str(found)


def test_the_second_opinion_leaves_each_text_out():
    texts, labels = topics(200, 4, telling=0.5)
    classes, rows = np.array(labels), np.arange(200)
    scores = SecondOpinion(texts, classes, 4).scores(rows)
    assert (scores.argmax(1) == classes).mean() > 0.6
    unlearned = SecondOpinion(texts, np.where(rows == 5, -1, classes), 4).scores(rows)
    assert scores[5] == pytest.approx(unlearned[5], rel=0.02)


def test_small_and_close_classes_are_given_the_benefit_of_the_doubt():
    cases = [("small", "a", 0.01), ("b", "a", 0.01), ("c", "a", 0.02), *[("b", "a", 0.4)] * 3]
    mistakes = [
        Mistake(index, "", label, predicted, 1 - chance, chance, label, [])
        for index, (label, predicted, chance) in enumerate(cases)
    ]
    ranked = likeliest_errors_first(mistakes, {"a": 200, "b": 200, "c": 200, "small": 6}, 606)
    assert ranked[0].index == 2


def test_rare_classes_are_listed_apart():
    texts, labels = topics(200, 3, telling=0.8)
    labels = [f"class {label}" for label in labels]
    meant, labels[9] = labels[9], "clas 0"
    found = fastcnn.audit(texts, labels, class_weight={"clas 0": 2})
    assert found.rare_labels == ["clas 0"]
    assert [(one.index, one.predicted) for one in found.rare] == [(9, meant)]
    assert 9 not in [one.index for one in found.suspects]


def test_several_labels_to_a_text():
    (first, ones), (second, others) = (topics(400, 4, seed, telling=0.8) for seed in (0, 1))
    texts = [f"{one} {other}" for one, other in zip(first, second, strict=True)]
    frame = pandas.DataFrame(np.eye(4, dtype=int)[ones] | np.eye(4, dtype=int)[others])
    frame.columns = list("abcd")
    extra = next(name for name in "abcd" if not frame.loc[0, name])
    missing = "abcd"[ones[1]]
    frame.loc[0, extra], frame.loc[1, missing] = 1, 0
    found = fastcnn.audit(texts, frame, folds=3)
    first = {one.index: one for one in found.suspects[:4]}
    assert first[0].disputed == extra and extra not in first[0].predicted
    assert first[1].disputed == missing and missing in first[1].predicted
    assert f"not {missing}" in str(found)


@pytest.mark.parametrize(
    ("texts", "labels", "judged"),
    [
        (["a", "b"], [0, 1], 0),
        (["a", "a"], [0, 1], 0),
        (["a b", "b c", "x y"], [0, 0, 1], 2),
        (["a", "b", "c", "d"], [True, False, True, False], 4),
        (["a b", "b c", "x y", "y z"], [[0, 2], [0], [1], []], 4),
    ],
)
def test_tiny_sets(texts, labels, judged):
    found = fastcnn.audit(texts, labels)
    assert found.judged == judged
    assert ("were not judged" in str(found)) == (judged < len(texts))


def test_models_that_learn_nothing_are_pointed_out():
    texts, labels = topics(100, 2, shares=[0.8, 0.2], telling=0)
    assert "commonest label does as well" in str(fastcnn.audit(texts, labels, folds=2))


@pytest.mark.filterwarnings("ignore:In fold 1")
def test_settings_reach_the_models_and_characters_have_no_phrases(fits):
    settings = {"model": "lrn-charfcn", "max_length": 128, "epochs": 1, "optimizer": "adam"}
    found = fastcnn.audit(TEXTS[:10], LABELS[:10], folds=2, device="cpu", **settings)
    assert [classifier.fitted.settings["model"] for classifier, _ in fits] == ["lrn-charfcn"] * 2
    assert found.rare and not any(one.phrases for one in found.rare)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"folds": 2.5}, "folds must be"),
        ({"epoch": 1}, "try 'epochs'"),
        ({"labels": LABELS[:3]}, "160 texts but 3 labels"),
        ({"labels": ["a"] * 160}, "at least two classes"),
        ({"texts": [" "] * 160}, "no row has a text"),
        ({"labels": range(160)}, "look like ids"),
        ({"test": "one text"}, "test must be a list"),
        ({"test": (TEXTS, LABELS)}, "test must hold only texts"),
        ({"class_weight": {"nothing": 2}}, "not a label"),
    ],
)
def test_bad_input_is_refused_before_any_training(fits, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastcnn.audit(**{"texts": TEXTS, "labels": LABELS, **arguments})
    assert not fits

"""Probabilities to act on: calibration, priors, thresholds and cut-offs."""

import json
import pickle

import numpy as np
import pytest

import fastcnn
from fastcnn import Classifier
from tests.classifier.sample import SAMPLE, SMALL, TEXTS, rows_of, topics

RARE = [0.95, 0.05]


def with_two_labels(rows, seed):
    """Each text has a common label or none, and may have a rare one."""
    texts, common = topics(rows, 2, seed)
    more, rare = topics(rows, 2, seed + 100, RARE, telling=0.5)
    texts = [f"{a} {b.replace('w', 'v')}" for a, b in zip(texts, more, strict=True)]
    return texts, [["common"] * a + ["rare"] * b for a, b in zip(common, rare, strict=True)]


@pytest.fixture(scope="module")
def several():
    return Classifier(**{**SMALL, "epochs": 2}).fit(*with_two_labels(1000, 0))


@pytest.mark.parametrize(("rows", "telling"), [(300, 0.2), (300, 0.5), (3000, 0.15)])
def test_confidence_is_near_accuracy(rows, telling):
    classifier = Classifier(**{**SMALL, "epochs": 3}).fit(*topics(rows, 5, telling=telling))
    report = classifier.evaluate(*topics(3000, 5, seed=1, telling=telling))
    assert report.confidence == pytest.approx(report.accuracy, abs=0.05)


def test_a_text_with_no_known_token_gets_the_priors(several):
    texts, labels = topics(600, 3, shares=[0.03, 0.27, 0.7])
    classifier = Classifier(**{**SMALL, "epochs": 1}).fit(texts, labels)
    for model in (classifier, classifier.compress()):
        for found in model.predict_proba(["", "unknown words"]):
            np.testing.assert_allclose(found, np.bincount(labels) / 600, atol=0.004)
    (explained,) = classifier.explain(["unknown words"])
    assert (explained.label, explained.bias, explained.phrases) == (2, explained.logit, [])
    np.testing.assert_allclose(several.predict_proba([""])[0], [0.5, 0.05], atol=0.04)


def test_no_label_is_given_below_a_threshold(fitted):
    texts = [TEXTS[0], "", TEXTS[-1]]
    first, _, last = fitted.predict(texts)
    assert fitted.predict(texts, threshold=0.6).tolist() == [first, None, last]
    assert fitted.predict(texts, threshold=0).tolist() == fitted.predict(texts).tolist()
    for k in (None, 3):
        assert [found for found, _ in fitted.predict_top(texts, k, 0.6)] == [[first], [], [last]]
    assert len(fitted.predict([], threshold=0.5)) == 0


@pytest.mark.parametrize("threshold", [0.1, 0.9])
def test_a_threshold_chooses_among_several_labels(several, threshold):
    texts = with_two_labels(200, 1)[0]
    expected = [set(several.classes_[row >= threshold]) for row in several.predict_proba(texts)]
    assert list(map(set, several.predict(texts, threshold))) == expected
    assert [set(found) for found, _ in several.predict_top(texts, None, threshold)] == expected
    assert list(map(set, several.predict(texts))) != expected


@pytest.mark.parametrize("threshold", [-0.1, 50, float("nan"), "0.5"])
def test_a_threshold_must_be_a_probability(fitted, threshold):
    for predict in (fitted.predict, fitted.predict_top):
        with pytest.raises(ValueError, match="threshold must be a probability"):
            predict(["a"], threshold=threshold)


def test_the_command_leaves_the_cells_of_missing_labels_empty(run, saved):
    command = ("predict", saved, "--text", TEXTS[0], "--text", "zzzz", "--threshold", 0.6)
    sure, unsure = rows_of(run(*command, "--top-k", 2).out)
    assert sure["label"] and sure["label_2"] == sure["probability_2"] == ""
    assert set(unsure.values()) == {"zzzz", ""}
    assert rows_of(run(*command).out)[1] == {"text": "zzzz", "label": "", "probability": ""}
    for more, nothing in (((), None), (("--top-k", 2), [])):
        lines = run(*command, *more, "--output-format", "jsonl").out.splitlines()
        assert list(json.loads(lines[1]).values()) == ["zzzz", nothing, nothing]
    assert "from 0 to 1" in run("predict", saved, "--threshold", 60, status=2).err


@pytest.mark.parametrize("is_multi", [False, True])
def test_the_report_says_what_each_threshold_would_do(several, is_multi):
    texts, labels = with_two_labels(300, 1) if is_multi else topics(300, 3, seed=1)
    classifier = several if is_multi else Classifier(**SMALL).fit(*topics(100, 3))
    report = classifier.evaluate(texts[:100], labels[:100])
    classifier.evaluate(texts[100:], labels[100:], report)
    truths = labels if is_multi else [[label] for label in labels]
    for row in report.to_dict()["thresholds"]:
        given = [found for found, _ in classifier.predict_top(texts, None, row["threshold"])]
        right = sum(len(set(a) & set(b)) for a, b in zip(given, truths, strict=True))
        assert row["coverage"] == np.mean(list(map(bool, given)))
        assert row["precision"] == right / max(sum(map(len, given)), 1)
        assert row["recall"] == right / sum(map(len, truths))


def test_evaluate_prints_precision_against_coverage(run, saved):
    assert "threshold  coverage  precision" in run("evaluate", saved, SAMPLE).out


@pytest.mark.parametrize("is_multi", [False, True])
def test_tuned_cutoffs_help_a_rare_label_and_are_saved(is_multi, tmp_path):
    train, test = (
        with_two_labels(rows, seed) if is_multi else topics(rows, 2, seed, RARE, telling=0.4)
        for rows, seed in ((1000, 0), (4000, 1))
    )
    plain, tuned = (
        Classifier(**{**SMALL, "epochs": 2}, cutoffs=cutoffs).fit(*train)
        for cutoffs in (None, "f1")
    )
    before, after = (model.evaluate(*test).per_class()[1]["f1"] for model in (plain, tuned))
    assert after > before + 0.05
    np.testing.assert_array_equal(plain.predict_proba(test[0]), tuned.predict_proba(test[0]))

    texts = test[0][:400]
    expected = list(tuned.predict(texts))
    assert expected != list(plain.predict(texts))
    tuned.save(tmp_path)
    for model in (fastcnn.load(tmp_path), pickle.loads(pickle.dumps(tuned))):
        assert list(model.predict(texts)) == expected
    top = [sorted(found) if is_multi else found[0] for found, _ in tuned.predict_top(texts)]
    assert top == expected
    assert is_multi or [one.label for one in tuned.explain(texts)] == expected
    assert tuned.compress().fitted.labels == tuned.fitted.labels


def test_cutoffs_that_could_not_be_tuned_are_reported():
    with pytest.warns(UserWarning, match="cut-offs of 0 of 2 labels, judging by 0 rows"):
        Classifier(**SMALL, cutoffs="f1", linear_share=0, dev_fraction=0).fit(["a", "b"], [0, 1])

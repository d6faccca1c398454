"""The linear term beside the filters: what it learns, and that every scorer computes it alike."""

import numpy as np
import pytest
import torch

import fastcnn
from fastcnn import Classifier
from fastcnn.networks.architecture import LINEAR
from fastcnn.runtime.scorer import NumpyScorer
from fastcnn.training import textcnn
from tests.classifier.sample import LABELS, SMALL, TEXTS, topics

UNKNOWN = ["", "  ", "zzzz", "qqq ψ www"]


@pytest.mark.parametrize("classes", [2, 3, 15])  # the native code takes 8, 4, 2 and 1 at a time
def test_every_scorer_adds_the_term_that_the_format_defines(classes):
    classifier = Classifier(**{**SMALL, "epochs": 1}).fit(*topics(200, classes))
    texts = [*topics(20, classes, seed=1)[0], "w1 zzzz w1 w1", *UNKNOWN]
    model, native = classifier.fitted, classifier.predict_logits(texts)
    encoded = model.encoder.encode(texts, model.max_length)
    ids = encoded.padded(model.max_length, model.margin)
    numpy = NumpyScorer(model.architecture, model.arrays).logits(ids)
    windows = model.predictor.winning_windows(ids)[0]
    network, inputs = model.network, torch.from_numpy(ids)
    frozen = fastcnn.freeze(network)
    assert isinstance(network, fastcnn.TextCNN) and frozen.tabulated_rows
    by_module = network(inputs), frozen(inputs), model.predictor.winning_windows(ids)[0]
    for found in (numpy, windows, *by_module):
        np.testing.assert_allclose(found, native, atol=2e-5)

    known = slice(-len(UNKNOWN))
    term = model.arrays[LINEAR][ids[known]].sum(1) / np.sqrt(encoded.lengths[known, None])
    assert np.abs(term).mean() > 0.1
    filters = network.filters_only()(inputs[known]).numpy()
    np.testing.assert_allclose(filters + term, native[known], atol=2e-5)


def test_it_gains_on_little_data():
    test = topics(2000, 6, seed=1)
    alone, both = (
        Classifier(**SMALL, linear_share=share).fit(*topics(150, 6)).score(*test)
        for share in (0, None)
    )
    assert both > alone + 0.03


def test_it_gives_way_where_only_the_filters_can_tell():
    """The label is whether two words, with another between them, are the same."""
    random = np.random.default_rng(0)
    words = random.integers(2, size=(1600, 2))
    texts = [f"{'ab'[first]} w{random.integers(20)} {'ab'[last]}" for first, last in words]
    labels = words[:, 0] == words[:, 1]
    classifier = Classifier(**{**SMALL, "epochs": 4}).fit(texts[:1200], labels[:1200])
    report = classifier.evaluate(texts[1200:], labels[1200:])
    assert classifier.fitted.settings["linear_share"] < 0.3
    assert report.accuracy > 0.99 and report.confidence > 0.95


def test_it_ends_by_learning_the_rows_held_out_but_never_a_dev_set():
    texts, labels = [f"only{n} text" for n in range(100)], [n % 2 for n in range(100)]
    texts += [f"{'yes' if n % 2 else 'no'} text" for n in range(100)]
    settings = {**SMALL, "epochs": 1, "dev_fraction": 0.2}
    assert Classifier(**settings).fit(texts, labels * 2).score(texts, labels * 2) > 0.97
    dev = ["text no"] * 50, [1] * 50
    given = Classifier(**settings, linear_share=0.9).fit(texts, labels * 2, dev=dev)
    assert given.predict(["text no"]) == [0]


def test_words_that_are_spelled_alike_share_their_evidence():
    texts = ["running", "runner", "cooking", "cooked"] * 20 + ["runners", "cookers"] * 2
    labels = [0, 0, 1, 1] * 20 + [0, 0, 1, 1]  # which says nothing of the last two words
    model = Classifier(**SMALL, dev_fraction=0).fit(texts, labels).fitted
    runners, cookers = (
        np.diff(model.arrays[LINEAR][model.encoder.tokens.index(word)])
        for word in ("runners", "cookers")
    )
    assert runners < cookers


@pytest.mark.parametrize("settings", [{"linear_share": 0}, {"max_pairs": 0}])
def test_a_plain_textcnn_can_be_asked_for(settings):
    model = Classifier(**{**SMALL, "epochs": 1}, **settings).fit(TEXTS, LABELS).fitted
    assert type(model.network) is fastcnn.TextCNN


def test_a_term_that_would_be_huge_is_left_out_unless_asked_for(monkeypatch):
    monkeypatch.setattr(textcnn, "MOST_LINEAR_WEIGHTS", 1000)
    for share in (None, 0.5):
        classifier = Classifier(**{**SMALL, "epochs": 1}, linear_share=share).fit(TEXTS, LABELS)
        assert (LINEAR in classifier.fitted.arrays) == bool(share)


@pytest.mark.parametrize("labels", [["a", "b"], [["a"], ["a", "b"]], [["a"], []]], ids=str)
def test_two_rows_are_enough(labels):
    predicted = Classifier(**SMALL).fit(["red", "green"], labels).predict(["red", "green"])
    assert list(predicted) == labels


def test_a_dev_set_of_copies_does_not_tilt_the_classes():
    train, test = topics(300, 4), topics(1000, 4, seed=1)
    scores = [
        Classifier(device="cpu").fit(*train, dev=([test[0][0]] * n, [test[1][0]] * n)).score(*test)
        for n in (1, 12)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)

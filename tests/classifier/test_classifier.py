import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV, cross_val_score

import fastcnn
from fastcnn import Classifier
from fastcnn.runtime import model as model_module
from fastcnn.text import ragged
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.training.presets import PRESETS
from tests.classifier.sample import LABELS, SMALL, TEXTS

ODD = ["", " ", "球", "two\nlines", "\ud800😀", "unheard-of words", "球队夺冠 " * 3000]


def test_no_options_learns_the_sample():
    classifier = Classifier().fit(TEXTS, LABELS)
    new = ["球队在决赛中夺冠", "银行股票下跌", "手机软件更新", "鸡汤的做法"]
    assert classifier.predict(new).tolist() == ["sports", "finance", "technology", "food"]
    assert classifier.fitted.settings["tokenizer"] == "char"


def test_one_output_for_each_input(fitted):
    probabilities = fitted.predict_proba(ODD)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    assert list(fitted.predict(iter(ODD))) == list(fitted.classes_[probabilities.argmax(1)])
    assert fitted.predict([]).shape == (0,)
    assert fitted.predict_proba([]).shape == (0, 4)


@pytest.mark.parametrize("preset", [None, "thucnews", "kim"])
def test_a_text_scores_the_same_alone_in_any_batch_and_in_pytorch(preset, monkeypatch):
    classifier = Classifier(preset, **{**SMALL, "epochs": 2}).fit(TEXTS, LABELS)
    texts, model = [*ODD, *TEXTS[:9]], classifier.fitted
    alone = np.concatenate([classifier.predict_logits([text]) for text in texts])
    np.testing.assert_allclose(classifier.predict_logits(texts), alone, atol=1e-5)
    monkeypatch.setattr(model_module, "_TEXTS_PER_CHUNK", 7)
    monkeypatch.setattr(ragged, "_POSITIONS_PER_BATCH", 40)
    np.testing.assert_allclose(classifier.predict_logits(texts), alone, atol=1e-5)
    ids = model.encoder.encode(texts, model.max_length).padded(model.max_length, model.max_length)
    with fastcnn.use_backend("reference"):
        np.testing.assert_allclose(model.network(torch.from_numpy(ids)), alone, atol=1e-5)


@pytest.mark.parametrize(
    "values", [[7, 3, 10, -1], ["01", "1", "NA", "null"], [0.5, 1.5, 2.5, 3.5]]
)
def test_labels_come_back_as_given(values, tmp_path):
    labels = [values[index % 4] for index in range(len(TEXTS))]
    Classifier(**SMALL).fit(np.array(TEXTS), np.array(labels)).save(tmp_path)
    predicted = fastcnn.load(tmp_path).predict(TEXTS).tolist()
    assert set(map(type, predicted)) == {type(values[0])}
    assert np.mean([a == b for a, b in zip(predicted, labels, strict=True)]) > 0.9


def test_scikit_learn(fitted):
    assert is_classifier(fitted)
    assert clone(fitted).get_params() == fitted.get_params()
    assert cross_val_score(Classifier(**SMALL), TEXTS, LABELS, cv=2).mean() > 0.4
    grid = {"epochs": np.array([1, 8])}
    search = GridSearchCV(Classifier(**SMALL), grid, cv=2, scoring="neg_log_loss", refit=False)
    assert search.fit(TEXTS, LABELS).best_params_ == {"epochs": 8}


def test_copies_and_threads(fitted):
    expected = fitted.predict_logits(TEXTS)
    for other in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        with ThreadPoolExecutor(3) as pool:
            for found in pool.map(other.predict_logits, [TEXTS] * 6):
                np.testing.assert_array_equal(found, expected)


def test_several_labels_as_lists_and_as_a_matrix():
    lists = [[b, "en" if a.isascii() else "zh"] for a, b in zip(TEXTS, LABELS, strict=True)]
    classifier = Classifier(**{**SMALL, "epochs": 15}).fit(TEXTS, lists)
    assert set(classifier.predict(TEXTS[:1])[0]) == {"sports", "zh"}
    report = classifier.evaluate(TEXTS, lists)
    assert report.micro()["f1"] > 0.9
    assert report.confusion_matrix() is None

    matrix = np.array([[label in row for label in classifier.classes_] for row in lists], int)
    by_matrix = Classifier(**{**SMALL, "epochs": 15}).fit(TEXTS, matrix.tolist())
    predicted = by_matrix.predict(TEXTS)
    expected = metrics.f1_score(matrix, predicted, average="micro")
    assert by_matrix.evaluate(TEXTS, matrix).micro()["f1"] == pytest.approx(expected)
    assert expected > 0.9


def test_one_hot_lists_of_two_classes_are_a_matrix():
    rows = [[1, 0] if text.isascii() else [0, 1] for text in TEXTS]
    classifier = Classifier(**SMALL).fit(TEXTS, rows)
    assert classifier.predict([TEXTS[0], TEXTS[-1]]).tolist() == [rows[0], rows[-1]]
    assert classifier.score(TEXTS[:1], rows[:1]) == 1
    by_sets = Classifier(**SMALL).fit(TEXTS, [[0, 1] if row[1] else [0] for row in rows])
    assert by_sets.score(TEXTS[:1], [[0, 1]]) == 1


def test_the_report_agrees_with_scikit_learn(fitted):
    texts = [text[:3] for text, label in zip(TEXTS, LABELS, strict=True) if label != "food"]
    truth = ["travel", *[label for label in LABELS if label != "food"][1:]]
    report = fitted.evaluate(texts[50:], truth[50:], fitted.evaluate(texts[:50], truth[:50]))
    predicted, found = fitted.predict(texts), report.to_dict()
    expected = metrics.precision_recall_fscore_support(
        truth, predicted, labels=report.classes, zero_division=0
    )
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [row[name] for row in found["classes"]] == pytest.approx(values)
    matrix = metrics.confusion_matrix(truth, predicted, labels=report.classes)
    assert found["confusion_matrix"] == matrix.tolist()
    assert found["macro"]["f1"] == pytest.approx(
        metrics.f1_score(truth, predicted, average="macro")
    )
    assert (found["classes"][1]["label"], found["classes"][1]["support"]) == ("food", 0)
    assert found["unseen_labels"] == ["travel"]
    assert "not seen in training, counted as errors: 'travel'" in str(report)


@pytest.mark.parametrize("label", [None, "food"])
def test_contributions_and_bias_sum_to_the_logit(fitted, label):
    texts = [*ODD, *TEXTS[:4], *TEXTS[-4:]]
    logits = fitted.predict_logits(texts)
    for text, row, found in zip(texts, logits, fitted.explain(texts, label), strict=True):
        assert found.label == (label or fitted.classes_[row.argmax()])
        total = found.bias + sum(phrase.contribution for phrase in found.phrases)
        logit = row[list(fitted.classes_).index(found.label)]
        assert total == pytest.approx(logit, abs=1e-4)
        assert all(phrase.text == text[phrase.start : phrase.end] for phrase in found.phrases)


def test_the_strongest_phrase_is_the_telling_one(fitted):
    (found,) = fitted.explain(["qq ww ee rr tt  GARLIC  yy uu ii oo"], "food")
    assert "GARLIC" in found.phrases[0].text
    assert len(found.phrases[0].text.split()) <= 3


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_build_the_published_networks(preset):
    model = Classifier(preset, epochs=1).fit(TEXTS[:24], LABELS[:24]).fitted
    shapes = [tuple(conv.weight.shape) for conv in model.network.convs]
    widths, filters, dim = {"headlines": (3, 100, 150), "kim": (3, 100, 300)}.get(
        preset, (2, 256, 300)
    )
    assert shapes == [(filters, 1, widths + n, dim) for n in range(3)]
    assert len(model.encoder.pairs) == 0 and type(model.network) is fastcnn.TextCNN


@pytest.mark.parametrize("family", ["lrn-charfcn", "charcnn"])
def test_character_models_train_save_and_predict(family, tmp_path):
    classifier = Classifier(model=family, epochs=1, max_length=150).fit(TEXTS[:12], LABELS[:12])
    classifier.save(tmp_path)
    loaded = fastcnn.load(tmp_path)
    assert loaded.fitted.encoder.pinyin == "plain"
    alone = np.concatenate([classifier.predict_logits([text]) for text in ODD])
    np.testing.assert_allclose(loaded.predict_logits(ODD), alone, atol=1e-4)
    with pytest.raises(ValueError, match="only a TextCNN"):
        loaded.explain(["a"])


@pytest.mark.parametrize("max_length", [None, 2])  # 2 is shorter than the widest filter
def test_onnx_gives_the_same_logits_from_the_vocabulary_file(max_length, tmp_path):
    fitted = Classifier(**SMALL, max_length=max_length).fit(TEXTS, LABELS)
    runtime = pytest.importorskip("onnxruntime")
    graph, vocabulary = fitted.export(tmp_path)
    found = json.loads(vocabulary.read_text("utf-8"))
    index = {token: number for number, token in enumerate(found["tokens"])}
    pairs = {tuple(pair): len(index) + number for number, pair in enumerate(found["pairs"])}
    session = runtime.InferenceSession(graph)
    for texts in (TEXTS[:5], ["球"], [""], [ODD[-1]]):
        rows = []
        for text in texts:
            tokens = Tokenizer(found["tokenizer"])(text, found["max_length"])
            ids = [index.get(token, found["unknown_id"]) for token in tokens]
            rows.append([pairs.get(tuple(ids[n : n + 2]), one) for n, one in enumerate(ids)])
        width = max(1, *map(len, rows))
        batch = np.array([row + [found["pad_id"]] * (width - len(row)) for row in rows], np.int64)
        logits, probabilities = session.run(None, {"ids": batch})
        np.testing.assert_allclose(logits, fitted.predict_logits(texts), atol=1e-4)
        np.testing.assert_allclose(probabilities, fitted.predict_proba(texts), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.predict("one text"), TypeError, "must be a list"),
        (lambda c: c.predict(["a", None]), TypeError, "must be a str, not NoneType"),
        (lambda c: c.predict([None]), TypeError, "must be a str, not NoneType"),
        (lambda c: Classifier().fit(TEXTS, LABELS, dev=TEXTS), TypeError, "dev must be a pair"),
        (lambda c: Classifier(model="charcnn").fit(["да", "нет"], [0, 1]), ValueError, "Latin"),
        (lambda c: c.explain(["a"], "travel"), ValueError, "no label 'travel'"),
        (lambda c: Classifier().predict(["a"]), ValueError, "call fit first"),
        (lambda c: Classifier(epoch=3), TypeError, "try 'epochs'"),
        (lambda c: Classifier(dropout=1).fit(TEXTS, LABELS), ValueError, "dropout must be"),
        (lambda c: Classifier("bert").fit(TEXTS, LABELS), ValueError, "preset must be"),
        (lambda c: Classifier(pinyin="plain").fit(TEXTS, LABELS), ValueError, "does not apply"),
        (lambda c: Classifier(embedding="frozen").fit(TEXTS, LABELS), ValueError, "pretrained"),
        (lambda c: Classifier(device="cuda:99").fit(TEXTS, LABELS), ValueError, "cuda:99"),
        (lambda c: Classifier().fit(["a", "b"], ["x", "x"]), ValueError, "only 'x'"),
        (lambda c: Classifier().fit(["a", "b"], ["x"]), ValueError, "2 texts but 1 labels"),
        (lambda c: Classifier().fit(["a", "b"], ["x", 1]), ValueError, "mix strings and numbers"),
        (lambda c: Classifier().fit(["a", "b"], [1, np.nan]), ValueError, "not nan"),
        (lambda c: Classifier().fit(["a", np.nan], [1, 2]), TypeError, "text 1 is nan"),
    ],
)
def test_bad_input_names_the_cause(fitted, call, error, message):
    with pytest.raises(error, match=message):
        call(fitted)


def test_a_score_needs_a_label_that_the_model_knows():
    classifier = Classifier(**{**SMALL, "epochs": 1}).fit(TEXTS, ["0", "1"] * 80)
    with pytest.raises(ValueError, match=r"none of the labels \(0, 1\) .* \('0', '1'\)"):
        classifier.score(TEXTS, [0, 1] * 80)


def test_data_frames_of_texts_and_of_flags():
    texts = pd.DataFrame({"review": TEXTS})
    flags = pd.DataFrame({name: [int(x == name) for x in LABELS] for name in ("sports", "food")})
    classifier = Classifier(**{**SMALL, "epochs": 15}).fit(texts, flags)
    assert classifier.classes_.tolist() == ["sports", "food"]
    assert classifier.predict(texts[:1]).tolist() == [[1, 0]]
    forms = (flags, flags[["food", "sports"]], flags.to_numpy(), flags.astype(bool))
    (score,) = {classifier.score(texts, form) for form in forms}
    assert score > 0.9
    with pytest.raises(TypeError, match="one column, not a data frame of 2"):
        classifier.predict(flags)


def test_a_character_model_counts_the_texts_that_it_cuts():
    texts, classifier = (
        ["word " * 39, "word " * 40, "word " * 41, "a b"],
        Classifier(model="charcnn", max_length=200, epochs=1, dev_fraction=0),
    )
    with pytest.warns(UserWarning, match="1 of 4 texts are longer"):
        classifier.fit(texts, [0, 1, 0, 1])
    assert classifier.evaluate(texts, [0, 1, 0, 1]).cut_texts == 1

"""`start_from` and `sample_weight`."""

import json
import pickle

import numpy as np
import pytest

import fastcnn
from fastcnn import Classifier
from fastcnn.text.vocabulary import Corpus
from fastcnn.training.continuing import lesson
from fastcnn.training.continuing.widening import merged_labels, widened
from tests.classifier.sample import LABELS, SMALL, TEXTS, topics
from tests.classifier.test_probabilities import with_two_labels
from tests.classifier.test_storage import FIXTURES

NEW = 1  # the class that the old model has not seen; it sorts among the others


def rows_of(wanted, count, seed):
    """Class NEW has words of its own, which the old model has never met."""
    rows = zip(*topics(12 * count, 5, seed, telling=0.6), strict=True)
    rows = [(text, label) for text, label in rows if label in wanted][:count]
    texts = [
        f"{text} fresh{n % 9}" if label == NEW and n % 2 else text
        for n, (text, label) in enumerate(rows)
    ]
    return texts, [label for _, label in rows]


OLD_TEST, NEW_TEST = rows_of({0, 2, 3, 4}, 1500, 1), rows_of({NEW}, 300, 2)


@pytest.fixture(scope="module")
def old():
    return Classifier(**{**SMALL, "epochs": 2}).fit(*rows_of({0, 2, 3, 4}, 1500, 0))


@pytest.mark.parametrize("classes", [{0, 1, 2, 3, 4}, {0, NEW}, {NEW}], ids=str)
def test_a_new_class_is_learned_and_the_old_ones_are_kept(old, classes, tmp_path):
    before = old.score(*OLD_TEST)
    Classifier(start_from=old).fit(*rows_of(classes, 100 * len(classes), 3)).save(tmp_path)
    new = fastcnn.load(tmp_path)
    assert new.classes_.tolist() == [0, 1, 2, 3, 4] and "fresh1" in new.fitted.encoder.tokens
    assert new.score(*NEW_TEST) > 0.85
    assert new.score(*OLD_TEST) > before - 0.01
    (priors,) = new.predict_proba([""])
    assert 0.05 < priors[NEW] <= 0.2
    np.testing.assert_allclose(
        np.delete(priors, NEW) / (1 - priors[NEW]), old.predict_proba([""])[0], atol=1e-5
    )
    assert old.score(*OLD_TEST) == before
    (explained,) = new.explain(NEW_TEST[0][:1])
    total = explained.bias + sum(phrase.contribution for phrase in explained.phrases)
    assert total == pytest.approx(explained.logit, abs=1e-4)


def test_it_is_the_made_up_texts_that_keep_the_old_classes(old, monkeypatch):
    monkeypatch.setattr(lesson, "_replay_weights", lambda *_: np.zeros(4))
    assert Classifier(start_from=old).fit(*rows_of({NEW}, 100, 3)).score(*OLD_TEST) < 0.8


def test_more_rows_improve_a_weak_model():
    weak, test = Classifier(**SMALL).fit(*topics(60, 4)), topics(1000, 4, seed=1)
    better = Classifier(start_from=weak).fit(*topics(1000, 4, seed=2))
    assert better.score(*test) > weak.score(*test) + 0.15


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.iterdir()))
def test_a_model_of_any_format_is_widened_unchanged_and_then_continued(version):
    old, texts = fastcnn.load(FIXTURES / version).fitted, ["brand new words", *TEXTS[:30]]
    vocabulary, _ = Corpus.read(old.encoder.tokenizer, texts, 99, 1).vocabulary(1, 999, 1, 999)
    wider = widened(old, vocabulary, merged_labels(old.labels, [old.labels.classes[:1]], []))
    known = [f"{text} {old.encoder.tokens[2]}" for text in texts]
    assert len(wider.encoder) > len(old.encoder)
    np.testing.assert_allclose(*(next(m.logits(known, 1)) for m in (wider, old)), atol=1e-4)
    new = Classifier(start_from=FIXTURES / version).fit(texts[:1] * 20, ["other"] * 20)
    for model in (new, pickle.loads(pickle.dumps(new.compress()))):
        assert model.predict_top(texts[:1], 1)[0][0] == ["other"]


@pytest.mark.parametrize("every", [1, 3], ids=["on every new row", "on some"])
def test_a_label_is_added_to_a_model_of_several(every):
    def marked(texts, every):
        is_urgent = [n % every == 0 for n in range(len(texts))]
        marks = [" now please" * urgent for urgent in is_urgent]
        return list(map(str.__add__, texts, marks)), [["urgent"] * urgent for urgent in is_urgent]

    old = Classifier(**{**SMALL, "epochs": 1}).fit(*with_two_labels(800, 0))
    new = Classifier(start_from=old).fit(*marked(with_two_labels(150, 1)[0], every))
    texts, truth = marked(with_two_labels(300, 2)[0], 2)
    assert new.evaluate(texts, truth).per_class()[2]["f1"] > 0.95
    np.testing.assert_allclose(new.predict_proba(texts)[:, :2], old.predict_proba(texts), atol=1e-5)


def test_a_loaded_classifier_continues_from_itself_and_reports_on_dev(old, tmp_path, capsys):
    old.save(tmp_path)
    loaded = fastcnn.load(tmp_path).set_params(start_from=tmp_path, verbose=True, cutoffs="f1")
    dev = [a + b[:100] for a, b in zip(OLD_TEST, NEW_TEST, strict=True)]
    loaded.fit(*rows_of({0, NEW}, 40, 3), dev=dev)
    assert loaded.fitted.labels.cutoffs is not None
    assert f"{loaded.score(*dev):.2%} after" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"epochs": 9}, [0, 1], "epochs does not apply with start_from"),
        ({"tokenizer": "char"}, [0, 1], "tokenizer does not apply"),
        ({"cutoffs": "f1"}, [0, 1], "needs a dev set"),
        ({}, ["0", "1"], "labels are like 0, but a new one is '1'"),
        ({}, [{0, 2}, {1}], "one label to a text"),
    ],
)
def test_what_cannot_be_continued_is_refused(old, settings, labels, message):
    with pytest.raises(ValueError, match=message):
        Classifier(start_from=old, **settings).fit(["w1", "w2"], labels)


def test_labels_that_are_all_new_are_pointed_out(old):
    with pytest.warns(UserWarning, match="None of the labels is one of the model's") as caught:
        Classifier(start_from=old).fit(["w1", "w2"], [7, 8])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("line", ["{text}\tweather", '{{"text": "{text}", "label": "weather"}}'])
def test_the_command_adds_a_class_in_place(run, fitted, tmp_path, line):
    fitted.save(model := tmp_path / "model")
    texts = [f"{kind} is forecast for day {n}" for n in range(15) for kind in ("rain", "snow")]
    (tmp_path / "new.txt").write_text("\n".join(line.format(text=text) for text in texts))
    command = ("train", tmp_path / "new.txt", "--start-from", model, "--out", model)
    assert "--overwrite" in run(*command, status=1).err
    assert "New labels: 'weather'" in run(*command, "--overwrite").err
    new = fastcnn.load(model)
    assert new.predict(["snow is forecast"]) == ["weather"] and new.score(TEXTS, LABELS) > 0.97


def test_the_command_spells_labels_as_the_model_does(run, old, tmp_path):
    old.save(tmp_path / "old")
    rows = zip(*rows_of({0, 2}, 40, 3), strict=True)
    lines = (json.dumps({"text": text, "label": label}) for text, label in rows)
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    run(
        "train", tmp_path / "new.jsonl", "--start-from", tmp_path / "old", "--out", tmp_path / "new"
    )
    assert fastcnn.load(tmp_path / "new").classes_.tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize("way", ["filters alone", "with a linear term", "continued"])
def test_sample_weights_settle_a_disagreement(way):
    texts, labels = ["red", "red", "blue", "blue"] * 25, [0, 1, 0, 1] * 25
    settings = {**SMALL, "batch_size": 100, "epochs": 40, "dev_fraction": 0, "label_smoothing": 0}
    settings |= {"adversarial": 0, "dropout": 0}
    classifier = Classifier(**settings, linear_share=0 if way == "filters alone" else None)
    if way == "continued":
        classifier = Classifier(start_from=classifier.fit(["green", "pink"], [0, 1]))
    classifier.fit(texts, labels, sample_weight=np.array([400, 100, 100, 400] * 25))
    assert classifier.predict_proba(["red", "blue"])[:, 0] == pytest.approx([0.8, 0.2], abs=0.07)


def test_a_row_of_weight_0_might_as_well_be_absent():
    def fit(texts, labels, weights):
        classifier = Classifier(**{**SMALL, "epochs": 1}).fit(texts, labels, sample_weight=weights)
        return classifier.predict_logits(TEXTS)

    padded = fit(["junk", *TEXTS], ["junk", *LABELS], [0] + [3] * len(TEXTS))
    np.testing.assert_array_equal(padded, fit(TEXTS, LABELS, None))


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], ["a", "b"], [1, None]])
def test_bad_sample_weights_are_refused(weights):
    with pytest.raises(ValueError, match=r"sample.weight"):
        Classifier().fit(["a", "b"], [0, 1], sample_weight=weights)

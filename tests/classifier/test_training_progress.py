"""What a run tells of its course: the curves, and that it ended too soon."""

import re
import warnings

import pytest

from fastcnn import Classifier
from fastcnn.training import checkpoint
from fastcnn.training.trainer import Trainer
from fastcnn.training.unfinished import EarlierLosses
from tests.classifier.sample import LABELS, SAMPLE, SMALL, TEXTS, same_weights, topics

ROWS, CLASSES = topics(600, 4, telling=0.6)
SEVERAL = [[label, 4 + label % 2] for label in CLASSES]
TINY = {"embed_dim": 16, "num_filters": 16, "device": "cpu", "workers": 1}
SLOW = {"learning_rate": 3e-4, "embedding_learning_rate": 0.01, "epochs": 4}
UNMOVED = {"learning_rate": 1e-12, "embedding_learning_rate": 1e-12, "linear_share": 0}
NO_DROPOUT = dict.fromkeys(("dropout", "token_dropout", "pair_dropout"), 0)


def said(classifier, texts=ROWS, labels=CLASSES, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        classifier.fit(texts, labels, **options)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("labels", [CLASSES, SEVERAL], ids=["one label", "several"])
def test_training_figures_are_those_of_the_batches(labels):
    classifier = Classifier(**TINY, **UNMOVED, **NO_DROPOUT, epochs=1, adversarial=50)
    (check,) = classifier.fit(ROWS, labels, dev=(ROWS, labels)).history_
    for name in ("loss", "accuracy", *(["f1"] if labels is SEVERAL else [])):
        assert check[f"train_{name}"] == pytest.approx(check[f"dev_{name}"], abs=0.004)
    assert check["train_accuracy"] == pytest.approx(classifier.score(ROWS, labels), abs=0.004)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_lines_and_curves_show_training_accuracy_and_name_a_smoothed_loss(capsys, smoothing):
    plots = pytest.importorskip("fastcnn.training.plots", exc_type=ImportError)
    classifier = Classifier(**SMALL, label_smoothing=smoothing, verbose=True).fit(TEXTS, LABELS)
    history = classifier.history_
    assert history[0]["train_accuracy"] < 0.7 < history[-1]["train_accuracy"]
    assert history[-1].get("label_smoothing", 0) == smoothing
    line = re.findall("epoch 8: .*", capsys.readouterr().err)[0]
    assert f"train accuracy {history[-1]['train_accuracy']:.4f}" in line
    losses, scores = plots.history_figure(history).axes
    assert ("smoothed" in line) == ("smoothed" in losses.get_ylabel()) == bool(smoothing)
    curves = {line.get_label(): list(line.get_ydata()) for line in scores.lines}
    assert curves["train accuracy"] == [check["train_accuracy"] for check in history]


@pytest.mark.parametrize("checks", [0, 1])
def test_a_history_without_training_accuracy_is_drawn(checks, tmp_path):
    plots = pytest.importorskip("fastcnn.training.plots", exc_type=ImportError)
    history = [{"step": 9, "epoch": 1, "train_loss": 1, "dev_loss": 1, "dev_accuracy": 0.5}]
    plots.plot_history(history[:checks], tmp_path / "curves.png")
    drawn = [len(axes.lines) for axes in plots.history_figure(history[:checks]).axes]
    assert drawn == [2 * checks, checks]


@pytest.mark.parametrize("labels", [CLASSES, SEVERAL], ids=["one label", "several"])
@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"dev_fraction": 0.2}, "120 dev rows"),
        ({"dev_fraction": 0.2, "check_every": 10**6}, "120 dev rows"),
        ({"dev_fraction": 0.01}, "250 training rows"),
        ({"dev_fraction": 0}, "250 training rows"),
    ],
    ids=["dev", "one check", "few dev rows", "no dev"],
)
def test_a_slow_run_names_its_rates_and_a_finished_one_is_silent(labels, settings, rows):
    slow = Classifier(**TINY, **SLOW, **settings, linear_share=0)
    (message,) = said(slow, labels=labels)
    assert f"still clearly improving: the loss on {rows} fell" in message
    assert message.endswith(
        "Raise learning_rate from 0.0003 to about 0.001, or embedding_learning_rate from 0.01 "
        "to about 0.05, or epochs from 4"
    )
    assert not said(Classifier(**TINY, **settings), labels=labels)


@pytest.mark.parametrize(
    ("preset", "settings", "advice"),
    [
        ("kim", {"batch_size": 600, "epochs": 2}, "Raise epochs from 2"),
        ("kim", {"check_every": 1, "patience": 2}, "Raise patience from 2"),
        ("cnews", {"tokenizer": "english"}, "1e-05 to about 0.001, or epoch_decay from 0.9"),
    ],
)
def test_the_advice_names_what_ended_the_run(preset, settings, advice):
    (message,) = said(Classifier(preset, **TINY, **settings, dev_fraction=0.3))
    assert message.endswith(advice)


def test_a_run_that_has_hardly_begun_says_so():
    (message,) = said(Classifier("kim", **TINY, epochs=2, dev_fraction=0.3))
    assert "hardly begun: the loss on 250 training rows" in message


def test_a_character_model_tells_too():
    texts, labels = ["aaaa " * 30, "zzzz " * 30] * 4, [0, 1] * 4
    settings = {"max_length": 150, "epochs": 3, "learning_rate": 1e-5, "dropout": 0}
    (message,) = said(Classifier(model="lrn-charfcn", **settings), texts, labels)
    assert message.endswith("1e-05 to about 0.0005, or epochs from 3")


@pytest.mark.parametrize("dev_fraction", [0, 0.1])
def test_learning_wrong_labels_by_heart_is_not_improving(dev_fraction):
    classifier = Classifier(**TINY, dev_fraction=dev_fraction)
    assert not said(classifier, *topics(2000, 4, telling=0))
    assert classifier.history_[-1]["train_loss"] < classifier.history_[-2]["train_loss"]


def test_the_sample_trains_in_silence():
    assert not said(Classifier(tokenizer="english", dev_fraction=0), TEXTS, LABELS)


@pytest.mark.parametrize("quiet", [[], ["--quiet"]])
def test_the_command_tells_once(run, tmp_path, quiet):
    error = run("train", SAMPLE, "--out", tmp_path, "--epochs=2", *quiet).err
    assert error.count("still clearly improving") == 1


@pytest.mark.parametrize("optimizer", ["adamw", "adam"], ids=["native", "on torch"])
def test_the_measurements_change_no_weight(optimizer, monkeypatch):
    measured, plain = (Classifier(**TINY, **SLOW, optimizer=optimizer) for _ in range(2))
    assert said(measured)
    monkeypatch.setattr(EarlierLosses, "before_step", lambda self, step: None)
    assert not said(plain)
    assert same_weights(measured, plain)


def test_a_run_resumed_near_its_end_says_the_same(tmp_path, monkeypatch):
    classifier, rows = Classifier(**TINY, **SLOW), Trainer.batch_rows
    state, whole = tmp_path / "state.safetensors", said(classifier)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint, "_TIME_SHARE", float("inf"))
        patch.setattr(Trainer, "batch_rows", lambda self, step: rows(self, step + 0 // (step - 60)))
        classifier.fit(ROWS, CLASSES, checkpoint=state)
    assert whole
    assert said(classifier, checkpoint=state, resume=True) == whole

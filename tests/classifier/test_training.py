import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

import fastcnn
from fastcnn import Classifier
from fastcnn.runtime.examples import Examples
from fastcnn.training import checkpoint
from fastcnn.training.recipe import Choices
from fastcnn.training.splits import hold_out
from fastcnn.training.textcnn.learner import TextCNNLearner
from fastcnn.training.trainer import Trainer
from tests.classifier.sample import LABELS, OPTIONS, SAMPLE, SMALL, TEXTS, same_weights
from tests.classifier.test_without_torch import SLIM, python


@pytest.mark.parametrize("optimizer", ["adamw", "adam"], ids=["native", "on torch"])
def test_a_seed_reproduces_a_run_and_leaves_the_global_generator_alone(optimizer):
    def fit(seed):
        settings = {**SMALL, "epochs": 2, "optimizer": optimizer, "seed": seed}
        return Classifier(**settings).fit(TEXTS, LABELS)

    first, before = fit(0), torch.get_rng_state()
    with torch.no_grad():
        assert same_weights(first, fit(0))
    assert torch.equal(before, torch.get_rng_state())
    assert not same_weights(first, fit(1))


def test_the_number_of_threads_changes_no_weight():
    texts = [" ".join(TEXTS[start : start + 3]) for start in range(len(TEXTS))]
    settings = {"epochs": 2, "batch_size": 80, "device": "cpu"}  # large enough to be shared out
    one, *others = (Classifier(**settings, workers=n).fit(texts, LABELS) for n in (1, 2, 5))
    assert all(same_weights(one, other) and one.history_ == other.history_ for other in others)


def test_the_default_recipe_trains_without_torch(fitted, tmp_path):
    command = "from fastcnn.cli import main; sys.exit(main(['train', *sys.argv[1:]]))"
    command = f"del sys.modules['scipy']; {command}"
    python(SLIM + command, SAMPLE, "--out", tmp_path, *OPTIONS)
    assert same_weights(fitted, fastcnn.load(tmp_path))


@pytest.mark.parametrize("optimizer", ["adamw", "adam"])
def test_a_run_that_diverges_says_only_that(optimizer):
    classifier = Classifier(**{**SMALL, "learning_rate": 1e30}, optimizer=optimizer)
    with warnings.catch_warnings(), pytest.raises(ValueError, match="diverged"):
        warnings.simplefilter("error")
        classifier.fit(TEXTS, LABELS)


@pytest.mark.parametrize("dev_rows", [1, 40])
def test_every_row_is_used_once_an_epoch_and_shuffled(monkeypatch, dev_rows):
    batches, set_gradients = [], TextCNNLearner.set_gradients

    def spy(self, texts, *rest):
        batches.append(texts.ids.tolist())
        return set_gradients(self, texts, *rest)

    monkeypatch.setattr(TextCNNLearner, "set_gradients", spy)
    texts, labels = [f"w{n}" for n in range(3870)], [n // 1935 for n in range(3870)]
    classifier = Classifier(**{**SMALL, "epochs": 2, "batch_size": 128})
    classifier.fit(texts, labels, dev=(["unseen"] * dev_rows, [0] * dev_rows))
    first, second = (np.concatenate(batches[start : start + 31]) for start in (0, 31))
    assert len(batches) == 62
    assert sorted(first) == sorted(second) == list(range(2, 3872))
    assert (first != second).any()
    assert min(batches[0]) < 1937 <= max(batches[0])
    assert "unseen" not in classifier.fitted.encoder.tokens


def test_the_held_out_rows_are_in_proportion_and_out_of_the_vocabulary():
    labels = [["a"]] * 150 + [["b"]] * 50 + [["rare"]]
    texts = [f"w{n}" for n in range(len(labels))]
    train, dev = hold_out(Examples(texts, labels), 0.1, seed=0)
    assert Counter(row[0] for row in dev.labels) == {"a": 15, "b": 5}
    assert sorted(train.texts + dev.texts) == sorted(texts)
    classifier = Classifier(**{**SMALL, "epochs": 1}, dev_fraction=0.1, linear_share=0)
    classifier.fit(texts, [row[0] for row in labels])
    assert set(classifier.fitted.encoder.tokens[2:]) == set(train.texts)


def test_training_stops_early_and_keeps_the_best_model():
    wrong = LABELS[1:] + LABELS[:1]  # the better the fit, the worse this dev loss
    settings = {**SMALL, "patience": 2, "label_smoothing": 0, "select": "loss", "linear_share": 0}
    classifier = Classifier(**settings).fit(TEXTS, LABELS, dev=(TEXTS, wrong))
    losses = [check["dev_loss"] for check in classifier.history_]
    assert len(losses) == np.argmin(losses) + 3 < SMALL["epochs"]
    truth = np.searchsorted(classifier.classes_, wrong)
    loss = -np.log(classifier.predict_proba(TEXTS)[np.arange(len(TEXTS)), truth]).mean()
    assert loss == pytest.approx(min(losses), rel=1e-4)


def test_probabilities_are_not_left_timid_by_label_smoothing():
    settings = {**SMALL, "label_smoothing": 0.3, "linear_share": 0}
    timid = Classifier(**settings, dev_fraction=0).fit(TEXTS, LABELS)
    scaled = Classifier(**settings).fit(TEXTS, LABELS, dev=(TEXTS, LABELS))
    confidence = [model.predict_proba(TEXTS).max(1).mean() for model in (timid, scaled)]
    assert confidence[0] < 0.85 < 0.95 < confidence[1]


def test_rows_left_out_are_reported():
    with pytest.warns(UserWarning) as caught:
        Classifier(**{**SMALL, "epochs": 1}).fit(
            [*TEXTS, "", " "], [*LABELS, "food", "food"], dev=(["a", "b"], ["food", "travel"])
        )
    assert {warning.filename for warning in caught} == {__file__}
    assert "2 training rows with empty text" in str(caught[0].message)
    assert "1 dev rows with labels not in training: 'travel'" in str(caught[1].message)


@pytest.mark.parametrize("share", [0, None], ids=["filters alone", "with a linear term"])
@pytest.mark.parametrize("weights", ["balanced", {"rare": 9}])
def test_class_weights_offset_an_imbalance(weights, share):
    texts, labels = ["same text"] * 100, ["rare"] * 10 + ["common"] * 90
    settings = {**SMALL, "batch_size": 100, "epochs": 60, "dev_fraction": 0, "label_smoothing": 0}
    settings["linear_share"] = share
    plain, weighted = (
        Classifier(**settings, class_weight=given).fit(texts, labels).predict_proba(texts)[0, 1]
        for given in (None, weights)
    )
    assert (plain, weighted) == pytest.approx((0.1, 0.5), abs=0.08)


@pytest.mark.parametrize("preset", [None, "thucnews", "kim"])
def test_resuming_equals_an_uninterrupted_run(preset, tmp_path, monkeypatch):
    settings = {**SMALL, "epochs": 3, "check_every": 4}
    whole = Classifier(preset, **settings).fit(TEXTS, LABELS)
    state, rows = tmp_path / "state.safetensors", Trainer.batch_rows

    def interrupted(self, step):
        if step == 14:
            raise KeyboardInterrupt
        return rows(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "_TIME_SHARE", float("inf"))
        patch.setattr(Trainer, "batch_rows", interrupted)
        Classifier(preset, **settings).fit(TEXTS, LABELS, checkpoint=state)
    with pytest.raises(ValueError, match="other data or settings"):
        Classifier(preset, **settings).fit(TEXTS[1:], LABELS[1:], checkpoint=state, resume=True)
    steps = []
    monkeypatch.setattr(Trainer, "batch_rows", lambda s, n: steps.append(n) or rows(s, n))
    resumed = Classifier(preset, **settings).fit(TEXTS, LABELS, checkpoint=state, resume=True)
    assert steps[0] == 12
    assert same_weights(whole, resumed)
    assert whole.history_ == resumed.history_


def test_some_class_must_have_a_weight():
    with pytest.raises(ValueError, match="0 for every class"):
        Classifier(class_weight=dict.fromkeys(LABELS, 0)).fit(TEXTS, LABELS)


def test_a_damaged_checkpoint_is_named(tmp_path):
    state, classifier = tmp_path / "state.safetensors", Classifier(**{**SMALL, "epochs": 2})
    classifier.fit(TEXTS, LABELS, checkpoint=state)
    state.write_bytes(state.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
        classifier.fit(TEXTS, LABELS, checkpoint=state, resume=True)


@pytest.mark.parametrize(
    ("rows", "distinct_tokens", "epochs", "size"),
    [(5000, 500, None, 0.5), (5000, 500, 1, 0), (50_000, 50_000, 2, 0.25), (50_000, 5000, 2, 0)],
)
def test_the_second_pass_is_made_where_it_gains(rows, distinct_tokens, epochs, size):
    for given, expected in ((None, size), (0.1, 0.1)):
        choices = Choices(None, {"epochs": epochs, "adversarial": given})
        choices.suit_texts(rows, 20 * rows, distinct_tokens, is_multi=False)
        assert choices.recipe().adversarial == expected


def test_other_widths_share_the_default_filters():
    long = [text * 60 for text in TEXTS[:8]]  # whose default is 256 and 128 filters
    classifier = Classifier(kernel_sizes=(2, 3, 4), embed_dim=8, epochs=1).fit(long, LABELS[:8])
    assert classifier.fitted.settings["num_filters"] == 128


@pytest.mark.parametrize(
    ("preset", "optimizer", "rate"), [(None, "adadelta", 1), ("kim", "adam", 1e-3)]
)
def test_another_optimizer_brings_a_rate_that_it_learns_at(preset, optimizer, rate):
    classifier = Classifier(preset, optimizer=optimizer, epochs=8, embed_dim=32, batch_size=8)
    assert classifier.fit(TEXTS, LABELS).score(TEXTS, LABELS) > 0.8
    assert classifier.fitted.settings["learning_rate"] == rate


@pytest.mark.parametrize("embedding", ["frozen", "tuned", "two-channel"])
def test_pretrained_vectors(tmp_path, capsys, embedding):
    (tmp_path / "v.txt").write_text("球 1 2 3\nthe 4 5 6\nabsent 0 0 0\n", "utf-8")
    settings = {**SMALL, "epochs": 1, "embed_dim": None, "embedding_learning_rate": 0.01}
    classifier = Classifier(
        **settings, vectors=tmp_path / "v.txt", embedding=embedding, verbose=True
    )
    model = classifier.fit(TEXTS, LABELS).fitted
    assert "vectors of 3 for 2 of" in capsys.readouterr().err
    row = model.network.embedding.weight[model.encoder.tokens.index("球")]
    moved = (row - torch.tensor([1, 2, 3]) * (2 if embedding == "two-channel" else 1)).abs().max()
    assert moved == 0 if embedding == "frozen" else 0 < moved < 0.2


def test_tensorboard_logs(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    classifier = Classifier(**{**SMALL, "epochs": 2}).fit(TEXTS, LABELS, tensorboard=tmp_path)
    logs = events.EventAccumulator(str(tmp_path)).Reload()
    tags = {"dev/loss": "dev_loss", "train/accuracy": "train_accuracy"}
    for tag, name in {**tags, "loss_includes/label_smoothing": "label_smoothing"}.items():
        expected = [check[name] for check in classifier.history_]
        assert [event.value for event in logs.Scalars(tag)] == pytest.approx(expected)


def test_two_processes_under_torchrun_train_the_model_that_one_does(tmp_path):
    # 153 training rows in batches of 19 leave the second process an empty last batch.
    off = dict.fromkeys(("dropout", "token_dropout", "pair_dropout", "adversarial"), 0)
    settings = {**SMALL, **off, "epochs": 2, "batch_size": 19, "dev_fraction": 0.045}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    train = ["--nproc-per-node=2", "-m", "fastcnn", "train", SAMPLE, "--out", tmp_path, *options]
    done = subprocess.run([sys.executable, *torchrun, *train], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("153 rows to train on") == 1
    assert done.stderr.count("still clearly improving") == 1
    alone, shared = Classifier(**settings).fit(TEXTS, LABELS), fastcnn.load(tmp_path)
    np.testing.assert_allclose(shared.predict_proba(TEXTS), alone.predict_proba(TEXTS), atol=1e-3)
    assert shared.history_[0] == pytest.approx(alone.history_[0], abs=0.01)


def test_a_character_model_resumes_too(tmp_path, monkeypatch):
    settings = {"model": "lrn-charfcn", "max_length": 150, "epochs": 2, "dev_fraction": 0}
    data, state = (TEXTS[:12], LABELS[:12]), tmp_path / "state.safetensors"
    whole, rows = Classifier(**settings).fit(*data), Trainer.batch_rows
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "batch_rows", lambda s, step: rows(s, step // (1 - step)))
        Classifier(**settings).fit(*data, checkpoint=state)
    assert state.exists()
    assert same_weights(whole, Classifier(**settings).fit(*data, checkpoint=state, resume=True))

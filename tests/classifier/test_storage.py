import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fastcnn
from fastcnn import Classifier
from fastcnn.runtime import storage
from tests.classifier.sample import LABELS, SMALL, TEXTS, same_weights

FIXTURES = Path(__file__).parent / "saved_models"


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "model"))


@pytest.fixture(scope="module")
def other():
    return Classifier(**{**SMALL, "epochs": 1}).fit(TEXTS, LABELS)


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.iterdir()))
def test_models_of_every_format_still_open_and_predict_the_same(version, tmp_path):
    """Never regenerate these: add a folder when the format changes."""
    expected = json.loads((FIXTURES / version / "expected.json").read_text("utf-8"))
    loaded = fastcnn.load(FIXTURES / version)
    loaded.save(tmp_path)
    for classifier in (loaded, fastcnn.load(tmp_path)):
        found = classifier.predict_proba(list(expected))
        np.testing.assert_allclose(found, list(expected.values()), atol=1e-5)


def test_the_folder_holds_all_that_prediction_needs(tmp_path):
    words, stop_words = tmp_path / "words.txt", tmp_path / "stop.txt"
    words.write_text("云原生数据库\t10\tn\n", "utf-8")
    stop_words.write_text("\ufeff发布\u200b\r\n", "utf-8")
    settings = {**SMALL, "tokenizer": None, "epochs": 1}
    classifier = Classifier(**settings, user_dictionary=words, stop_words=stop_words)
    classifier.fit(TEXTS, LABELS).save(tmp_path / "model")
    words.unlink()
    stop_words.unlink()
    loaded = fastcnn.load(tmp_path / "model")
    assert loaded.fitted.encoder.tokenizer("发布云原生数据库") == ["云原生数据库"]
    np.testing.assert_array_equal(loaded.predict_proba(TEXTS), classifier.predict_proba(TEXTS))
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}
    assert same_weights(loaded.fit(TEXTS, LABELS), classifier)


def test_a_loaded_model_no_longer_depends_on_its_files(fitted, folder):
    loaded = fastcnn.load(folder)
    (weights,) = folder.glob("weights-*")
    with open(weights, "r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert same_weights(loaded, fitted)
    np.testing.assert_array_equal(loaded.fitted.encoder.pairs, fitted.fitted.encoder.pairs)


@pytest.mark.parametrize("widths", [range(2, 4), np.array([2, 3])])
def test_settings_from_any_sequence_can_be_saved(widths, tmp_path):
    Classifier(**{**SMALL, "epochs": 1}, kernel_sizes=widths).fit(TEXTS, LABELS).save(tmp_path)
    assert fastcnn.load(tmp_path).kernel_sizes == [2, 3]


def test_a_tokenizer_function_must_be_given_again(tmp_path):
    classifier = Classifier(**{**SMALL, "tokenizer": list, "epochs": 1}).fit(TEXTS, LABELS)
    classifier.save(tmp_path)
    for wrong in (None, "char"):
        with pytest.raises(ValueError, match="tokenizer="):
            fastcnn.load(tmp_path, tokenizer=wrong)
    loaded = fastcnn.load(tmp_path, tokenizer=list)
    np.testing.assert_array_equal(loaded.predict_proba(TEXTS), classifier.predict_proba(TEXTS))


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("successes", [0, 1])
def test_a_failed_save_leaves_the_earlier_model(
    fitted, other, folder, monkeypatch, step, successes
):
    calls, real = iter(range(successes)), getattr(os, step)

    def fail(*arguments):
        if next(calls, None) is None:
            assert same_weights(fastcnn.load(folder), fitted)  # what a kill would leave
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        other.save(folder)
    assert same_weights(fastcnn.load(folder), fitted)


def test_saving_replaces_a_model_and_nothing_else(other, folder):
    (folder / "notes.txt").write_text("mine")
    (folder / ".model.json.0123abcd.partial").write_text("left by a kill")
    other.save(folder)
    assert same_weights(fastcnn.load(folder), other)
    assert len(list(folder.iterdir())) == 3
    (folder / "model.json").write_text('{"someone": "else"}')
    with pytest.raises(ValueError, match="not fastcnn's"):
        other.save(folder)


@pytest.mark.parametrize("pattern", ["model.json", "weights-*"])
def test_a_truncated_or_missing_file(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut short"):
        fastcnn.load(folder)
    path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=path.name):
        fastcnn.load(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=storage.FORMAT_VERSION + 1), "upgrade fastcnn"),
        (lambda m: m.pop("labels"), "'labels' is missing"),
        (lambda m: m["labels"]["classes"].pop(), "labels do not fit"),
        (lambda m: m["text"]["tokens"].pop(), "vocabulary does not fit"),
        (lambda m: m["network"].update(num_filters=3), "damaged"),
        (lambda m: m.update(weights="../elsewhere"), "damaged"),
    ],
)
def test_a_newer_or_damaged_description(folder, edit, message):
    manifest = json.loads((folder / "model.json").read_bytes())
    edit(manifest)
    (folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        fastcnn.load(folder)


@pytest.mark.parametrize("value", [0, -1, None, 10**7, 10**30, "8", 1.5, [], {}], ids=str)
@pytest.mark.parametrize(
    "key",
    [
        *("format_version", "max_length", "source", "source.class_names"),
        *(f"labels.{name}" for name in ("classes", "form", "may_be_empty")),
        *(f"network.{name}" for name in ("family", "vocab_size", "embed_dim", "num_classes")),
        *(f"network.{name}" for name in ("kernel_sizes", "num_filters", "padding", "dropout")),
        *(f"text.{name}" for name in ("tokenizer", "tokens", "normalization")),
    ],
)
def test_a_bad_value_gives_one_line_before_the_network_is_built(folder, monkeypatch, key, value):
    manifest = json.loads((folder / "model.json").read_bytes())
    outer, _, name = key.rpartition(".")
    (manifest[outer] if outer else manifest)[name] = value
    (folder / "model.json").write_text(json.dumps(manifest))
    harmless = [("max_length", 10**7), ("padding", 0), ("dropout", 0), ("normalization", None)]
    if (name, value) in [*harmless, ("class_names", {})]:
        assert len(fastcnn.load(folder).predict(TEXTS[:2])) == 2
        return
    monkeypatch.setattr(storage, "Model", None)
    with pytest.raises(ValueError, match=r"damaged|upgrade") as caught:
        fastcnn.load(folder)
    assert "\n" not in str(caught.value)
    assert "not callable" not in str(caught.value)


@pytest.mark.parametrize("length", [0, 10**9])
def test_a_character_models_length_must_fit_its_weights(tmp_path, monkeypatch, length):
    Classifier(model="charcnn", max_length=200, epochs=1).fit(
        TEXTS[:8:2] + TEXTS[-4:], [0, 1] * 4
    ).save(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_bytes())
    manifest["max_length"] = manifest["network"]["length"] = length
    manifest["text"]["characters"]["length"] = length
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(storage, "Model", None)
    with pytest.raises(ValueError, match=f"length is {length}, not a whole number"):
        fastcnn.load(tmp_path)


def test_weights_and_partial_files_that_are_not_the_models_stay(other, folder):
    names = ["weights-0123456789abcdef.safetensors", ".checkpoint.safetensors.0123abcd.partial"]
    for name in names:
        (folder / name).write_text("someone else's")
    other.save(folder)
    assert all((folder / name).exists() for name in names)


def test_saves_and_loads_at_once_always_meet_one_whole_model(fitted, other, saved, folder):
    code = "import fastcnn, sys\nmodel = fastcnn.load(sys.argv[1])\nprint(flush=True)\n"
    code += "for _ in range(60): model.save(sys.argv[2])"
    command = [sys.executable, "-c", code, saved, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        process.stdout.readline()
        saves = [pool.submit(model.save, folder) for _ in range(30) for model in (fitted, other)]
        while process.poll() is None or not all(save.done() for save in saves):
            loaded = fastcnn.load(folder)
            assert same_weights(loaded, fitted) or same_weights(loaded, other)
    assert process.returncode == 0
    assert [save.exception() for save in saves] == [None] * 60
    assert len(list(folder.iterdir())) == 2
    fastcnn.load(folder)


def test_a_load_starts_again_if_the_model_is_replaced_under_it(other, folder, monkeypatch):
    read, saves = storage._read_manifest, [other]

    def read_and_be_overtaken(*arguments):
        manifest = read(*arguments)
        if saves:
            saves.pop().save(folder)
        return manifest

    monkeypatch.setattr(storage, "_read_manifest", read_and_be_overtaken)
    assert same_weights(fastcnn.load(folder), other)


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS * 4], ids=["one", "many"])
def test_predictions_and_saves_follow_edits_of_the_network(saved, tmp_path, texts):
    classifier = fastcnn.load(saved)
    before = classifier.predict_logits(texts)
    network = classifier.fitted.network.train().requires_grad_()
    for edits in (1, 2):
        network.fc.bias.data += 1
        np.testing.assert_allclose(classifier.predict_logits(texts), before + edits, atol=1e-5)
    assert network.training
    classifier.save(tmp_path)
    np.testing.assert_allclose(fastcnn.load(tmp_path).predict_logits(texts), before + 2, atol=1e-5)

    network.fc = torch.nn.Linear(network.fc.in_features, 9)
    with pytest.raises(ValueError, match="changed so that it could not be loaded"):
        classifier.save(tmp_path)
    fastcnn.load(tmp_path)

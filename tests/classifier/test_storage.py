import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastcnn
from fastcnn import Classifier
from tests.classifier.sample import LABELS, SMALL, TEXTS, same_weights

FIXTURES = Path(__file__).parent / "saved_models"


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "model"))


@pytest.fixture(scope="module")
def other():
    return Classifier(**{**SMALL, "epochs": 1}).fit(TEXTS, LABELS)


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.iterdir()))
def test_models_of_every_format_still_open_and_predict_the_same(version):
    """Never regenerate these: add a folder when the format changes."""
    expected = json.loads((FIXTURES / version / "expected.json").read_text("utf-8"))
    found = fastcnn.load(FIXTURES / version).predict_proba(list(expected))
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
        (lambda m: m.update(format_version=2), "upgrade fastcnn"),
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

import hashlib
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch

import fastcnn
from fastcnn.networks.architecture import TABLE
from fastcnn.runtime.compressed_table import CompressedTable
from fastcnn.runtime.table_coder import TableCoder
from tests.classifier.sample import LABELS, SAMPLE, TEXTS
from tests.classifier.test_without_torch import SLIM, USE, python
from tests.released import models


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def size_of(folder):
    return sum(map(len, files_of(folder).values()))


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def wide():
    """Its table is most of its size, as in a real model."""
    settings = {"tokenizer": "char", "embed_dim": 96, "num_filters": 8, "linear_share": 0}
    return fastcnn.Classifier(**settings, epochs=12, device="cpu").fit(TEXTS, LABELS)


@pytest.fixture(scope="module")
def small(wide):
    return wide.compress(megabytes=0.1)


@pytest.fixture
def source(wide, tmp_path):
    wide.save(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("name", [name for name in models.NAMES if "large" not in name])
def test_every_kind_of_model_compresses_and_stays_as_it_was_compressed(name, tmp_path):
    small = models.load(name).compress()
    logits = small.predict_logits(models.TEXTS)
    assert relative_error(logits, models.expected(name)["logits"]) < 0.04
    small.save(tmp_path / "first")
    loaded = models.load(name, tmp_path / "first")
    for copy in (loaded, loaded.compress(), pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(copy.predict_logits(models.TEXTS), logits)
        copy.save(tmp_path / "again")
        assert files_of(tmp_path / "again") == files_of(tmp_path / "first")


def test_a_character_model_shrinks_to_a_quarter():
    classifier = models.load("charcnn")
    figures = classifier.compress().compression_
    assert figures["bytes_after"] < 0.26 * figures["bytes_before"]
    with pytest.raises(ValueError, match=r"does not fit in 1 MB; it needs 2\.\d\d MB"):
        classifier.compress(megabytes=1)


def test_the_folder_fits_the_size_asked_for_and_more_room_gives_less_error(wide, tmp_path):
    exact, errors = wide.predict_logits(TEXTS), []
    for megabytes in (0.08, 0.1, 0.15):
        small = wide.compress(megabytes=megabytes)
        small.save(tmp_path)
        assert 0.95 * megabytes < size_of(tmp_path) / 1e6 <= megabytes
        assert small.compression_["bytes_after"] == size_of(tmp_path)
        errors.append(relative_error(small.predict_logits(TEXTS), exact))
    assert 0.05 > errors[0] > errors[1] > errors[2]
    np.testing.assert_array_equal(wide.predict_logits(TEXTS), exact)


def test_the_default_size_grows_rather_than_starve_the_vectors(wide, monkeypatch):
    monkeypatch.setattr("fastcnn.runtime.compression.DEFAULT_BYTES", 1000)
    table = wide.compress().fitted.arrays[TABLE]
    assert len(table.codes) / table.shape[0] == pytest.approx(32, rel=0.05)
    with_term = fastcnn.Classifier(tokenizer="char", num_filters=8, epochs=1).fit(TEXTS, LABELS)
    table = with_term.compress().fitted.arrays[TABLE]
    assert len(table.codes) / table.shape[0] == pytest.approx(20, rel=0.05)


def test_a_compressed_model_can_be_made_smaller_still(small):
    with pytest.warns(UserWarning, match="usually costs accuracy"):
        assert small.compress(megabytes=0.06).compression_["bytes_after"] <= 60_000


def test_accuracy_is_measured_before_and_after(wide, capsys):
    wide.set_params(verbose=True)
    with pytest.warns(UserWarning):
        tiny = wide.compress(iter(TEXTS), iter(LABELS), megabytes=0.055)
    wide.set_params(verbose=False)
    figures = tiny.compression_
    assert figures["rows"] == len(TEXTS)
    assert figures["accuracy_before"] == wide.score(TEXTS, LABELS)
    assert figures["accuracy_after"] == tiny.score(TEXTS, LABELS)
    assert "Accuracy on 160 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"megabytes": 0.01}, "does not fit in 0.01 MB"),
        *(({"megabytes": x}, "a number above 0") for x in (0, -1, "3", np.nan, np.inf)),
        ({"texts": TEXTS}, "both texts and labels"),
    ],
)
def test_bad_arguments_are_named(wide, arguments, message):
    with pytest.raises(ValueError, match=message):
        wide.compress(**arguments)


def test_explanations_of_a_compressed_model_sum_to_its_logits(small):
    for explanation, logits in zip(small.explain(TEXTS), small.predict_logits(TEXTS), strict=True):
        total = explanation.bias + sum(phrase.contribution for phrase in explanation.phrases)
        assert total == pytest.approx(logits.max(), abs=1e-4)


def test_the_network_of_a_compressed_model_can_be_read_and_edited(small, tmp_path):
    small.save(tmp_path)
    classifier, before = fastcnn.load(tmp_path), files_of(tmp_path)
    network = classifier.fitted.network
    exact = small.predict_logits(TEXTS)
    np.testing.assert_allclose(classifier.predict_logits(TEXTS), exact, atol=1e-4)
    classifier.save(tmp_path)
    assert files_of(tmp_path) == before
    network.embedding.weight[2:20] *= 1.5
    network.fc.weight += torch.linspace(0, 0.1, network.fc.in_features)
    classifier.save(tmp_path)
    edited = classifier.predict_logits(TEXTS)
    np.testing.assert_allclose(fastcnn.load(tmp_path).predict_logits(TEXTS), edited, atol=1e-4)
    assert relative_error(classifier.compress().predict_logits(TEXTS), edited) < 0.02
    network.fc.bias[0] = torch.nan
    with pytest.raises(ValueError, match=r"fc\.bias holds NaN"):
        classifier.compress()


def test_rows_decode_as_the_format_describes(small):
    table = small.fitted.arrays[TABLE]
    stream, start, coefficients = table.codes.tobytes(), 0, []
    for grade, scale in zip(table.grades, table.scales, strict=True):
        widths = table.bits[grade].tolist()
        size = -(-sum(widths) // 8)
        number, start, row = (
            int.from_bytes(stream[start : start + size], "little"),
            start + size,
            [],
        )
        for width, step in zip(widths, table.steps[grade], strict=True):
            number, code = divmod(number, 2**width)
            row.append((code - (2**width - 1) / 2) * step * scale)
        coefficients.append(row)
    coefficients, pairs = np.array(coefficients), small.fitted.encoder.pairs
    coefficients[-len(pairs) :] += coefficients[pairs[:, 0]]
    assert len(np.unique(table.bits)) > 5
    np.testing.assert_allclose(np.asarray(table), coefficients @ table.basis, atol=1e-5)


@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e4])
@pytest.mark.parametrize(("rows", "dim"), [(3, 1), (5, 40), (400, 7)])
def test_tables_of_any_shape_and_scale_are_coded_closely(rows, dim, scale):
    random = np.random.default_rng(0)
    table = (scale * random.standard_t(3, (rows, dim))).astype(np.float32)
    table[0] = 0
    filters = random.normal(size=(64, 1, 2, dim)).astype(np.float32)
    arrays = {TABLE: table, "convs.0.weight": filters, "convs.0.bias": 0, "fc.weight": np.eye(64)}
    coded = np.asarray(TableCoder(arrays, np.array([1], np.int32)).table(rows * dim))
    assert np.linalg.norm(coded - table) <= 0.03 * np.linalg.norm(table)
    assert not coded[0].any()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("embedding.codes", lambda a: a[:-1], "codes are not"),
        ("embedding.bits", lambda a: a + 9, "bits do not fit"),
        ("embedding.grades", lambda a: a + 100, "grades do not fit"),
        ("embedding.grades", lambda a: a.astype(np.int32), "grades do not fit"),
        ("embedding.scales", lambda a: a[1:], "scales do not fit"),
        ("embedding.steps", lambda a: a * np.nan, "steps do not fit"),
        ("embedding.basis", lambda a: a[:, :5], "basis"),
        ("embedding.basis", None, "is missing"),
        ("vocabulary.pairs", lambda a: a + 5000, "do not fit"),
        ("fc.weight.scales", lambda a: a[:1], "one scale for each output"),
        ("fc.weight.scales", None, "is missing"),
    ],
)
def test_a_file_whose_arrays_do_not_fit_is_refused(small, tmp_path, name, change, message):
    small.save(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_bytes())
    arrays = safetensors.numpy.load_file(tmp_path / manifest["weights"])
    array = arrays.pop(name)
    weights = safetensors.numpy.save(arrays | ({name: change(array).copy()} if change else {}))
    manifest["weights"] = f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"
    (tmp_path / manifest["weights"]).write_bytes(weights)
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        fastcnn.load(tmp_path)


def test_the_table_stays_compressed_in_memory(small, tmp_path, monkeypatch):
    small.save(tmp_path)
    monkeypatch.delattr(CompressedTable, "__array__")
    loaded = fastcnn.load(tmp_path)
    assert loaded.explain(TEXTS[:1])[0].label == loaded.predict(TEXTS)[0]
    assert isinstance(loaded.fitted.arrays[TABLE], CompressedTable)


def test_the_command_reports_sizes_and_accuracies(run, wide, source, tmp_path):
    out = tmp_path / "out"
    report = run("compress", source, "--out", out, "--megabytes", 0.1, "--data", SAMPLE).out
    assert f"Size: {size_of(source) / 1e6:.2f} MB before, 0.10 MB after" in report
    before, after = (model.score(TEXTS, LABELS) for model in (wide, fastcnn.load(out)))
    assert f"Accuracy on 160 rows: {before:.2%} before, {after:.2%} after" in report
    figures = json.loads(run("compress", source, "--out", out, "--overwrite", "--json").out)
    assert figures == {"bytes_before": size_of(source), "bytes_after": size_of(out)}


def test_the_command_loses_no_model(run, source, tmp_path):
    other, link = tmp_path / "other", tmp_path / "link"
    models.load("char").save(other)
    link.symlink_to(source)
    before = files_of(source), files_of(other)
    for out in (source, link, other / ".." / "source", other / "none" / ".." / ".." / "source"):
        error = run("compress", source, "--out", out, "--overwrite", status=1).err
        assert "must not be MODEL's folder" in error
    assert "--overwrite" in run("compress", source, "--out", other, status=1).err
    run("compress", source, "--out", other, "--overwrite", "--data", tmp_path / "none", status=1)
    assert (files_of(source), files_of(other)) == before


def test_compressing_and_using_the_result_need_only_numpy(source, tmp_path):
    command = "from fastcnn.cli import main; sys.exit(main(['compress', *sys.argv[1:]]))"
    python(SLIM + command, source, "--out", tmp_path / "out", "--data", SAMPLE)
    assert "sports" in python(SLIM + USE, tmp_path / "out", SAMPLE)

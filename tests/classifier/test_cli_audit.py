"""`audit`, and `evaluate --errors`."""

import json
import os

import openpyxl
import pytest

from fastcnn import Classifier
from fastcnn.cli import inputs, listing
from tests.classifier.sample import LABELS, TEXTS, rows_of, topics
from tests.classifier.test_without_torch import SLIM, python
from tests.datafiles.files import table

CLASSES = ["体育", "=财经", "科技"]


def listed(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")  # by which Excel knows UTF-8
    return rows_of(path.read_text("utf-8-sig"))


@pytest.fixture
def data(tmp_path):
    """Id 5 has a wrong label, 90 is a copy of 8 with another, and the test file has 2's text."""
    texts, labels = topics(90, 3, telling=0.9)
    texts[0] = texts[0].replace(" ", "\n", 2)
    labels[5] = (labels[5] + 1) % 3
    rows = list(zip(range(91), [*texts, texts[8]], [*labels, (labels[8] + 1) % 3], strict=True))
    (folder := tmp_path / "data").mkdir()
    (folder / "train.csv").write_text(table([("id", "text", "label"), *rows]))
    (folder / "test.csv").write_text(table([("id", "text"), (100, "w1 w2"), (101, texts[2])]))
    (folder / "class.txt").write_text("\n".join(CLASSES), "utf-8")
    return folder


@pytest.fixture
def wrong(tmp_path):
    """Every third label is the last class's, and the texts end in what a file may trip over."""
    texts = [f"=1+1 {text} 汉字\x01" for text in TEXTS[:30]]
    rows = [(f"00{n}", text, LABELS[-1 if n % 3 == 0 else n]) for n, text in enumerate(texts)]
    path = tmp_path / "wrong.csv"
    path.write_text("\n" + table([("row", "text", "label"), *rows]), "utf-8")
    return path, rows


def test_a_data_set_folder(run, data, tmp_path):
    done = run("audit", data, "--out", tmp_path / "found.csv", "--keep", "id", "--folds", 3)
    rows = listed(tmp_path / "found.csv")
    assert {(row["id"], row["line"], row["row"]) for row in rows[:2]} == {
        ("5", "9", "7"),
        ("90", "94", "92"),
    }
    assert {row["label"] for row in rows} <= {"", "体育", "'=财经", "科技"}
    assert [(row["problem"], row["file"], row["id"], row["group"]) for row in rows[-4:]] == [
        ("conflict", str(data / "train.csv"), "8", "1"),
        ("conflict", str(data / "train.csv"), "90", "1"),
        ("overlap", str(data / "test.csv"), "101", "2"),
        ("overlap", str(data / "train.csv"), "2", "2"),
    ]
    assert "line 9 (row 7)" in done.out and "test.csv line 3; line 6 (row 4)" in done.out
    assert "Fold 3 of 3" in done.err


@pytest.mark.parametrize("content", ["no copy\n{}\n", "no copy\t0\n{}\t1\n"])
def test_a_test_file_of_lines_or_with_labels(run, data, tmp_path, content):
    (test := tmp_path / "new.txt").write_text(content.format(topics(90, 3, telling=0.9)[0][4]))
    out, text = tmp_path / "found.jsonl", (data / "train.csv").read_text()
    done = run("audit", "-", "--test", test, "--out", out, "--json", "--quiet", stdin=text)
    assert not done.err
    assert json.loads(done.out).items() >= {"rows": 91, "conflicts": 1, "overlaps": 1}.items()
    places = [(row["file"], row["line"]) for row in map(json.loads, out.open(encoding="utf-8"))]
    assert places[-2:] == [(str(test), 2), ("standard input", 8)]


def test_unlabelled_test_texts_in_a_pipe_are_refused_rather_than_half_read(run, data):
    assert "not a pipe" in run("audit", data, "--test", "-", stdin="one\ntwo\n", status=1).err


def test_errors_in_each_format(run, saved, fitted, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_ROWS_PER_CHUNK", 7)
    monkeypatch.setattr(listing, "_SHEET_ROWS", 4)
    path, rows = wrong
    expected = fitted.errors([row[1] for row in rows], [row[2] for row in rows])
    assert len(expected) > 4
    report = run("evaluate", saved, path).out
    for name in ("e.csv", "e.jsonl", "e.xlsx"):
        assert run("evaluate", saved, path, "--errors", tmp_path / name, "--keep", 1).out == report

    found = [json.loads(line) for line in (tmp_path / "e.jsonl").open(encoding="utf-8")]
    assert found == [
        {"file": str(path), "line": one.index + 3, "row": one.index + 3}
        | {"input_row": rows[one.index][0], "text": one.text, "label": one.label}
        | {"predicted": one.predicted, "probability": round(one.probability, 6)}
        | {"label_probability": round(one.label_probability, 6)}
        | {"phrases": [phrase.text for phrase in one.phrases]}
        for one in expected
    ]
    assert [row["text"] for row in listed(tmp_path / "e.csv")] == [f"'{x.text}" for x in expected]
    sheets = openpyxl.load_workbook(tmp_path / "e.xlsx").worksheets
    cells = [row for sheet in sheets for row in sheet.iter_rows(min_row=2)]
    assert len(sheets) > 1 and not any(cell.data_type == "f" for row in cells for cell in row)
    assert [[cell.value for cell in row[2:5]] for row in cells] == [
        [row["row"], row["input_row"], row["text"].replace("\x01", " ")] for row in found
    ]


def test_errors_with_several_labels_and_with_none(run, tmp_path):
    texts, labels = topics(200, 3, telling=0.9)
    sets = [{label, 3} if label else {label} for label in labels]
    Classifier(epochs=10).fit(texts, sets).save(model := tmp_path / "model")
    rows = [{"text": text, "labels": [*found]} for text, found in zip(texts, sets, strict=True)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows[:20])))
    run("evaluate", model, path, "--errors", tmp_path / "none.csv")
    assert listed(tmp_path / "none.csv") == []
    row = labels.index(1)
    rows[row]["labels"] = [3]
    path.write_text("\n".join(map(json.dumps, rows[:20])))
    run("evaluate", model, path, "--errors", tmp_path / "one.csv")
    (found,) = listed(tmp_path / "one.csv")
    assert [found[name] for name in ("line", "label", "predicted", "disputed")] == [
        *(str(row + 1), "3", "1|3", "1")
    ]


def test_a_long_text_stays_in_one_cell(run, saved, tmp_path):
    rows = [("text", "label"), *((TEXTS[0] + " =x" * 20_000, label) for label in {*LABELS})]
    (path := tmp_path / "long.csv").write_text(table(rows), "utf-8")
    run("evaluate", saved, path, "--errors", tmp_path / "e.csv")
    assert {len(row["text"]) for row in listed(tmp_path / "e.csv")} == {16_003}


@pytest.mark.parametrize("command", ["audit", "evaluate"])
def test_nothing_is_overwritten_and_nothing_trained_in_vain(
    run, saved, data, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(Classifier, "fit", None)
    start = ["audit", data, "--out"] if command == "audit" else [command, saved, data, "--errors"]
    os.link(data / "test.csv", tmp_path / "link.csv")
    (tmp_path / "notes.csv").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for options, message in [
        ([data / "test.csv", "--overwrite"], "is one of the inputs"),
        ([tmp_path / "link.csv", "--overwrite"], "is one of the inputs"),
        ([data / "class.txt", "--overwrite"], "name another file|could be taken for data"),
        ([data / "train.csv", "--overwrite"], "is one of the inputs|could be taken for data"),
        ([tmp_path / "notes.csv"], "pass --overwrite"),
        ([data / "dev_errors.csv"], "could be taken for data"),
        ([tmp_path / "e.xls"], "ends in .csv"),
        ([tmp_path / "nowhere" / "e.csv"], "No such file"),
    ]:
        error = run(*start, *options, status=1).err
        assert any(part in error for part in message.split("|"))
    assert f"pass {start[-1]} too" in run(*start[:-1], "--keep", "id", status=1).err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_both_work_without_torch(saved, data, wrong, tmp_path):
    script = """
from fastcnn.cli import main
model, wrong, data, out = sys.argv[1:]
assert main(["evaluate", model, wrong, "--errors", out]) == 0
del sys.modules["scipy"]
assert main(["audit", data, "--out", out, "--overwrite", "--folds", "2"]) == 0
"""
    assert "Suspect labels" in python(SLIM + script, saved, wrong[0], data, tmp_path / "e.csv")

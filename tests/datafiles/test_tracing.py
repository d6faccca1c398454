"""Every source says where a person finds each row."""

import gzip
import json

import openpyxl
import pandas
import pytest

from fastcnn.datafiles.folders import would_be_read
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.tracing import TracingReader

ROWS = [{"text": f'the text {{number}} "{n}" [of six', "label": "ab"[n % 2]} for n in range(3)]
CSV = 'Survey\n\nid,"full\ntext",label\n1,"one\n\nof them",a\n\n,,\n2,the second,b\n3,the last,a\n'


def places(path, **options):
    reader = TracingReader(path, ReadOptions(**options))
    return [reader.locate(row.line) for row in reader]


@pytest.mark.parametrize(
    ("name", "content", "lines", "rows"),
    [
        ("a.csv", CSV, [5, 10, 11], [4, 7, 8]),
        ("a.csv", CSV.replace("\n", "\r\n"), [5, 10, 11], [4, 7, 8]),
        ("a.csv", "sep=;\ntext;label\none;a\ntwo;b\n", [3, 4], [2, 3]),
        ("a.tsv", 'text\tlabel\n"one\nmore"\ta\ntext\tlabel\ntwo\tb\n', [2, 5], [2, 4]),
        ("a.txt", "\n__label__a one\n\n__label__b two\n", [2, 4], [None, None]),
        ("a.txt", "0 one of them\n\n1 the second\n0 the last\n", [1, 3, 4], [None] * 3),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS)), [1, 3, 5], [None] * 3),
        ("a.json", json.dumps(ROWS, indent=1), [2, 6, 10], [1, 2, 3]),
        ("a.json", json.dumps({"v": ["1"], "rows": ROWS}, indent=1), [6, 10, 14], [1, 2, 3]),
        ("a.json", json.dumps(ROWS), [None] * 3, [1, 2, 3]),
        ("a.json", pandas.DataFrame(ROWS).to_json(indent=1), [None] * 3, [1, 2, 3]),
    ],
)
def test_text_files(write, name, content, lines, rows):
    path = write(name, content)
    assert places(path) == [(str(path), *place) for place in zip(lines, rows, strict=True)]
    packed = path.with_name(f"{name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert [place.line for place in places(packed)] == lines


def test_binary_files(tmp_path):
    book = openpyxl.Workbook()
    for row, cells in {3: ("text", "label"), 4: ("one\nmore", "a"), 7: ("two", "b")}.items():
        for column, cell in enumerate(cells, 2):
            book.active.cell(row, column, cell)
    book.save(tmp_path / "a.xlsx")
    assert [place[1:] for place in places(tmp_path / "a.xlsx")] == [(None, 4), (None, 7)]
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    assert [str(place) for place in places(tmp_path / "a.parquet")] == ["row 1", "row 2", "row 3"]


def test_folders_of_classes(write, tmp_path):
    bad, good = write("files/bad.txt", "\nso dull\n\ntoo long\n"), write("files/good.txt", "fun\n")
    expected = [(str(bad), 2, None), (str(bad), 4, None), (str(good), 1, None)]
    assert places(tmp_path / "files") == expected
    paths = [write(f"folders/{name}.txt", "a text") for name in ("a/1", "a/old/1", "b/1")]
    assert places(tmp_path / "folders") == [(str(path), None, None) for path in paths]


@pytest.mark.parametrize(
    ("files", "new", "expected"),
    [
        (["train.csv", "test.csv"], "errors.csv", False),
        (["train.csv", "test.txt"], "test.csv", True),
        (["train.csv"], "dev_errors.csv", True),
        (["reviews.csv"], "errors.csv", True),
        (["reviews.csv"], "../errors.csv", False),
        (["a/1.txt", "b/1.txt"], "errors.csv", True),
        (["train/a/1.txt", "train/b/1.txt"], "errors.csv", False),
        (["train/a/1.txt", "train/b/1.txt"], "train/a/errors.csv", True),
    ],
)
def test_which_new_files_would_change_a_data_set(write, tmp_path, files, new, expected):
    for name in files:
        write(f"data/{name}", "")
    assert would_be_read(tmp_path / "data" / new, tmp_path / "data") == expected

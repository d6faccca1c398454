"""Workbooks, Parquet, JSON documents and folders of classes read as the clean table does."""

import bz2
import datetime
import gzip
import json
import pickle
import random
import sys
import unicodedata
import zipfile

import openpyxl
import pandas as pd
import pytest
import xlwt

from fastcnn.datafiles.folders import find_files
from tests.datafiles.files import read, table

ROWS = [(f"row {n} of the café's 第{n}条 reviews", str(n % 3)) for n in range(12)]
FRAME = pd.DataFrame({"text": [a for a, _ in ROWS], "label": [int(b) for _, b in ROWS]})
CELLS = [["text", "label"], *FRAME.to_numpy().tolist()]
DAY = datetime.date(2020, 5, 1)
SHEETS = {
    "clean": CELLS,
    "no header": CELLS[1:],
    "title": [["Reviews in May"], [], *CELLS],
    "offset": [[], [], *([None, None, *row] for row in CELLS)],
    "blank rows": [*CELLS[:5], [], *CELLS[5:], [None, " "]],
    "dates": [
        ["when", *CELLS[0]],
        *([DAY.replace(day=1 + n % 2), *r] for n, r in enumerate(CELLS[1:])),
    ],
    "empty column": [[a, None, b] for a, b in CELLS],
}


def write_workbook(path, *sheets):
    if path.suffix == ".xls":
        book = xlwt.Workbook()
        for number, rows in enumerate(sheets):
            sheet = book.add_sheet(f"Sheet {number}")
            for down, row in enumerate(rows):
                for across, value in enumerate(row):
                    style = xlwt.easyxf(
                        num_format_str="D-MMM-YY"
                        if value and type(value) is type(DAY)
                        else "General"
                    )
                    sheet.write(down, across, value, style)
        book.save(path)
    else:
        with pd.ExcelWriter(path) as book:
            for number, rows in enumerate(sheets):
                frame = pd.DataFrame([dict(enumerate(row)) for row in rows], dtype=object)
                frame.to_excel(book, sheet_name=f"Sheet {number}", header=False, index=False)
    return path


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
@pytest.mark.parametrize("variant", SHEETS)
def test_workbooks(tmp_path, suffix, variant):
    assert (
        read(
            write_workbook(tmp_path / f"a{suffix}", [["Read me"], ["A note"]], SHEETS[variant], [])
        )
        == ROWS
    )


def test_a_workbooks_total_sheets_and_faults(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", CELLS[:3], [[], *CELLS, ["Total", 12]])
    with pytest.raises(ValueError, match="pass --sheet 'Sheet 0' or --sheet 'Sheet 1'"):
        read(path)
    with pytest.warns(UserWarning, match="row 15 is skipped as a total"):
        assert read(path, sheet="Sheet 1") == ROWS
    with pytest.raises(ValueError, match="no sheet 'x'; the sheets are Sheet 0, Sheet 1"):
        read(path, sheet="x")
    with pytest.raises(ValueError, match=r"a\.xlsx, row 14: the label is missing"):
        read(write_workbook(path, [*CELLS, ["one more text"]]))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.xlsx: it cannot be opened as a workbook"):
        read(path)


def test_a_stray_cell_in_a_far_corner_is_refused_before_it_costs_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "text", "x"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="reaches the cell XFD1048576"):
        read(tmp_path / "a.xlsx")


FRAMES = {
    "clean": FRAME,
    "categories": FRAME.astype({"label": "category"}),
    "index": FRAME.set_index(FRAME.index.map(lambda n: 7 * n * n)),
    "extras": FRAME.assign(when=pd.Timestamp(DAY), size=range(12), meta=[{"a": "b"}] * 12),
    "bytes": FRAME.assign(text=FRAME["text"].map(str.encode)),
}


@pytest.mark.parametrize("variant", FRAMES)
def test_parquet(tmp_path, variant):
    FRAMES[variant].to_parquet(tmp_path / "a.parquet", row_group_size=5)
    assert read(tmp_path / "a.parquet") == ROWS


def test_parquets_lists_and_faults(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    FRAME.assign(label=[["a", "b"], ["it's"], []] * 4).to_parquet(path)
    assert [label for _, label in read(path)[:3]] == [["a", "b"], ["it's"], []]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a\.parquet: it cannot be read as Parquet"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"fastcnn\[parquet\]"):
        read(path)


RECORDS = FRAME.to_dict("records")
DOCUMENTS = {
    "one line": json.dumps(RECORDS),
    "indented": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "windows": "\ufeff" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n") + "\r\n",
    "wrapped": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "wrapped on one line": json.dumps({"version": 1, "data": RECORDS}),
    "pandas": FRAME.to_json(),
    "columns": json.dumps(FRAME.to_dict("list")),
    "lines": FRAME.to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("variant", DOCUMENTS)
def test_json_documents(write, variant):
    assert read(write("a.json", DOCUMENTS[variant])) == ROWS


def test_a_field_that_first_comes_late(write):
    rows = [{"text": f"text number {n}", "label": n % 2} for n in range(600)]
    rows += [{"title": f"title {n}", "text": f"more text {n}", "label": 0} for n in range(9)]
    found = read(write("a.jsonl", "\n".join(map(json.dumps, rows))))
    assert (found[0][0], found[-1][0]) == ("text number 0", "more text 8 title 8")


@pytest.mark.parametrize(
    "saved", [str, lambda text: f"\ufeff{text}\r\n\r\n"], ids=["clean", "windows"]
)
def test_class_folders_and_files(write, tmp_path, saved):
    for n, (text, label) in enumerate(ROWS):
        write(f"folders/{label}/{'inner/' * (n % 2)}{n}.txt", saved(text))
    for label in "012":
        write(f"files/{label}.txt", saved("\n".join(a for a, b in ROWS if b == label)))
        write(f"suffixes/reviews.{label}", saved("\n".join(a for a, b in ROWS if b == label)))
    for clutter in ("README.md", ".DS_Store", "model/model.json", "unsup/1.txt", "__MACOSX/0/a"):
        for kind in ("folders", "files"):
            write(f"{kind}/{clutter}", "not data")
    for kind in ("folders", "files", "suffixes"):
        rows = read(find_files(tmp_path / kind)["train"])
        assert sorted(rows) == sorted(ROWS)


def test_train_and_test_folders_of_classes(write, tmp_path):
    for role in ("train", "test"):
        write(f"{role}/urls_pos.txt", "a link")
        write(f"{role}/urls_neg.txt", "a link")
        for label in ("pos", unicodedata.normalize("NFD", "négatif")):
            write(f"{role}/{label}/1.txt", "line one\nline two\n")
    files = find_files(tmp_path)
    assert files == {"train": tmp_path / "train", "test": tmp_path / "test"}
    assert read(files["train"]) == [("line one\nline two", label) for label in ("négatif", "pos")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"part1.txt": "some text", "part2.txt": "more text"}, "only numbered"),
        ({"texts.txt": "some text", "labels.txt": "pos"}, "not named like a class"),
        ({"may.txt": "pos\tsome text", "june.txt": "neg\tmore text"}, "labels of its own"),
        ({"may.csv": "a,b", "june.csv": "a,b"}, "is a table"),
        ({"may/a.csv": "a,b", "june/a.csv": "a,b"}, "is a table"),
        ({}, "no file named like train.txt"),
    ],
)
def test_folders_that_only_look_like_classes(write, tmp_path, files, message):
    for name, content in files.items():
        write(name, content)
    with pytest.raises(ValueError, match=message):
        read(find_files(tmp_path)["train"])


def test_other_binary_files_are_named_for_what_they_are(tmp_path):
    data = table(ROWS).encode()
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a.csv", data)
    kinds = {
        "a zip archive": (tmp_path / "zip").read_bytes(),
        "gzipped": gzip.compress(data),
        "compressed": bz2.compress(data),
        "a Python pickle": pickle.dumps(ROWS),
        "a PDF": b"%PDF-1.7\n" + data,
        "a binary file": random.Random(0).randbytes(4000),
    }
    for what, content in kinds.items():
        (tmp_path / "a.csv").write_bytes(content)
        with pytest.raises(ValueError, match=f"a.csv is {what}") as caught:
            read(tmp_path / "a.csv")
        assert "--encoding" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"\n", "over 100,000 blank lines"), (b"," * 9999 + b"\n", "over 500 times")],
    ids=["blank", "commas"],
)
def test_a_small_gzip_of_next_to_nothing_is_refused(tmp_path, line, message):
    member = gzip.compress(line * (10**7 // len(line)))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text,label\n") + member * 20)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.csv.gz")

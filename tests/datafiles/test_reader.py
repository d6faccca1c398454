import gzip
import json

import pytest

from fastcnn.datafiles import lines as files
from fastcnn.datafiles.dataset import count_labels, read_training_file
from fastcnn.datafiles.folders import file_for, find_files
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.reader import Reader
from tests.datafiles.files import read, table

NAMES = ["sports", "财经", "food"]
ROWS = [
    (f"text {n}{', with a comma' * (n % 2)} 第{n}条新闻的标题和正文", NAMES[n % 3])
    for n in range(12)
]
NUMBER = {name: number for number, name in enumerate(NAMES)}


def lines(pattern):
    return "".join(
        pattern.format(text=text, label=label, id=NUMBER[label], row=100 + row) + "\n"
        for row, (text, label) in enumerate(ROWS)
    )


CSV = table([("text", "label"), *ROWS])
TSV = lines("{label}\t{text}")
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)
LAYOUTS = {
    "text-id.txt": lines("{text}\t{id}"),
    "label-text.txt": TSV,
    "id-name-text.txt": lines("{id}\t{label}\t{text}"),
    "row-name-text.txt": lines("{row}\t{label}\t{text}"),
    "class-title-body.csv": table((NUMBER[b] + 1, a[:6], a[6:]) for a, b in ROWS),
    "header.csv": CSV,
    "pandas.csv": table([("", "Review", "Class"), *((n, *row) for n, row in enumerate(ROWS))]),
    "own-names.csv": table([("msg", "kind"), *ROWS]),
    "semicolons.csv": table([(" TEXT ", " Label"), *ROWS], delimiter=";"),
    "pipes.txt": lines("{label}|{text}"),
    "title.csv": "Export of 3 May, by topic\n\n" + CSV,
    "padded-title.csv": "Export,\n,\n" + CSV + ",\n",
    "title.txt": "My data\n" + TSV,
    "joined.csv": table([("text", "label"), *ROWS[:6], ("text", "label"), *ROWS[6:]]),
    "joined-marks.csv": table([("text", "label"), *ROWS[:6], ("\ufefftext", "label"), *ROWS[6:]]),
    "rows.jsonl": JSONL,
    "fasttext.txt": lines("__label__{label} {text}"),
    "space.all": lines("{id} {text}"),
    "named-space.txt": lines("{label} {text}"),
    "title-space.txt": "label text\n" + lines("{id} {text}"),
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n").rstrip(),
}


def squeezed(rows):
    return [(text.replace(" ", ""), label) for text, label in rows]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_reads_the_same_however_it_was_saved(write, name, saved):
    write("class.txt", SAVED[saved]("\n".join(NAMES) + "\n"))
    path = write(name, SAVED[saved](LAYOUTS[name]))
    rows, source = read_training_file(path)
    assert squeezed(row[1:] for row in rows) == squeezed(ROWS)
    assert list(source.named(source.reader(path, ReadOptions(), NAMES))) == rows


@pytest.mark.parametrize(
    "name", [name for name in LAYOUTS if "title" not in name.split(".")[0][-5:]]
)
def test_a_dev_file_of_one_row_is_read_like_the_training_file(write, name):
    write("class.txt", "\n".join(NAMES))
    rows, source = read_training_file(write(name, LAYOUTS[name]))
    dev = write(f"dev-{name}", "\n".join(LAYOUTS[name].split("\n")[: rows[0].line]))
    assert list(source.named(source.reader(dev, ReadOptions(), NAMES))) == rows[:1]


def test_a_test_file_may_have_its_columns_in_another_order(write):
    _, source = read_training_file(write("train.txt", TSV))
    reader = source.reader(write("test.txt", lines("{text}\t{label}")), ReadOptions(), NAMES)
    assert [row[1:] for row in reader] == ROWS


def test_the_layout_and_a_skipped_title_are_reported(write):
    described = str(Reader(write("a.csv", LAYOUTS["title.csv"])))
    assert "text in column text, label in column label, with a header, line 1 skipped" in described


def test_an_ambiguous_file_names_the_option(write):
    path = write("a.tsv", "".join(f"{b}\t{'ab'[n % 2]}\t{a}\n" for n, (a, b) in enumerate(ROWS)))
    with pytest.raises(ValueError, match=r"a\.tsv: cannot tell .* 1, 2; pass --label-column"):
        read(path)
    assert read(path, label_columns=["1"]) == ROWS
    with pytest.raises(ValueError, match="there is no column 'topic'"):
        read(path, label_columns=["topic"])
    with pytest.raises(ValueError, match="--format or --delimiter"):
        read(write("plain.txt", "one line\nanother line\nthird line\n"))


def test_a_file_sorted_by_class_is_sampled_throughout(write):
    rows = [(f"text number {n}", "ab"[n // 600]) for n in range(1200)]
    assert read(write("a.tsv", "".join(f"web\t{b}\t{a}\n" for a, b in rows))) == rows


def test_stray_quotes_and_odd_line_breaks_stay_in_their_rows(write):
    texts = ['"open only', 'close only"', '"a" and "b', "a\u2028b\x0cc\x85d", "a\rb", '5" disk']
    rows = [(text, NAMES[n % 2]) for n, text in enumerate(texts)]
    assert read(write("a.tsv", "".join(f"{b}\t{a}\n" for a, b in rows))) == rows
    assert read(write("b.tsv", "".join(f"{a}\t{b}\n" for a, b in rows))) == rows


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("order", [1, -1])
def test_quoted_line_breaks_and_delimiters(write, delimiter, order):
    rows = [*ROWS, ('first\n\nsecond "quoted"', "food"), ("a\tb, c", "food"), *ROWS]
    assert read(write("a.csv", table((row[::order] for row in rows), delimiter=delimiter))) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_labels_stay_the_strings_they_are(write, name):
    rows = [(text, ["NA", "null", "01", "1"][n % 4]) for n, (text, _) in enumerate(ROWS)]
    as_json = "".join(json.dumps({"text": a, "label": b}) + "\n" for a, b in rows)
    assert read(write(name, table(rows) if name == "a.csv" else as_json)) == rows


def test_an_odd_first_label_is_not_taken_for_a_header(write):
    rows = [(text, str(NUMBER[label]) if n else "n/a") for n, (text, label) in enumerate(ROWS)]
    messages = []
    found, _ = read_training_file(write("a.csv", table(rows)), log=messages.append)
    assert [row[1:] for row in found] == rows
    assert "'n/a' (line 1)" in messages[1]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le", "latin-1"])
def test_other_encodings_need_the_option(write, encoding):
    rows = [(f"café numéro {n}", "ab"[n % 2]) for n in range(6)] if encoding == "latin-1" else ROWS
    path = write("a.csv", table(rows), encoding)
    assert read(path, encoding=encoding) == rows
    with pytest.raises(ValueError, match=r"a\.csv.*--encoding"):
        read(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", TSV + "no label here\n", "line 13: expected 2 fields, found 1"),
        ("a.tsv", TSV + "food\ta\tb\n", "line 13: expected 2 fields, found 3"),
        ("a.tsv", TSV + "\tsome text\n", "line 13: the label is missing"),
        ("a.csv", CSV + '"open,food\n' + CSV, "line 14: unbalanced quotes"),
        ("a.jsonl", JSONL + '{"text": "a"}\n', "line 13: the field 'label' is missing"),
        ("a.jsonl", JSONL + '{"text": "a", "label": NaN}\n', "line 13: the label is missing"),
        ("a.jsonl", JSONL + '{"text": \n', "line 13: not valid JSON"),
        ("a.txt", LAYOUTS["fasttext.txt"] + "bare\n", "line 13: no __label__ label"),
        ("a.csv", "text,a,b\n" + "some text,0,1\n" * 12 + "more,x,1\n", "line 14: expected 0 or 1"),
        ("a.json", json.dumps([{"text": "a", "label": "b"}, 3]), "item 2: not a JSON object"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "\n", "empty"),
        ("a.csv.gz", "not gzip", "not a complete gzip file"),
    ],
)
def test_faults_name_the_file_and_the_line(write, name, text, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(write(name, text))


def test_gzip_and_the_line_limit(tmp_path, monkeypatch):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    monkeypatch.setattr(files, "_CHUNK", 7)  # characters and line ends straddle the reads
    assert read(tmp_path / "a.csv.gz") == ROWS
    monkeypatch.setattr(files, "MAX_LINE", 20)
    with pytest.raises(ValueError, match="line 2 is over 20 characters"):
        read(tmp_path / "a.csv.gz")


def test_several_labels_to_a_text(write):
    sets = [["a"], ["b"], ["a", "b"], ["b", "c"]] * 3
    rows = [(text, labels) for (text, _), labels in zip(ROWS, sets, strict=True)]
    flags = [("#content", *"abc"), *((a, *(int(c in b) for c in "abc")) for a, b in rows)]
    assert read(write("flags.csv", table(flags))) == rows
    joined = write("joined.csv", "".join(f'"{a}"\t{",".join(b)}\n' for a, b in rows))
    assert read(joined) == rows
    assert read(joined, label_separator="none")[2][1] == "a,b"
    listed = "".join(json.dumps({"text": a, "labels": b}) + "\n" for a, b in rows)
    assert read(write("lists.jsonl", listed)) == rows
    vectors = [json.dumps({"text": a, "labels": [int(c in b) for c in "abc"]}) for a, b in rows]
    assert read(write("vectors.jsonl", "\n".join(vectors)))[3][1] == ["1", "2"]
    commas = table((a, f"{b}, general {b}") for a, b in ROWS)
    assert read(write("commas.csv", commas))[0][1] == "sports, general sports"


def test_a_class_file_that_does_not_fit_is_refused(write):
    path = write("train.txt", LAYOUTS["text-id.txt"])
    write("class.txt", "only\ntwo\n")
    with pytest.raises(ValueError, match="--classes none"):
        read(path)
    assert set(count_labels(read_training_file(path, classes="none")[0])) == {"0", "1", "2"}


@pytest.mark.parametrize("top", ["Label", "# one class to a line"])
def test_a_heading_in_the_class_file_does_not_shift_the_names(write, top):
    write("class.txt", "\n".join([top, *NAMES]))
    assert read(write("train.txt", LAYOUTS["text-id.txt"])) == ROWS


def test_a_spare_class_name_is_pointed_out(write):
    write("class.txt", "\n".join(["My topics", *NAMES]))
    with pytest.warns(UserWarning, match="check that 0 is 'My topics'"):
        read(write("train.txt", LAYOUTS["text-id.txt"]))


def test_a_row_without_text_does_not_cost_the_class_names(write):
    write("class.txt", "\n".join(NAMES))
    assert read(write("train.txt", LAYOUTS["text-id.txt"] + "\t-\n"))[:-1] == ROWS


@pytest.mark.parametrize(
    ("name", "total"),
    [
        ("text-id.txt", "Total\t12"),
        ("label-text.txt", "合计\t12"),
        ("id-name-text.txt", "12\tTOTAL:\t"),
        ("header.csv", "Grand Total,"),
        ("pandas.csv", "Total,,12"),
        ("own-names.csv", 'Sum,"1,200"'),
    ],
)
def test_a_total_row_is_no_data(write, name, total):
    write("class.txt", "\n".join(NAMES))
    path = write(name, f"{LAYOUTS[name]}\n{total}\n\n")
    with pytest.warns(UserWarning, match=r"line 1\d is skipped as a total") as caught:
        rows, source = read_training_file(path)
        assert [row[1:] for row in rows] == ROWS
        for needs_labels in (True, False):
            reader = Reader(path, ReadOptions(), source.expected(NAMES, needs_labels))
            assert [row.text for row in reader] == [text for text, _ in ROWS]
    assert len(caught) == 3


def test_a_last_row_that_could_be_data_is_kept(write):
    assert read(write("a.tsv", lines("{text}\t{id}") + "total\t1\n"))[-1] == ("total", "1")
    receipts = "label,text\n" + "total,12 euros\nitem,green tea\n" * 6 + "total,40.00\n"
    assert read(write("a.csv", receipts))[-1] == ("40.00", "total")
    flags = "text,a,b\n" + "some text,0,1\nmore text,1,0\n" * 6
    assert read(write("a.csv", flags + "Total,1,0\n"))[-1] == ("Total", ["a"])
    with pytest.warns(UserWarning, match="as a total"):
        assert len(read(write("a.csv", flags + "Total,6,6\n"))) == 12


def test_an_unusual_delimiter_is_remembered_from_training(write):
    path = write("a.txt", lines("{label}~{text}"))
    rows, source = read_training_file(path, ReadOptions(delimiter="~"))
    assert list(source.reader(path, ReadOptions(), NAMES)) == rows
    with pytest.raises(ValueError, match="jsonl takes no --delimiter"):
        read(path, delimiter="~", format="jsonl")


def test_the_header_option_reaches_label_space_text(write):
    assert read(write("a.txt", "food notes\n" + lines("{label} {text}")), header=True) == ROWS
    path = write("a.txt", "other first row\n" + lines("{id} {text}"))
    assert read(path, header=False)[0] == ("first row", "other")


def test_the_files_of_a_folder(write, tmp_path):
    for name in ("train.csv", "train_large.csv", "cnews.val.txt", "a_test.csv", "classes.txt"):
        write(name, "")
    found = {role: path.name for role, path in find_files(tmp_path).items()}
    assert found == {"train": "train.csv", "dev": "cnews.val.txt", "test": "a_test.csv"}
    write("train.tsv", "")
    with pytest.raises(ValueError, match="several train files"):
        find_files(tmp_path)
    assert file_for("test", tmp_path).name == "a_test.csv"


def test_a_named_file_settles_what_the_folder_leaves_open(write, tmp_path):
    train, test, _ = (write(name, "") for name in ("train.csv", "test_a.csv", "test_b.csv"))
    assert find_files(tmp_path, dev=None, test=test) == {"train": train, "test": test}

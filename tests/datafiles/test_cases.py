"""Files of kinds that are easy to misread. Each is read as it was meant, or refused by cause."""

import csv
import re
import shlex
from pathlib import Path

import pytest

from fastcnn.datafiles.dataset import count_labels, read_training_file
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.questions import Unclear
from fastcnn.datafiles.recall import NoLabels
from fastcnn.datafiles.texts import open_data_file
from tests.datafiles.files import read, table

CASES = Path(__file__).parent / "cases"
with open(CASES / "02-title-beats-body.csv", encoding="utf-8", newline="") as file:
    _, *TITLED = csv.reader(file)
REVIEWS = [(text, label) for _, text, label in TITLED]
TEXTS = [text for text, _ in REVIEWS]


def texts_to_label(path, training_file, **options):
    """None if the file is taken for plain lines."""
    rows, source = read_training_file(training_file, ReadOptions(**options))
    reader = open_data_file(path, ReadOptions(), source.expected(count_labels(rows), False))
    return reader and [row.text for row in reader]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("09-location-joined.csv", {}),
        ("10-header-is-a-label.tsv", {}),
        ("14-spacy-cats.jsonl", {}),
        ("15-optional-field.jsonl", {}),
        ("20-suffix-label-name.csv", {}),
        ("07-first-word-as-label.txt", {"delimiter": ".@"}),
        ("07-label-last-after-space.txt", {"format": "space", "label_columns": ["2"]}),
    ],
)
def test_the_reviews_and_nothing_else(name, options):
    names = {"none": "pos", "hate": "neg"}
    assert [(text, names.get(x, x)) for text, x in read(CASES / name, **options)] == REVIEWS


def test_a_body_is_read_beside_its_title():
    expected = [(f"{title} {text}", label) for title, text, label in TITLED]
    assert read(CASES / "02-title-beats-body.csv") == expected


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("03-subject-is-class.csv", {"praise", "complaint"}),
        ("04-subject-leaks.csv", {"pos", "neg"}),
    ],
)
def test_few_values_and_dates_are_no_text_and_a_date_is_no_label(name, labels):
    rows = read(CASES / name)
    assert [text for text, _ in rows] == [f"Note {n} {text}" for n, text in enumerate(TEXTS)]
    assert {label for _, label in rows} == labels


@pytest.mark.parametrize("title", ["{label} story {n}", "ticket {n} ({label})", "{kind} #{n}"])
def test_a_varied_column_that_gives_the_label_away_is_joined_only_if_asked(write, title):
    kinds = {"pos": "praise", "neg": "complaint"}
    rows = [(title.format(n=n, label=b, kind=kinds[b]), a, b) for n, (a, b) in enumerate(REVIEWS)]
    path = write("a.csv", table([("title", "text", "label"), *rows]))
    assert read(path) == REVIEWS
    assert read(path, text_columns=["title", "text"])[0][0] == " ".join(rows[0][:2])


def test_a_refusal_shows_the_columns_and_options_that_work():
    path = CASES / "05-flags-beat-label.csv"
    with pytest.raises(Unclear, match="rating, verified, has_photo; pass --label-column") as caught:
        read(path)
    assert re.search(r"\n +review +40 distinct +'This backpack", str(caught.value))
    pastes = re.findall(r"^  (--.*)", str(caught.value), re.MULTILINE)
    found = [read(path, label_columns=shlex.split(paste)[1::2])[0] for paste in pastes]
    assert [label for _, label in found] == ["5", "True", "True", ["verified", "has_photo"]]
    assert {text for text, _ in found} == {TEXTS[0]}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("06-unlabelled-test/test.csv", "cannot tell which column holds the label"),
        ("07-first-word-as-label.txt", "first words do not look like labels"),
        ("07-label-last-after-space.txt", "first words do not look like labels"),
        ("11-late-header.csv", "line 4: a header below rows of data"),
        ("16-quote-at-start.csv", "line 6: .* pass --no-quotes"),
        ("17-multichar-delimiter.txt", "among columns 3, 5; pass --label-column"),
    ],
)
def test_refused_by_cause(name, message):
    with pytest.raises(ValueError, match=message):
        read(CASES / name)


def test_read_with_the_option_that_the_message_names():
    assert read(CASES / "16-quote-at-start.csv", quotes=False)[5][0].startswith('"Deluxe" The')
    rows = read(CASES / "17-multichar-delimiter.txt", label_columns=["3"])
    assert rows[1] == ("银行下调一年期存款利率1", "news_money")


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(write):
    rows = [*REVIEWS[:3], ('"open', "pos"), *REVIEWS[3:6], ('5 inches"', "neg"), *REVIEWS[6:]]
    for order in (1, -1):
        path = write("a.csv", "".join(";".join(row[::order]) + "\n" for row in rows))
        with pytest.raises(ValueError, match=r"line 4: .*--no-quotes"):
            read(path)
        assert read(path, quotes=False) == rows


def test_a_header_shuffled_far_into_the_rows_is_refused(write):
    with pytest.raises(ValueError, match="line 801: a header below rows"):
        read(write("a.csv", table([*REVIEWS * 20, ("text", "label"), *REVIEWS])))


def test_a_first_row_that_could_be_a_header_or_data_is_asked_about(write):
    path = write("a.tsv", table([("utterance", "pos"), *REVIEWS], delimiter="\t"))
    with pytest.raises(ValueError, match=r"line 1: .*--header or --no-header"):
        read(path)
    assert read(path, header=True) == REVIEWS
    assert len(read(path, header=False)) == len(REVIEWS) + 1


@pytest.mark.parametrize(
    "name", ["08-label-studio-choices.csv", "08-python-list-labels.csv", "21-fasttext-no-label.txt"]
)
def test_listed_labels(name):
    rows, _ = read_training_file(CASES / name)
    assert [row.text for row in rows] == TEXTS
    assert [row.labels for row in rows[:3]] == [["pos", "gift"], ["neg", "home"], ["neg"]]
    assert set(count_labels(rows)) == {"pos", "neg", "gift", "home"}
    assert (rows[7].labels == []) == name.startswith("21")


def test_one_hot_pairs_are_two_classes():
    assert [label for _, label in read(CASES / "23-one-hot-pairs.jsonl")] == ["0", "1"] * 30


def test_a_json_array():
    assert read(CASES / "13-array.json") == REVIEWS[:20]
    assert texts_to_label(CASES / "13-array.json", CASES / "14-spacy-cats.jsonl") == TEXTS[:20]


def test_a_folder_or_file_for_each_class():
    assert sorted(read(CASES / "18-file-per-class")) == sorted(REVIEWS)
    rows = read(CASES / "18-folder-per-class")
    assert len(rows) == 6
    assert set(rows) <= set(REVIEWS)


@pytest.mark.parametrize("count", [6, 6000])
@pytest.mark.parametrize("order", [list, sorted])
def test_two_label_like_columns_are_asked_about_at_any_size_and_order(write, count, order):
    rows = [("ab"[n % 2], "xyz"[n % 3], f"{TEXTS[n % 40]} {n}") for n in range(count)]
    with pytest.raises(Unclear, match="among columns side, site;"):
        read(write("a.csv", table([("side", "site", "text"), *order(rows)])))
    path = write("b.csv", table([("polarity", "site", "text"), *order(rows)]))
    assert {label for _, label in read(path)} == {"a", "b"}


def test_five_joined_labels_among_many_rows_are_split(write):
    rows = [(f"text number {n}", "a,b" if n % 6000 == 3001 else "ab"[n % 2]) for n in range(30_000)]
    assert set(count_labels(read_training_file(write("a.csv", table(rows)))[0])) == {"a", "b"}


class TestLaterFiles:
    FOLDER = CASES / "01-text-column-forgotten"

    @pytest.mark.parametrize(("name", "count"), [("new.csv", 6), ("reordered.csv", 40)])
    def test_are_read_by_the_models_column_names(self, name, count):
        options = {"text_columns": ["review_text"]}
        found = texts_to_label(self.FOLDER / name, self.FOLDER / "train.csv", **options)
        assert found == TEXTS[:count]

    @pytest.mark.parametrize("options", [{}, {"text_columns": ["review_text"]}])
    def test_without_the_models_text_are_refused(self, write, options):
        path = write("a.csv", "id,title\n1,Order 1\n2,Order 2\n")
        with pytest.raises(Unclear, match="there is no review_text; pass --text-column"):
            texts_to_label(path, self.FOLDER / "train.csv", **options)

    def test_may_lack_the_title_or_call_the_text_something_else(self, write):
        with pytest.warns(UserWarning, match="lacks the model's text column title"):
            path = write("a.csv", "id,review_text\n1,good\n")
            assert texts_to_label(path, self.FOLDER / "train.csv") == ["good"]
        path = write("b.csv", "key,text\n1,good\n")
        assert texts_to_label(path, self.FOLDER / "train.csv") == ["good"]

    @pytest.mark.parametrize(
        "content",
        [
            "id,text\n0,first text\n1,second text\n",
            "id,text,verified\n0,first text,1\n1,second text,0\n",
            "id,text,verified,label\n0,first text,1,\n1,second text,0,\n",
            "".join(f"{n},text number {n}\n" for n in range(8)),
        ],
    )
    def test_ids_and_flags_are_not_taken_for_missing_labels(self, write, content):
        rows = [(n, text, n % 2, n % 9) for n, text in enumerate(TEXTS)]
        train = write("train.csv", table([("id", "text", "verified", "label"), *rows]))
        _, source = read_training_file(train)
        with pytest.raises(NoLabels, match=r"test\.csv: no column holds the model's labels"):
            source.reader(write("test.csv", content), ReadOptions(), set("012345678"))

    @pytest.mark.parametrize("pattern", ["{1} {0}", "{1},{0}", "{1}\t{0}"])
    def test_plain_lines_are_never_cut(self, write, pattern):
        train = write("train.txt", "".join(pattern.format(*row) + "\n" for row in REVIEWS))
        assert texts_to_label(CASES / "24-lines-start-with-a-class.txt", train) is None
        assert texts_to_label(write("a.txt", "pos is a word\npos, too\n" * 5), train) is None
        assert texts_to_label(write("b.txt", "My notes\n" + "a, b\n" * 30), train) is None
        with pytest.raises(Unclear, match="may be plain lines"):
            texts_to_label(CASES / "24-texts-with-commas.csv", train)
        assert texts_to_label(train, train) == TEXTS


def test_metadata_does_not_stand_in_for_a_lost_text(write):
    rows = [(n, label, ["Red Air", "Blue Air"][n % 3 % 2]) for n, (_, label) in enumerate(REVIEWS)]
    with pytest.raises(Unclear, match="which column holds the text"):
        read(write("a.csv", table([("id", "label", "airline"), *rows])))
    path = write("b.csv", table([("id", "label", "airline", "text"), *((*r, "") for r in rows)]))
    assert {text for text, _ in read(path)} == {""}


def test_a_broken_list_of_labels_is_no_class(write):
    rows = [("text", "labels"), *((text, [label]) for text, label in REVIEWS), ("more", "['pos'")]
    with pytest.raises(ValueError, match=r"line 42: .* is not a whole list"):
        read(write("a.csv", table(rows)))

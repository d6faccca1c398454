"""Names and values that suggest one reading where another is meant."""

import json

import pytest

from fastcnn.datafiles.dataset import count_labels, read_training_file
from fastcnn.datafiles.folders import find_files
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.questions import Unclear
from fastcnn.datafiles.recall import NoLabels
from tests.datafiles.files import read, table
from tests.datafiles.test_cases import REVIEWS, TEXTS, texts_to_label

LABELS = [label for _, label in REVIEWS]
NUMBERS = [int(label == "pos") for label in LABELS]
REPLIES = [f"We are sorry to hear about order {n}, and will write again" for n in range(40)]


def csv_of(**columns):
    return table([list(columns), *zip(*columns.values(), strict=True)])


@pytest.mark.parametrize("name", ["off_topic", "delivery_time"])
def test_a_column_of_flags_is_a_label_whatever_its_name(write, name):
    flags = {flag: [int(n % 3 == i) for n in range(40)] for i, flag in enumerate(["a", name, "b"])}
    assert read(write("a.csv", csv_of(text=TEXTS, **flags)))[1] == (TEXTS[1], [name])


@pytest.mark.parametrize(
    "columns",
    [
        {"title": TEXTS, "comments": range(40)},
        {"post": TEXTS, "comments": range(40)},
        {"headline": TEXTS, "article": [f"https://example.org/{n}" for n in range(40)]},
        {"text": TEXTS, "comment": [reply * (n % 5 == 0) for n, reply in enumerate(REPLIES)]},
        {"v2": TEXTS, "": [reply * (n % 9 == 0) for n, reply in enumerate(REPLIES)]},
        {"review": TEXTS, "user_description": REPLIES},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_counts_links_and_notes_are_not_text_whatever_their_names(write, columns):
    assert read(write("a.csv", csv_of(**columns, label=LABELS))) == REVIEWS


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"utterance": TEXTS, "intent": LABELS, "response_text": REPLIES}, "the text"),
        ({"What did you think of our service?": TEXTS, "Overall": LABELS}, "--header or"),
        ({"complaint": REPLIES, "label": LABELS, "comments": TEXTS}, "the text"),
        ({"text": TEXTS, "topic": ["a", "b"] * 20, "gold_label": LABELS}, "the label"),
        ({"text": TEXTS, "category": ["a", "b"] * 20, "rating": NUMBERS}, "the label"),
        ({"text": TEXTS, "category": ["a", "b"] * 20, "is_spam": NUMBERS}, "category, is_spam"),
        ({"text": TEXTS, "tag": LABELS, "fake": ["yes", "no"] * 20}, "tag, fake"),
        ({"内容": TEXTS, "类别": LABELS, "是否违规": ["是", "否"] * 20}, "类别, 是否违规"),
        ({"text": TEXTS, "label": LABELS, "comment": REPLIES}, "text --text-column comment"),
        ({"正文": TEXTS, "标签": LABELS, "评论": REPLIES}, "the text"),
        ({"text": TEXTS, "label": LABELS, "answer": ["accept", "reject"] * 20}, "line 3: .*reject"),
        ({"text": TEXTS, "rating": ["4,5", "4", "5", "3,5"] * 10}, "--label-separator none"),
    ],
)
def test_two_readings_are_asked_about(write, columns, message):
    with pytest.raises(ValueError, match=message):
        read(write("a.csv", csv_of(**columns)))


@pytest.mark.parametrize(
    "columns",
    [
        {"text": TEXTS, "category": LABELS, "is_verified": [0, 1] * 20},
        {"text": TEXTS, "category": LABELS, "category_pos": NUMBERS},
        {"text": TEXTS, "target": LABELS, "is_long": [0, 1] * 20},
        {"comment": TEXTS, "label": LABELS, "is_spam": [0, 1] * 20},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_flags_that_are_no_rival_to_the_label(write, columns):
    assert read(write("a.csv", csv_of(**columns))) == REVIEWS


def test_a_first_row_is_no_header_if_its_label_comes_again_much_later(write):
    rows = [("hello", "greet"), *REVIEWS * 15, ("good morning", "greet")]
    path = write("a.csv", table(rows))
    with pytest.raises(ValueError, match="line 1: a header or data"):
        read(path)
    assert read(path, header=False) == rows
    assert read(path, header=True) == read(path, label_columns=["greet"]) == rows[1:]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["[a, b]", "[b]"], [["a", "b"], ["b"]]),
        (["[3 4]", "[27]"], [["3", "4"], ["27"]]),
        (["[0 1 1]", "[1 0 0]"], [["1", "2"], ["0"]]),
        (["0,1,1", "1,0,0"], [["1", "2"], ["0"]]),
        (["a,d", "a", "b,e,f", "b"], [["a", "d"], ["a"]]),
        (["a#b", "a", "b", "b"], [["a", "b"], ["a"]]),
        (["C#", "C", "F#", "Go"], ["C#", "C"]),
        (["8,20", "7", "2", "3"], [["8", "20"], ["7"]]),
        (["[removed]", "kept"], ["[removed]", "kept"]),
        (["__label__a", "__label__b"], ["a", "b"]),
    ],
)
def test_label_cells(write, cells, labels):
    rows = read(write("a.csv", csv_of(label=cells * (40 // len(cells)), text=TEXTS)))
    assert rows[:2] == list(zip(TEXTS, labels, strict=False))


@pytest.mark.parametrize(
    "header",
    [("email body", "1"), ("0", "1"), ("What did you think of it?", "Sentiment (1 is good)")],
)
def test_unusual_headers_are_not_trained_on(write, header):
    labels = LABELS if header[0] == "email body" else list(map(str, NUMBERS))
    header = (header[0], "pos") if labels is LABELS else header
    rows = list(zip(TEXTS, labels, strict=True))
    assert read(write("a.csv", table([header, *rows]))) == rows


def test_questions_in_lower_case_have_no_labels(write):
    lines = (
        f"{word} {text.lower()}" for word, text in zip(["what", "how"] * 20, TEXTS, strict=True)
    )
    with pytest.raises(Unclear, match="first words"):
        read(write("a.txt", "\n".join(lines)))


def test_classes_named_like_other_things(write, tmp_path):
    names = ["billing", "license_questions", "training"]
    for name in names:
        for n in range(2):
            write(f"{name}/{n}.md", TEXTS[n])
    assert sorted({label for _, label in read(find_files(tmp_path)["train"])}) == names


def test_a_file_of_texts_beside_one_of_their_labels_is_not_two_classes(write, tmp_path):
    write("seq.in", "\n".join(TEXTS))
    write("intents", "\n".join(LABELS))
    with pytest.raises(ValueError, match="intents looks like a list of labels"):
        read(tmp_path)


class TestLaterFiles:
    @pytest.fixture
    def train(self, write):
        return write("train.csv", csv_of(text=TEXTS, label=NUMBERS))

    @pytest.mark.parametrize("name", ["retweet_count", "verified", "rowid"])
    def test_a_new_column_of_small_numbers_is_not_the_label(self, write, train, name):
        rows, source = read_training_file(train)
        path = write("a.csv", csv_of(text=TEXTS[:2], **{name: [0, 1]}))
        with pytest.raises(NoLabels):
            source.reader(path, ReadOptions(), count_labels(rows))

    @pytest.mark.parametrize(
        "content",
        [
            csv_of(post=TEXTS, num_comments=range(40)),
            csv_of(id=range(40), label=NUMBERS),
            "9,258 people came to see it\n5,352 of them left early\n",
            "Thanks, 5\n",
        ],
        ids=["count", "ids", "thousands", "comma"],
    )
    def test_without_a_clear_text_is_refused(self, write, train, content):
        with pytest.raises(Unclear, match="--text-column"):
            texts_to_label(write("a.csv", content), train)

    def test_a_body_is_read_beside_a_title(self, write, train):
        path = write("a.csv", csv_of(story=REPLIES, title=[f"Note {n}" for n in range(40)]))
        assert texts_to_label(path, train)[0] == f"{REPLIES[0]} Note 0"

    def test_reversed_columns_without_a_header(self, write):
        columns = {"shop": ["books", "toys"] * 20, "label": NUMBERS, "review": TEXTS}
        reverse = table(zip(*list(columns.values())[::-1], strict=True))
        assert (
            texts_to_label(write("a.csv", reverse), write("train.csv", csv_of(**columns))) == TEXTS
        )

    def test_an_array_of_texts_under_any_name(self, write, train):
        assert texts_to_label(write("a.txt", json.dumps(TEXTS, indent=1)), train) == TEXTS

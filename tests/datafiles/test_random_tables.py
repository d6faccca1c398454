"""Tables with random extra columns are read right or refused, and never misread."""

import json
import random

import pytest

from fastcnn.datafiles.questions import Unclear
from tests.datafiles.files import read, table

WORDS = "the a lamp kettle works broke fine badly after two days every penny was worth very and"
CHARACTERS = "主队在加时赛中赢下比赛银行调一年期存款利率门将扑出关键点球基金经理看好消费板块"
CLASSES = [("pos", "neg"), ("0", "1"), ("1", "2", "3", "4", "5"), ("体育", "财经", "科技")]
CITIES = ["Paris", "New York", "San Luis Obispo", "Oslo", "Cape Town", "北京", "Rio de Janeiro"]
# Names, and a value for row n. Those that repeat could be the label if nothing names that.
UNIQUE = {
    ("id", "review_id", ""): lambda draw, n: str(100 + n),
    ("uuid", "key"): lambda draw, n: f"{draw.getrandbits(64):016x}",
    ("url", "link"): lambda draw, n: f"https://example.org/item/{n}",
    ("user", "author"): lambda draw, n: f"user_{n}",
    ("price", "weight"): lambda draw, n: f"{n + draw.random():.2f}",
    ("date", "posted"): lambda draw, n: f"2020-05-{draw.randint(1, 4):02}",
    ("created_at", "when"): lambda draw, n: f"Tue Feb {draw.randint(1, 3)} 11:35:00 +0000 2015",
    ("day", "published"): lambda draw, n: f"May {draw.randint(1, 3)}, 2020",
}
PLACES = {("location", "address"): lambda draw, n: f"Town {n}, {draw.choice(['North', 'South'])}"}
REPEATING = {
    ("verified", "has_photo"): lambda draw, n: str(draw.random() < 0.5),
    ("is_retweet", "flag"): lambda draw, n: str(draw.randint(0, 1)),
    ("city", "place"): lambda draw, n: draw.choice(CITIES),
    ("source", "subject", "lang"): lambda draw, n: draw.choice(["web", "app", "by mail"]),
    ("likes", "age"): lambda draw, n: str(draw.randint(0, 6)),
}
TEXT_NAMES = ["text", "Review", "review_text", "OriginalTweet", "内容", "utterance"]
LABEL_NAMES = ["label", "Sentiment", "airline_sentiment", "category", "类别"]


def random_table(seed):
    """The file's name and content, its texts and labels, and whether it is an ordinary one."""
    draw = random.Random(seed)
    count, classes = draw.choice([12, 30, 30, 200, 700]), draw.choice(CLASSES)
    labels = [classes[n % len(classes)] for n in range(count)]
    parts, space = (CHARACTERS, "") if draw.random() < 0.3 else (WORDS.split(), " ")
    texts = [space.join(draw.choices(parts, k=draw.randint(8, 20))) for _ in labels]
    has_header, is_named = draw.random() < 0.8, draw.random() < 0.7
    label_name = draw.choice(LABEL_NAMES if is_named else ["spam", "kind", "outcome"])
    columns = {draw.choice(TEXT_NAMES): texts, label_name: labels}
    extras = draw.sample([*(UNIQUE | PLACES | REPEATING).items()], draw.randint(0, 5))
    for names, value in extras:
        columns[draw.choice(names)] = [value(draw, n) for n in range(count)]

    order = draw.sample(range(count), count)
    if draw.random() < 0.3:
        order.sort(key=labels.__getitem__)
    names = draw.sample(list(columns), len(columns))
    rows = [[columns[name][n] for name in names] for n in order]
    if has_header and draw.random() < 0.3:
        lines = (json.dumps(dict(zip(names, row, strict=True))) for row in rows)
        name, content = "a.jsonl", "\n".join(lines)
    else:
        delimiter = draw.choice(",;\t")
        name, content = "a.csv", table([names] * has_header + rows, delimiter=delimiter)
    rivals = {names for names, _ in extras} - UNIQUE.keys()
    is_ordinary = (has_header and is_named) or not (
        rivals - PLACES.keys() if has_header else rivals
    )
    return name, content, [(texts[n], labels[n]) for n in order], is_ordinary


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_read_right_or_refused(write, first_seed):
    for seed in range(first_seed, first_seed + 100):
        name, content, expected, is_ordinary = random_table(seed)
        try:
            rows = read(write(name, content))
        except Unclear as error:
            assert not is_ordinary, f"seed {seed}: {error}"
        else:
            assert rows == expected, f"seed {seed}"

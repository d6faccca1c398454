"""What a column's name says about it."""

import re
from functools import cached_property

from fastcnn.text.composition import compose

_LABEL = {"label", "labels", "标签"}
# These mean the label even at the end of a longer name, as in airline_sentiment.
_TASKS = _LABEL | {"sentiment", "intent", "topic", "polarity", "emotion", "stance", "情感", "意图"}
# These also name metadata, as in product_category.
_GENERIC = {"class", "classes", "category", "categories", "cats", "target", "tag", "tags", "y"}
_GENERIC |= {"类别", "分类"}
_GROUPINGS = {"category", "categories", "tag", "tags", "类别", "分类"}  # and these most often
_VERDICTS = {"rating", "stars", "star", "score", "grade", "评分", "星级"}
_TITLES = {"title", "titles", "headline", "subject", "标题"}
_BODIES = {"text", "texts", "content", "sentence", "body", "description", "review", "comment"}
_BODIES |= {"message", "question", "abstract", "article", "document", "tweet", "query"}
_BODIES |= {"文本", "内容", "正文", "评论", "句子"}
_IDS = {"id", "ids", "idx", "index", "uuid", "guid", "qid", "rowid", "unnamed", "序号", "编号"}
_DATES = {"date", "datetime", "time", "timestamp", "created", "updated", "at", "日期", "时间"}
_FACTS = {"verified", "retweet", "edited", "deleted", "active", "premium", "paid", "flag"}
_ABOUT = {"user", "author", "profile", "product", "item", "company", "job", "用户", "商品"}
_ABOUT |= {"address", "location", "place"}
# Chinese has no spaces, so known words are split out of a name, as in 商品评论.
_CHINESE = [
    w for w in _TASKS | _GENERIC | _TITLES | _BODIES | _IDS | _DATES | _ABOUT if not w.isascii()
]
_CHINESE_WORD = re.compile(f"({'|'.join(_CHINESE)})")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")


def plain_name(name: str) -> str:
    return compose(name).strip().lstrip("#").strip().casefold()


class Name:
    """A name's words: ReviewText, review_text and "Review text 2" all have review and text."""

    def __init__(self, name: str) -> None:
        self.words = [word.casefold() for word in _WORD.findall(_CHINESE_WORD.sub(r" \1 ", name))]
        self._last = self.words[-1] if self.words else ""
        self._only = self._last if len(self.words) == 1 else ""

    @cached_property
    def label_rank(self) -> int:
        """How surely it names the label: 3 for "label" itself, down to 0 for not at all."""
        if self._only in _TASKS | _GENERIC:
            return 3 if self._only in _LABEL else 2
        if self._last in _LABEL:
            return 2
        qualified = len(self.words) == 2 and self._last in _IDS | {"name", "text"}
        return int(self._last in _TASKS or (qualified and self.words[0] in _TASKS | _GENERIC))

    @property
    def is_generic_label(self) -> bool:
        return bool(self.label_rank) and not self.mentions_label

    @property
    def is_grouping(self) -> bool:
        return not _GROUPINGS.isdisjoint(self.words)

    @property
    def is_remark(self) -> bool:
        """A comment, which is the text where it stands alone, but beside another may be on it."""
        return self._only in ("comment", "comments", "评论")

    @property
    def is_verdict(self) -> bool:
        """A rating or the like, which is as likely to be the label as a category beside it."""
        return self._last in _VERDICTS | _TASKS

    @property
    def is_title(self) -> bool:
        return self._only in _TITLES or (self._last in _TITLES and self.words[0] in _BODIES)

    @cached_property
    def body_rank(self) -> int:
        """2 for a name such as "text", 1 for one that ends so, as "Review Text" does, else 0."""
        if _is_body(self._only):
            return 2
        return int(_is_body(self._last) and not self.label_rank and not self.is_about)

    @property
    def is_text(self) -> bool:
        return self.is_title or self.body_rank == 2

    @property
    def is_id_or_date(self) -> bool:
        return self._last in _IDS | _DATES and not self.label_rank

    @property
    def is_about(self) -> bool:
        """It tells of a row's author or subject, as user_description does."""
        return not _ABOUT.isdisjoint(self.words)

    @property
    def mentions_label(self) -> bool:
        return not _TASKS.isdisjoint(self.words)

    @property
    def is_fact(self) -> bool:
        """A yes-or-no fact about a row, such as verified or has_photo."""
        return self.words[:1] == ["has"] or not _FACTS.isdisjoint(self.words)

    @property
    def is_usual(self) -> bool:
        """Whether it is one that headers have and data seldom does."""
        return self.is_text or self._only in _TASKS | _GENERIC | _IDS


def _is_body(word: str) -> bool:
    return word in _BODIES or word.removesuffix("s") in _BODIES

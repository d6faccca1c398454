"""Which of a training file's columns are the text: a body of sentences, and its title if any.

Other words in a table are metadata. Where more than one reading remains, it asks.
"""

import re
from collections.abc import Sequence

from fastcnn.datafiles.columns import Column
from fastcnn.datafiles.questions import ask

_FIRST_WORD = re.compile(r"[^\W\d_]+")
_PLACE = re.compile(r"[^,]{1,30}(, ?[^,]{1,20}){1,3}")


def choose_texts(
    free: list[Column], columns: Sequence[Column], labels: Sequence[Column], has_names: bool
) -> list[Column]:
    """`free` are the columns other than the labels. Several are joined in the file's order."""
    wordy = _wordy(free)
    if len(wordy) == 1 and (len(free) == 1 or not wordy[0].repeats or _is_body(wordy[0])):
        return wordy
    found = _by_names(wordy) if has_names else _by_values(wordy, columns, labels)
    if not found:
        raise ask("text", wordy or free or columns, columns, wordy)
    body = _longest(found)
    return [c for c in wordy if c is body or (c in found and not _gives_away(c, labels))]


def _volume(column: Column) -> float:
    return column.words * column.filled


def _longest(columns: list[Column]) -> Column:
    return max(columns, key=lambda column: column.mean_length)


def _is_body(column: Column) -> bool:
    return bool(column.named.body_rank) or column.is_prose


def _wordy(free: list[Column]) -> list[Column]:
    """The columns that could be text. A name does not make one of counts or links so."""
    free = [column for column in free if not column.named.is_id_or_date]
    bodies = [c for c in free if c.named.body_rank == 2 and c.is_wordy]
    # Beside a named body only titles and sentences matter, which spares looking at the rest.
    found = [c for c in free if (c.is_prose if bodies and not c.named.is_text else c.is_wordy)]
    if len(found) > 1:
        # One with few values is metadata, and may well give the label away. But texts repeat too.
        stays = body if _is_body(body := _longest(found)) else None
        found = [column for column in found if column is stays or not column.repeats] or found
    named = [column for column in free if column.named.body_rank == 2]
    if named and all(column.repeats and not _is_body(column) for column in found):
        return named[:1] if len(named) == 1 else found  # numbers or codes, or empty
    # Failing all else, texts may be words with digits, such as the names of files or chemicals.
    return found or [c for c in free if c.has_values and not (c.is_numeric or c.is_date)]


def _by_names(wordy: list[Column]) -> list[Column]:
    titles = [column for column in wordy if column.named.is_title]
    others = [column for column in wordy if column not in titles]
    prose = [column for column in others if column.is_prose]
    bodies = [column for column in others if column.named.body_rank == 2]
    if not bodies:
        named = [column for column in others if column.named.body_rank]
        bodies = [column for column in named if column in prose] or prose or named
    if not bodies:
        return titles
    most = max(bodies, key=lambda column: column.filled)
    bodies = [body for body in bodies if body.filled * 2 > most.filled]  # the rest are notes
    if len(bodies) > 1 and most.named.body_rank < 2:
        return []
    if len({body.named.is_remark for body in bodies}) > 1:  # it may even give the label away
        return []
    if not most.named.body_rank:  # nothing but its length says that it is the body
        is_clear = all(title.words * 1.5 <= most.words for title in titles)
    else:
        rivals = (
            c for c in prose if not (c.named.body_rank == 2 or c.named.is_about or c in bodies)
        )
        # The surer the name, the more other sentences may be left out on its word.
        most_left_out = (0.75 if most.named.body_rank == 2 else 0.2) * max(map(_volume, bodies))
        is_text = any(body.named.words == ["text"] for body in bodies)
        is_clear = is_text or all(_volume(rival) < most_left_out for rival in rivals)
    return titles + bodies if is_clear else []


def _by_values(
    wordy: list[Column], columns: Sequence[Column], labels: Sequence[Column]
) -> list[Column]:
    """With no header: all that are sentences, or a title and body after a class's number."""
    phrases = [column for column in wordy if column.words >= 1.5]
    if len(phrases) > 1 and any(c.words < 8 and c.mostly(_PLACE.fullmatch, 0.6) for c in phrases):
        return []
    if list(columns) == [*labels, *wordy] and all(label.is_numeric for label in labels):
        return wordy if wordy and wordy[-1] is _longest(wordy) else []
    return phrases if all(column.is_prose for column in phrases) else []


def _gives_away(column: Column, labels: Sequence[Column]) -> bool:
    if len(labels) != 1 or len(column.cells) < 10:
        return False
    return _spells_out(column, labels[0]) or _first_word_decides(column, labels[0])


def _spells_out(column: Column, label: Column) -> bool:
    if label.is_numeric or label.mean_length < 2:
        return False
    misses = 0
    for cell, name in zip(column.cells, label.cells, strict=True):
        misses += name.strip().lower() not in cell.lower()
        if misses > len(column.cells) / 10:
            return False
    return True


def _first_word_decides(column: Column, label: Column) -> bool:
    decided: dict[str, str] = {}
    for cell, name in zip(column.cells, label.cells, strict=True):
        word = _FIRST_WORD.search(cell)
        if word and (
            decided.setdefault(word[0], name) != name or len(decided) > 2 * label.distinct
        ):
            return False
    return 1 < len(decided) <= len(column.cells) / 4

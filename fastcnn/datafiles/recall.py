"""The columns of a file that a trained model reads: by the names and labels that it knows."""

import re
import warnings
from collections.abc import Sequence

from fastcnn.datafiles.choose_labels import without_id_twins
from fastcnn.datafiles.choose_texts import choose_texts
from fastcnn.datafiles.columns import Column
from fastcnn.datafiles.labels import SEPARATORS, Coding
from fastcnn.datafiles.layout import Expected
from fastcnn.datafiles.names import plain_name
from fastcnn.datafiles.questions import ask, unclear
from fastcnn.datafiles.table import Table
from fastcnn.text.composition import compose


class NoLabels(ValueError):
    """A file that should have labels has none of the model's."""


def _is_counter(column: Column) -> bool:
    """Row numbers, the first of which may well be the numbers of classes too."""
    cells = [cell.strip() for cell in column.cells]
    if len(cells) < 5 or not re.fullmatch(r"\d{1,18}", cells[0]):
        return False
    return cells == [str(int(cells[0]) + row) for row in range(len(cells))]


class Recall:
    """`columns` hold a file's first rows."""

    def __init__(self, columns: Sequence[Column], table: Table, expected: Expected) -> None:
        has_names, self._may_be_lines = table.has_names, table.delimiter in (",", ";")
        self._columns, self._has_names, self._expected = columns, has_names, expected
        like = self._like = expected.layout
        self._by_names = bool(like and like.has_names and has_names)
        # The file's column for each of the training file's: by name, or else by position.
        self._twins: dict[str, Column] = {}
        if like and self._by_names:
            by_name = {plain_name(column.name): column for column in columns}
            found = {name: by_name.get(plain_name(name)) for name in like.columns}
            self._twins = {name: column for name, column in found.items() if column}
        elif like and len(like.columns) == len(columns) and not has_names:
            self._twins = dict(zip(like.columns, columns, strict=True))

    def _twins_of(self, names: Sequence[str]) -> list[Column]:
        return [self._twins[name] for name in names if name in self._twins]

    def holds_labels(self, column: Column, share: float = 0.9) -> bool:
        known = self._expected.labels
        coding = Coding(column.tally(), "none", bool(self._like and self._like.one_hot))

        def is_known(value: str) -> bool:
            try:
                parts = coding[value]
            except ValueError:
                return False
            if isinstance(parts, str):
                separator = self._like and self._like.label_separator
                split = parts.split(separator) if separator else re.split(f"[{SEPARATORS}]", parts)
                return parts in known or all(part.strip() in known for part in split)
            return not parts or any(part in known for part in parts)

        return column.mostly(is_known, share) and not _is_counter(column)

    def check_first_words(self, column: Column) -> None:
        """For label SPACE text. A sorted file may begin with one class that the model lacks."""
        if not (self.holds_labels(column, 0.5) or column.distinct == 1):
            raise NoLabels("its lines do not start with the model's labels")

    def labels(self, free: list[Column]) -> list[Column]:
        """Empty if the file has none."""
        like, known = self._like, self._expected.labels
        usual = [c for c in self._twins_of(like.label_columns if like else []) if c in free]
        if usual and self._by_names:
            return usual if any(column.has_values for column in usual) else []
        if usual and all(c.is_flag if usual[1:] else self.holds_labels(c, 0.5) for c in usual):
            return usual
        flags = [column for column in free if compose(column.name) in known and column.is_flag]
        if len(flags) > 1 and self._has_names:
            return flags

        others = list(self._twins.values()) if self._by_names else []
        could = [
            c for c in free if c not in others and not (c.named.is_id_or_date or c.named.is_text)
        ]
        named = [column for column in could if column.named.label_rank and column.has_values]
        found = [column for column in named if self.holds_labels(column, 0.5)]
        # Counts and flags have the values of numbered classes too, so those need a label's name.
        could = [c for c in could if not (c.is_numeric and (self._by_names or c.named.is_fact))]
        found = without_id_twins(found or [column for column in could if self.holds_labels(column)])
        if len(found) > 1 and self._expected.needs_labels:
            raise ask("label", found, self._columns)
        # A file sorted by class may begin with one that the model does not have.
        unseen = [c for c in usual if c.repeats and c.has_values and not c.is_prose] or named
        return found[:1] or (unseen if len(unseen) == 1 and self._expected.needs_labels else [])

    def texts(self, free: list[Column], labels: Sequence[Column]) -> list[Column]:
        like = self._like
        usual = self._twins_of(like.text_columns) if like else []
        if like and self._by_names:
            return self._texts_by_name(free, usual)
        if like and usual and labels and list(labels) == self._twins_of(like.label_columns):
            longest = max(free, key=lambda column: column.mean_length)
            if longest in usual or any(column.is_prose for column in usual) or not longest.is_prose:
                return usual
        found = choose_texts(free, self._columns, (), self._has_names) if len(free) > 1 else free
        if not (self._has_names or labels) and self._could_be_sentences(free, found):
            wordy = [column for column in free if column.is_wordy]
            problem = "with no header and none of the model's labels, it may be plain lines"
            choices = [[column] for column in wordy]
            if len(wordy) > 1:
                choices.append(wordy)  # all of them, joined
            raise unclear(problem, self._columns, "--text-column", choices, "--format lines")
        return found

    def _could_be_sentences(self, free: list[Column], texts: list[Column]) -> bool:
        """Whether what is left out of the text could be words of it, rather than ids before it."""
        left_out = [column for column in free if column not in texts]
        if any(column.is_wordy for column in left_out):
            return True
        if not self._may_be_lines:
            return False
        if len(texts) > 1:
            return not self._like or len(texts) != len(self._like.text_columns)
        in_a_number = texts[0].mostly(re.compile(r"\d{3}\b").match, 0.5)  # as in 9,258 people
        return bool(left_out) and (free[-1] is not texts[0] or in_a_number)

    def _texts_by_name(self, free: list[Column], usual: list[Column]) -> list[Column]:
        assert self._like
        wanted = self._like.text_columns
        missing = [name for name in wanted if name not in self._twins]
        if usual and (not missing or self._like.main_column in self._twins):
            if missing:
                warnings.warn(
                    f"the file lacks the model's text column {', '.join(missing)}", stacklevel=2
                )
            return usual
        # A file of another make may call its text something else, but not what the model's did.
        new = [column for column in free if column not in self._twins.values()]
        if not usual and (len(self._columns) == len(new) == 1 or any(c.is_wordy for c in new)):
            found = choose_texts(new, self._columns, (), True)
            if len(new) == 1 or any(c.named.body_rank or c.named.is_title for c in found):
                return found
        problem = f"the model reads {' + '.join(wanted)}, but there is no {' or '.join(missing)}"
        wordy = [column for column in free if column.is_wordy] or free
        raise unclear(problem, self._columns, "--text-column", [[column] for column in wordy])

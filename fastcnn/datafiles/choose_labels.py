"""Which of a training file's columns is the label: the one whose values repeat.

Names settle what the values leave open. Where more than one reading remains, it asks.
"""

import re
from collections.abc import Sequence

from fastcnn.datafiles.columns import Column, flag_value, is_number
from fastcnn.datafiles.labels import find_separator
from fastcnn.datafiles.names import plain_name
from fastcnn.datafiles.questions import ask, unclear

_FUNCTION_WORDS = {"the", "a", "an", "this", "that", "it", "i", "we", "my", "he", "she", "they"}
_FUNCTION_WORDS |= {"what", "how", "why", "when", "where", "can", "do", "is", "please"}


def choose_labels(
    free: list[Column], columns: Sequence[Column], has_names: bool, has_text: bool
) -> list[Column]:
    """`free` are the columns that have values and were not given as the text."""
    if len(free) + has_text < 2:
        raise ValueError("only one column has values, not a text and a label; see --delimiter")
    named = _best_named(free)
    if len(named) == 1 and (named[0].named.label_rank > 1 or not has_names or not named[0].is_flag):
        return named
    flags = [column for column in free if has_names and column.is_flag]
    if len(named) == 1:  # such as off_topic, which may be one label of several
        return flags if len(flags) > 2 and _are_label_flags(flags) else named
    found = named or without_id_twins([column for column in free if _could_be_label(column)])
    if len(flags) > 1 and set(found) <= set(flags):
        if _are_label_flags(flags):
            return flags
        found = flags
    elif not named and len(found) != 1 and len(free) + has_text == 2:
        found = _label_of_two(free) or found
    if len(found) != 1:
        raise ask("label", found or free, columns, flags)
    return found


def _best_named(free: list[Column]) -> list[Column]:
    named = [column for column in free if column.named.label_rank and not column.is_date]
    best = max((column.named.label_rank for column in named), default=0)
    found = without_id_twins([column for column in named if column.named.label_rank == best])
    found = [column for column in found if column.distinct > 1] or found
    if found and found[0].named.is_generic_label:  # a category may be only the product's
        others = [column for column in free if column not in found]
        rivals = [c for c in others if c.named.is_verdict or _is_judgement(c, found[0])]
        found += filter(_could_be_label, rivals)
    return found


def _is_judgement(column: Column, category: Column) -> bool:
    """A yes or no such as is_spam, rather than a fact or one of the categories spelled out."""
    if column.named.is_fact or not category.named.is_grouping or category.is_flag:
        return False
    is_yes_or_no = column.is_flag or (column.name.startswith("是否") and column.distinct == 2)
    if not is_yes_or_no:
        return False
    values = {plain_name(value) for value in category.tally()}
    return values.isdisjoint([plain_name(column.name), *column.named.words[-1:]])


def _could_be_label(column: Column) -> bool:
    if column.named.is_id_or_date or column.named.body_rank == 2 or not column.repeats:
        return False
    is_varied = column.distinct > 1 and column.filled * 2 >= len(column.cells)
    is_repeated_text = column.is_wordy and column.words >= 6 and not find_separator(column.tally())
    return is_varied and not (column.is_date or is_repeated_text)


def _are_label_flags(flags: list[Column]) -> bool:
    """Whether columns of 0/1 are one for each label, rather than one label beside other facts."""
    rows = set(zip(*(column.cells for column in flags), strict=True))
    all_have_one = all(any(map(flag_value, row)) for row in rows)
    if any(column.named.is_fact for column in flags):
        return all_have_one and len(flags[0].cells) >= 50 and all(c.distinct > 1 for c in flags)
    # Labels are all spelled and named alike; True and False are also how facts are spelled.
    styles = {(c.mostly(is_number, 0.5), c.named.words[:1] == ["is"]) for c in flags}
    in_digits = all(digits for digits, _ in styles)
    return len(styles) == 1 and (all_have_one or in_digits or len(flags) > 2)


def _label_of_two(free: list[Column]) -> list[Column]:
    """Where texts repeat too, or labels seldom do, the label is the much shorter column."""
    label, *texts = sorted(free, key=lambda c: (c.named.is_text, c.distinct, c.mean_length))
    for text in texts:
        is_shorter = label.is_numeric or label.mean_length * 1.5 < text.mean_length
        if text.is_numeric or not (is_shorter or text.named.is_text):
            return []
    if label.is_date or label.named.is_id_or_date:
        return []
    recurs = label.distinct < 0.9 * label.filled or label.filled <= 4
    return [label] if recurs or label.is_nested or find_separator(label.tally()) else []


def without_id_twins(columns: list[Column]) -> list[Column]:
    """Of a column of numbers and a column of names that say the same, the names."""

    def say_the_same(ids: Column, names: Column) -> bool:
        if names.is_numeric or names.is_flag or ids.distinct != names.distinct:
            return False
        return len(set(zip(ids.cells, names.cells, strict=True))) == ids.distinct

    return [c for c in columns if not (c.is_numeric and any(say_the_same(c, o) for o in columns))]


def check_first_words(label: Column, text: Column) -> None:
    """Refuse to take the first words of plain sentences for labels."""
    counts = label.tally()
    if label.is_numeric:
        is_prose = not label.repeats and label.filled > 4
    else:
        lone = sum(count == 1 for word, count in counts.items() if word.isalpha())
        ends = {re.split(r"\W", cell[-30:].strip())[-1] for cell in text.cells}
        is_prose = (
            lone > 2 + label.filled / 100
            or len(_FUNCTION_WORDS.intersection(map(str.lower, counts))) > 1
            or (label.mostly(str.istitle) and text.mostly(lambda value: value[0].islower(), 0.6))
            or (label.filled >= 20 and 1 < len(ends - {""}) <= len(counts))
        )
    if is_prose:
        problem = "the lines' first words do not look like labels"
        last = "--format space --label-column 2    (the label is the last word)"
        others = ("--format space", last, "--delimiter X    (X stands between text and label)")
        raise unclear(problem, [label, text], "--format or --delimiter", [], *others)

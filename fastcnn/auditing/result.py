"""What an audit found, and its summary for a terminal."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastcnn.auditing.copies import Overlap
from fastcnn.runtime.examples import Examples
from fastcnn.runtime.labels import Label
from fastcnn.runtime.metrics import aligned, clipped
from fastcnn.runtime.mistakes import Mistake

FEWEST_TEXTS = 5  # of a class, for a model's doubt of them to mean much
_UNLIKELY = 0.05
_NAME_WIDTH, _TEXT_WIDTH, _COPIES_SHOWN = 24, 60, 4

Namer = Callable[[int], str]  # says where the text with some index is


def _shown(label: Any) -> str:
    text = "|".join(map(str, label)) if isinstance(label, list) else label
    return clipped(text, _NAME_WIDTH) or "(none)"


def _heading(title: str, count: int, top: int) -> list[str]:
    return ["", f"{title}: {count:,}" + (f" (the first {top} are shown)" if count > top else "")]


def _table(mistakes: Sequence[Mistake], place: Namer) -> list[str]:
    rows = [["", "label", "chance", "predicted", "text"]]
    for one in mistakes:
        label, predicted = _shown(one.label), _shown(one.predicted)
        if isinstance(one.label, list):  # whole lists would not fit
            sides = _shown(one.disputed), f"not {_shown(one.disputed)}"
            label, predicted = sides if one.disputed in one.label else sides[::-1]
        chance, text = f"{one.label_probability:6.2%}", clipped(one.text, _TEXT_WIDTH)
        rows.append([f"  {place(one.index)}", label, chance, predicted, text])
    return aligned(rows, left=5) if mistakes else []


@dataclass(frozen=True, repr=False)
class Audit:
    """`str` gives a summary. Every index is a position in the lists that were audited."""

    rows: int  # that have a text
    folds: int
    judged: int  # fewer than `rows` if the other folds left nothing to learn
    suspects: list[Mistake]  # the likeliest to be wrong first
    rare: list[Mistake]  # the same, where the disputed label is one of `rare_labels`
    rare_labels: list[Label]
    conflicts: list[list[int]]  # the rows of each text that is labelled in several ways
    overlaps: list[Overlap] | None  # None if there were no test texts
    _examples: Examples = field(compare=False)

    @property
    def agreement(self) -> float:
        """The share of the judged rows that got their own labels."""
        return 1 - (len(self.suspects) + len(self.rare)) / self.judged if self.judged else 0.0

    def to_dict(self) -> dict[str, Any]:
        """The figures, with a count for each list."""
        figures = {name: getattr(self, name) for name in ("rows", "folds", "judged", "agreement")}
        counts = {name: len(getattr(self, name)) for name in ("suspects", "rare", "conflicts")}
        overlaps = None if self.overlaps is None else len(self.overlaps)
        return {**figures, **counts, "overlaps": overlaps, "rare_labels": self.rare_labels}

    def __repr__(self) -> str:
        return f"Audit({', '.join(f'{k}={v!r:.60}' for k, v in self.to_dict().items())})"

    def __str__(self) -> str:
        return self.summary(10, "text {}".format, "test text {}".format)

    def summary(self, top: int, place: Namer, test_place: Namer) -> str:
        lines = [
            f"In {self.folds} folds, models that had not seen a text agree with the labels of "
            f"{self.agreement:.2%} of {self.judged:,} rows"
        ] * bool(self.judged)
        commonest = max(Counter(map(frozenset, self._examples.labels)).values())
        if self.judged and self.agreement <= commonest / len(self._examples.labels):
            lines += [
                "Always giving the commonest label does as well, so many suspects may be right"
            ]
        if skipped := self.rows - self.judged:
            lines += [f"{skipped:,} rows were not judged: the others leave too little to learn"]
        lines += _heading("Suspect labels, likeliest errors first", len(self.suspects), top)
        lines += _table(self.suspects[:top], place)
        if unlikely := sum(one.label_probability < _UNLIKELY for one in self.suspects):
            lines += [f"  {unlikely:,} of them are given a chance of under {_UNLIKELY:.0%}"]
        if self.rare_labels:
            names = clipped(", ".join(map(repr, self.rare_labels)), _TEXT_WIDTH)
            title = f"Rows in doubt whose label has under {FEWEST_TEXTS} texts ({names})"
            lines += _heading(title, len(self.rare), top) + _table(self.rare[:top], place)
        lines += _heading("Texts with conflicting labels", len(self.conflicts), top)
        for rows in self.conflicts[:top]:
            lines += self._copies(rows, place, [])
        if self.overlaps is not None:
            lines += _heading("Test texts that are also in training", len(self.overlaps), top)
            for test, training in self.overlaps[:top]:
                lines += self._copies(training, place, [test_place(test[0])])
        return "\n".join(lines)

    def _copies(self, rows: list[int], place: Namer, others: list[str]) -> list[str]:
        labels = self._examples.labels
        shown = [*rows[: _COPIES_SHOWN - 1], *rows[_COPIES_SHOWN - 1 :][-1:]]
        parts = [*others, *(f"{place(row)}: {_shown(labels[row])}" for row in shown)]
        parts += [f"{len(rows) - len(shown):,} more"] * (len(rows) > len(shown))
        text = clipped(self._examples.texts[rows[0]], _TEXT_WIDTH)
        return [f"  {text}", f"      {clipped('; '.join(parts), 1000)}"]

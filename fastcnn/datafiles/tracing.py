"""Leading a person back to a row of their own file: by its place, and by columns such as an id."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from fastcnn.datafiles.columns import Column
from fastcnn.datafiles.layout import Expected, Layout, ReadOptions
from fastcnn.datafiles.lines import StrPath
from fastcnn.datafiles.questions import selected
from fastcnn.datafiles.reader import Reader
from fastcnn.datafiles.table import Block, Place


def kept_columns(layout: Layout, keep: Sequence[str], keep_all: bool) -> list[str]:
    """The names of the columns that --keep or --keep-all asks for."""
    names = layout.columns
    if not keep_all:
        columns = selected([Column(name, ()) for name in names], keep, "--keep")
        names = list(dict.fromkeys(column.name for column in columns))
    if layout.text_columns == ["text"]:
        names = [name for name in names if name != "text"]  # the output has it already
    return names


class TracingReader(Reader):
    """As it is iterated, `kept` gains each row's cells in the columns that `keeps` names."""

    def __init__(
        self, path: StrPath, options: ReadOptions, expected: Expected | None = None
    ) -> None:
        super().__init__(path, replace(options, traces=True), expected)
        self.keeps: Sequence[str] = ()
        self.kept: deque[tuple[Any, ...]] = deque()

    def blocks(self) -> Iterator[tuple[Block, list[str], Any]]:
        for block, texts, labels in super().blocks():
            cells = zip(*map(block.column, self.keeps), strict=True)
            self.kept.extend(cells if self.keeps else repeat((), len(texts)))
            yield block, texts, labels

    def locate(self, number: int) -> Place:
        """`number` is a Row's `line`."""
        place = self.table.locate(number)
        return place._replace(file=place.file or self.name)

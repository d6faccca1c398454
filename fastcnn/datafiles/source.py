"""What a model remembers of its training file, so that other files are read the same way.

Loading a model imports this, so it leaves the readers until a file is opened.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fastcnn.datafiles.layout import Expected, Layout, ReadOptions, Row
from fastcnn.datafiles.lines import StrPath

if TYPE_CHECKING:
    from fastcnn.datafiles.reader import Reader


@dataclass(frozen=True)
class Source:
    layout: Layout | None = None
    class_names: dict[str, str] = field(default_factory=dict)  # id in the file -> name

    def expected(self, labels: Collection[str], needs_labels: bool = True) -> Expected:
        return Expected({*labels, *self.class_names}, self.layout, needs_labels)

    def reader(self, path: StrPath, options: ReadOptions, labels: Collection[str]) -> "Reader":
        from fastcnn.datafiles.reader import Reader

        return Reader(path, options, self.expected(labels))

    def later_options(self, options: ReadOptions) -> ReadOptions:
        """The training file's, less the columns: another file may lack or have moved them."""
        if self.layout and self.layout.has_names:
            return replace(options, text_columns=(), label_columns=())
        return options

    def named(self, rows: Iterable[Row]) -> Iterator[Row]:
        names = self.class_names
        if not names:
            yield from rows
            return
        for line, text, label in rows:
            if isinstance(label, str):
                yield Row(line, text, names.get(label, label))
            else:
                yield Row(line, text, [names.get(one, one) for one in label])

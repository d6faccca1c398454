"""A labelled data set: its rows, and the names of its classes."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from itertools import chain, islice
from pathlib import Path

from fastcnn.datafiles.folders import CLASS_FILES
from fastcnn.datafiles.layout import ReadOptions, Row
from fastcnn.datafiles.lines import STDIN, StrPath, entries, read_lines
from fastcnn.datafiles.names import Name
from fastcnn.datafiles.reader import Reader
from fastcnn.datafiles.source import Source
from fastcnn.text.composition import compose

_ID = re.compile(r"\d{1,9}(\.0+)?")


def count_labels(rows: Collection[Row]) -> Counter[str]:
    """Over the rows that have a text."""
    labels = [label for _, text, label in rows if text]
    if set(map(type, labels)) <= {str}:
        return Counter(labels)  # type: ignore[arg-type]
    return Counter(chain.from_iterable([one] if isinstance(one, str) else one for one in labels))


def _is_heading(line: str) -> bool:
    return Name(line).label_rank > 1 or line.lower() in ("name", "names", "名称")


def _class_names(path: Path, ids: set[str], encoding: str | None) -> dict[str, str]:
    """Line n of the class file names id n, counted from 0 or from 1 as the ids show."""
    if others := sorted(label for label in ids if not _ID.fullmatch(label)):
        raise ValueError(f"{path} names classes by number, but {others[0]!r} is not a number")
    lines = entries(read_lines(path, encoding))
    names = [compose(name) for name in lines if not name.startswith("# ")]
    if len(names) == len(ids) + 1 and _is_heading(names[0]):
        del names[0]
    if len(set(names)) < len(names):
        raise ValueError(f"{path} lists a class twice")
    numbers = {label: int(label.partition(".")[0]) for label in ids}
    low, high = min(numbers.values()), max(numbers.values())
    fitting = [first for first in (0, 1) if first <= low and high < first + len(names)]
    if len(fitting) != 1:
        raise ValueError(
            f"{path} has {len(names)} names, which leaves open what ids {low} to "
            f"{high} mean; pass --classes none to keep the ids"
        )
    by_id = {str(number): name for number, name in enumerate(names, fitting[0])}
    if high < int(last := next(reversed(by_id))):
        # Either the last classes have no rows, or a title has moved every name down.
        warnings.warn(
            f"{path} has more names than the rows have ids: check that {low} is "
            f"{by_id[str(low)]!r}, and that no row should be {by_id[last]!r}",
            stacklevel=3,
        )
    return by_id | {label: by_id[str(number)] for label, number in numbers.items()}


def read_training_file(
    path: StrPath,
    options: ReadOptions | None = None,
    classes: StrPath | None = None,
    log: Callable[[str], None] = lambda message: None,
) -> tuple[list[Row], Source]:
    return training_rows(Reader(path, options), classes, log)


def training_rows(
    reader: Reader, classes: StrPath | None, log: Callable[[str], None]
) -> tuple[list[Row], Source]:
    """The rows, with ids replaced by the names in `classes` or in a class.txt beside the file."""
    rows, path = list(reader), reader.path
    log(f"{reader}; {len(rows):,} rows")
    counts = count_labels(rows)
    labels = set(counts)
    if lone := {label for label, count in counts.items() if count == 1}:
        found = (
            (label, row.line) for row in rows if row.text for label in row.labels if label in lone
        )
        places = (f"{label!r} ({reader.table.unit} {line})" for label, line in islice(found, 5))
        log(f"Labels that occur only once, perhaps by mistake, include {', '.join(places)}")
    if classes is None and path != STDIN and all(map(_ID.fullmatch, labels)):
        folder = Path(path) if Path(path).is_dir() else Path(path).parent
        classes = next(filter(Path.is_file, (folder / name for name in CLASS_FILES)), None)
    names = {}
    if labels and classes not in (None, "none"):
        names = _class_names(Path(str(classes)), labels, reader.options.encoding)
        log(f"{classes}: class names")
    source = Source(reader.layout, names)
    return list(source.named(rows)), source

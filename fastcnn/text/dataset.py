"""A labelled data set: one file, or a folder of train, dev, test and class files."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastcnn.text.columns import LABEL_NAMES, plain_name
from fastcnn.text.files import STDIN, StrPath, data_suffix, entries, read_lines
from fastcnn.text.layout import Layout, ReadOptions
from fastcnn.text.reader import Reader, Row

_ROLES = {"train": "train|training", "dev": "dev|val|valid|validation", "test": "test"}
_ID = re.compile(r"\d{1,9}(\.0+)?")
_CLASS_FILES = ("class.txt", "classes.txt")
_CLASS_HEADERS = LABEL_NAMES | {"name", "names", "名称"}
_NOT_DATA = (".md", ".pkl", ".npz", ".npy", ".py", ".zip", ".bin", ".ckpt", ".pt", ".xlsx")


@dataclass(frozen=True)
class Source:
    """What a model remembers of its training file, so that other files are read the same way."""

    layout: Layout | None = None
    class_names: dict[str, str] = field(default_factory=dict)  # id in the file -> name

    def reader(
        self,
        path: StrPath,
        options: ReadOptions,
        labels: Collection[str],
        needs_labels: bool = True,
    ) -> Reader:
        return Reader(path, options, {*labels, *self.class_names}, self.layout, needs_labels)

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


def distinct_labels(rows: Iterable[Row]) -> set[str]:
    return {label for row in rows for label in row.labels}


def _data_files(folder: StrPath) -> list[Path]:
    return [
        path
        for path in sorted(Path(folder).iterdir())
        if path.is_file()
        and path.name.lower() not in _CLASS_FILES
        and not path.name.lower().startswith((".", "readme", "license"))
        and data_suffix(path) not in _NOT_DATA
    ]


def file_for(role: str, folder: StrPath) -> Path | None:
    """The file of `folder` that is named for the role "train", "dev" or "test"."""
    files = _data_files(folder)
    # train.csv is meant, rather than train_large.csv, where both exist.
    for edge in (r"\.", r"[\W_]"):
        pattern = re.compile(rf"(^|{edge})({_ROLES[role]})({edge}|$)", re.IGNORECASE)
        matches = [path for path in files if pattern.search(path.name)]
        if len(matches) > 1:
            names = ", ".join(path.name for path in matches)
            raise ValueError(f"{folder} has several {role} files ({names}); name the file instead")
        if matches:
            return matches[0]
    return None


def find_files(data: StrPath, **named: StrPath | None) -> dict[str, StrPath]:
    """The files of a data set by role: "train", and "dev" and "test" where `named` or found."""
    found = {role: path for role, path in named.items() if path}
    if data == STDIN or not Path(data).is_dir():
        return {"train": data, **found}
    if len(files := _data_files(data)) == 1:
        return {"train": files[0], **found}
    for role in _ROLES:
        if role not in found and (path := file_for(role, data)):
            found[role] = path
    if "train" not in found:
        raise ValueError(f"{data} has no file named like train.txt; name the file instead")
    return found


def _class_names(path: Path, ids: set[str], encoding: str | None) -> dict[str, str]:
    """Line n of the class file names id n, counted from 0 or from 1 as the ids show."""
    if others := sorted(label for label in ids if not _ID.fullmatch(label)):
        raise ValueError(f"{path} names classes by number, but {others[0]!r} is not a number")
    names = [name for name in entries(read_lines(path, encoding)) if not name.startswith("# ")]
    if len(names) == len(ids) + 1 and plain_name(names[0]) in _CLASS_HEADERS:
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
    """The rows, with ids replaced by the names in `classes` or in a class.txt beside the file."""
    options = options or ReadOptions()
    reader = Reader(path, options)
    rows = list(reader)
    log(f"{reader}; {len(rows):,} rows")
    counts = Counter(label for row in rows if row.text for label in row.labels)
    labels = set(counts)
    if lone := [row for row in rows if row.text and 1 in map(counts.get, row.labels)][:5]:
        places = (f"{min(row.labels, key=counts.__getitem__)!r} (line {row.line})" for row in lone)
        log(f"Labels that occur only once, perhaps by mistake, include {', '.join(places)}")
    if classes is None and path != STDIN and all(map(_ID.fullmatch, labels)):
        classes = next(filter(Path.is_file, map(Path(path).with_name, _CLASS_FILES)), None)
    names = {}
    if labels and classes not in (None, "none"):
        names = _class_names(Path(str(classes)), labels, options.encoding)
        log(f"{classes}: class names")
    source = Source(reader.layout, names)
    return list(source.named(rows)), source

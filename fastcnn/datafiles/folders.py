"""Folders: the train, dev and test files in one, or a folder or file for each class."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fastcnn.datafiles.binary_files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.lines import STDIN, StrPath, data_suffix, decoded, read_lines
from fastcnn.datafiles.names import Name
from fastcnn.datafiles.table import BLOCK_ROWS, Place, Record, Table, row_blocks
from fastcnn.datafiles.text_files import JSON_SUFFIXES, TABLE_SUFFIXES, detect_format

CLASS_FILES = ("class.txt", "classes.txt")
BINARY_SUFFIXES = (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES)
DATA_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, *BINARY_SUFFIXES)
_ROLES = {"train": "train|training", "dev": "dev|val|valid|validation", "test": "test"}
_NOT_DATA = (
    ".md",
    ".pkl",
    ".npz",
    ".npy",
    ".py",
    ".zip",
    ".bin",
    ".ckpt",
    ".pt",
    ".png",
    ".safetensors",
    ".onnx",
)
_OWN_FILES = ("model.json", "vocabulary.json", "checkpoint.safetensors")  # which fastcnn writes
_HIDDEN = (".", "~$", "__", "thumbs.db", "desktop.ini", "events.out.")
_NO_CLASS = re.compile(rf"({'|'.join(_ROLES.values())}|vocab|stop_?words)([\W_]|$)", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)([.-].*|_(en|zh|cn)\b.*)?", re.IGNORECASE)
_UNLABELLED = re.compile("unsup|unlabell?ed", re.IGNORECASE)


def _entries(folder: StrPath) -> list[Path]:
    return [
        path for path in sorted(Path(folder).iterdir()) if not path.name.lower().startswith(_HIDDEN)
    ]


def _files(folder: StrPath, also: str = "") -> list[Path]:
    """Those that may be data, or that have the suffix `also`."""
    return [
        path
        for path in _entries(folder)
        if path.is_file()
        and path.name.lower() not in CLASS_FILES + _OWN_FILES
        and not _ABOUT_THE_DATA.fullmatch(path.name)
        and (data_suffix(path) not in _NOT_DATA or data_suffix(path) == also)
    ]


def _subfolders(folder: StrPath) -> list[Path]:
    return [
        path
        for path in _entries(folder)
        if path.is_dir() and not any((path / name).exists() for name in _OWN_FILES)
    ]


def _documents(folder: Path) -> Iterator[Path]:
    yield from _files(folder, also=".md")
    for inner in _subfolders(folder):
        if not inner.is_symlink():  # which could lead in a circle
            yield from _documents(inner)


def _class_folders(folder: StrPath) -> list[Path]:
    inner = (path for path in _subfolders(folder) if not _UNLABELLED.fullmatch(path.name))
    return [path for path in inner if next(_documents(path), None)]


def _text_files_first(files: list[Path]) -> list[Path]:
    """A workbook beside a text file is usually what that was exported from."""
    return [path for path in files if data_suffix(path) not in BINARY_SUFFIXES] or files


def _split_folders(folder: StrPath) -> list[Path]:
    """None if, beside billing and refunds, a folder named training is only one more class."""
    inner = _subfolders(folder)
    classes = [path for path in _class_folders(folder) if not _NO_CLASS.search(path.name)]
    return [path for path in inner if not classes or _class_folders(path) or _lone_file(path)]


def file_for(role: str, folder: StrPath) -> Path | None:
    """The file or folder of classes in `folder` that is named for "train", "dev" or "test"."""
    for candidates in (_files, _split_folders):  # folders are walked only if no file matches
        paths = candidates(folder)
        # train.csv is meant, rather than train_large.csv, where both exist.
        for edge in (r"\.", r"[\W_]"):
            pattern = re.compile(rf"(^|{edge})({_ROLES[role]})({edge}|$)", re.IGNORECASE)
            matches = _text_files_first([path for path in paths if pattern.search(path.name)])
            if len(matches) > 1:
                names = ", ".join(path.name for path in matches)
                raise ValueError(
                    f"{folder} has several {role} files ({names}); name the file instead"
                )
            if matches:
                return _lone_file(matches[0]) or matches[0]
    return None


def _lone_file(folder: Path) -> Path | None:
    files = _text_files_first(_files(folder)) if folder.is_dir() else []
    if len(files) == 1 and (
        data_suffix(files[0]) in DATA_SUFFIXES or len(_class_folders(folder)) < 2
    ):
        return files[0]
    return None


def find_files(data: StrPath, **named: StrPath | None) -> dict[str, StrPath]:
    """The files of a data set by role: "train", and "dev" and "test" where `named` or found."""
    found = {role: path for role, path in named.items() if path}
    if data == STDIN or not Path(data).is_dir():
        return {"train": data, **found}
    if lone := _lone_file(Path(data)):
        return {"train": lone, **found}
    if (train := file_for("train", data)) is None:
        return {"train": data, **found}  # a folder or file for each class, if anything
    for role in ("dev", "test"):
        if role not in found and (path := file_for(role, data)):
            found[role] = path
    return {"train": train, **found}


def _why_not_a_class(name: str, path: Path, encoding: str | None) -> str | None:
    """Why a file is unlikely to be the texts of the class `name`."""
    if data_suffix(path) in DATA_SUFFIXES:
        return f"{path.name} is a table"
    if Name(name).is_usual or _NO_CLASS.match(name):
        return f"{path.name} is not named like a class"
    lines = list(islice(read_lines(path, encoding), BLOCK_ROWS))
    if len(set(lines)) * 4 <= len(lines) and not any(
        " " in line or len(line) > 20 for line in lines
    ):
        return f"{path.name} looks like a list of labels"
    format, delimiter = detect_format(lines, "") or (None, None)
    numbered = format == "space" and all(
        line.split()[0].isdigit() for line in lines if line.strip()
    )
    if numbered or delimiter == "\t" or format in ("jsonl", "fasttext"):
        return f"{path.name} has labels of its own"
    return None


def _class_files(folder: StrPath, options: ReadOptions) -> dict[str, Path]:
    files = _files(folder)
    names = [Path(path.name.removesuffix(".gz")) for path in files]
    stems = [name.stem for name in names]
    if len(set(stems)) < len(stems):  # as in reviews.pos and reviews.neg
        stems = [name.suffix[1:] for name in names]
    classes = dict(zip(stems, files, strict=True))
    missing = "it has no file named like train.txt"
    if len(classes) < max(len(files), 2):
        raise ValueError(f"{missing}, nor a folder or file for each class; name the file instead")
    if options.format != "classes":
        reasons = [_why_not_a_class(name, path, options.encoding) for name, path in classes.items()]
        # 0.txt and 1.txt may be classes, but part0.txt is a part, and 30 such files are documents.
        words = {re.sub(r"\d+", "", stem) for stem in stems}
        if len(words) == 1 and (words != {""} or len(files) > 20):
            reasons.append("its files are only numbered")
        if reason := next(filter(None, reasons), None):
            advice = "name the file instead, or if each is a class pass --format classes"
            raise ValueError(f"{missing}, and {reason}; {advice}")
    return classes


def read_class_folder(folder: StrPath, options: ReadOptions) -> Table:
    """Each file under a class's folder is a text, or else each line of a class's file is."""
    classes = _class_folders(folder)
    files = {} if len(classes) > 1 else _class_files(folder, options)

    def rows() -> Iterator[tuple[str, str, str, int | None]]:
        for label, path in files.items():
            lines, name = enumerate(read_lines(path, options.encoding), 1), path.name
            yield from ((name, label, line, number) for number, line in lines if line.strip())
        for inner in [] if files else classes:
            for path in _documents(inner):
                if data_suffix(path) in DATA_SUFFIXES and options.format != "classes":
                    raise ValueError(f"{path} is a table, not one text; name the file instead")
                text = "".join(decoded(path, options.encoding)).removeprefix("\ufeff")
                name = path.relative_to(folder).as_posix()
                yield name, inner.name, text.replace("\r\n", "\n"), None

    origins: list[tuple[str, int | None]] = []

    def records() -> Iterator[Record]:
        for place, (name, label, text, line) in enumerate(rows(), 1):
            if options.traces:
                origins.append((name, line))
            yield place, (name, label, text)

    def locate(place: int) -> Place:
        name, line = origins[place - 1]
        return Place(str(Path(folder, name)), line)

    blocks = row_blocks(("file", "label", "text"), records())
    return Table("classes", blocks, unit="text", locate=locate)


def would_be_read(path: Path, folder: Path) -> bool:
    """Whether a new file at `path` could later be taken for part of the data in `folder`."""
    path, folder = path.resolve(), folder.resolve()
    if folder not in path.parents:
        return False
    splits = [found for role in _ROLES if (found := file_for(role, folder))]
    if not splits or path.name.lower() in CLASS_FILES:  # without splits, every file counts
        return True
    has_role = re.search(rf"(^|[\W_])({'|'.join(_ROLES.values())})[\W_]", path.name, re.IGNORECASE)
    homes = {split if split.is_dir() else split.parent for split in splits} - {folder}
    return bool(has_role and path.parent == folder) or not homes.isdisjoint(path.parents)

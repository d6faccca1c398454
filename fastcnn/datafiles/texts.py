"""The texts for a model to label: plain lines, unless the input is a data file."""

import os
import warnings
from collections.abc import Iterator
from itertools import chain

from fastcnn.datafiles.folders import DATA_SUFFIXES
from fastcnn.datafiles.layout import Expected, Layout, ReadOptions
from fastcnn.datafiles.lines import STDIN, StrPath, data_suffix, line_batches
from fastcnn.datafiles.reader import Reader
from fastcnn.datafiles.table import NoLayout
from fastcnn.datafiles.text_files import JSON_ARRAY

_TELLING_ROWS = 20  # fewer lines may all start with a label's name by chance


def open_data_file(
    path: StrPath, options: ReadOptions, expected: Expected, must: bool = False
) -> Reader | None:
    """A reader if the input is a data file, or `must` be one; None for plain lines."""
    is_folder = path != STDIN and os.path.isdir(path)
    is_data = (
        must
        or is_folder
        or options != ReadOptions(options.encoding)
        or data_suffix(path) in DATA_SUFFIXES
    )
    # Looking into a pipe would use its lines up, and would wait for more of them.
    if options.format == "lines" or not (is_data or (path != STDIN and os.path.isfile(path))):
        return None
    try:
        reader = Reader(path, options, expected)
    except ValueError as error:
        if must or (is_data and (path == STDIN or not isinstance(error, NoLayout))):
            raise
        return None
    return reader if is_data or _is_plainly_data(reader, expected.layout) else None


def _is_plainly_data(reader: Reader, trained_on: Layout | None) -> bool:
    """Whether the layout found in a file is more than a coincidence in plain lines."""
    layout = reader.layout
    if layout.format in ("json", "jsonl", "fasttext"):
        return True
    if layout.has_names and len(layout.columns) > 1:
        has_models_text = trained_on is not None and trained_on.main_column in layout.text_columns
        return reader.is_labelled or has_models_text or layout.delimiter == "\t"
    if trained_on and trained_on.delimiter == layout.delimiter and len(layout.delimiter or "") > 1:
        return True
    if reader.table.skipped or not reader.is_labelled:
        return False
    if layout.delimiter not in (None, ",", ";"):  # the others are rare in prose
        return True
    is_alike = trained_on is not None and trained_on.format == layout.format
    return is_alike and reader.first_rows >= _TELLING_ROWS


def plain_lines(
    path: StrPath, options: ReadOptions, trained_on: Layout | None = None
) -> Iterator[list[str]]:
    """The lines, as they arrive. An unreadable file fails here, before any output."""
    batches = line_batches(path, options.encoding)
    first = next(batches, [])
    if options.format != "lines" and JSON_ARRAY.match("\n".join(first[:3])):
        raise ValueError("the input looks like a JSON array; pass --format json or --format lines")
    # Dropping it unasked could lose a text, and would shift every answer from its line.
    names = trained_on.text_columns if trained_on and trained_on.has_names else []
    if options.format != "lines" and first and first[0].strip() in names:
        warnings.warn("line 1 is read as a text; if it is a header, pass --header", stacklevel=2)
    return chain([first], batches)

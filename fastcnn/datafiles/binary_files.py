"""The sources for workbooks and Parquet files."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from fastcnn.datafiles.framing import Framing
from fastcnn.datafiles.layout import Expected, ReadOptions
from fastcnn.datafiles.lines import StrPath
from fastcnn.datafiles.table import BLOCK_ROWS, Block, Table, by_row

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_WORKBOOK_BYTES = 4 << 30  # unpacked
MAX_CELLS = 100_000_000  # between a sheet's corners, empty ones included: each takes memory
_NOTE_ROWS = 10  # a sheet of one column up to this long is a note, beside the data
_CORNER = re.compile(rb'<dimension ref="(?:\w+:)?([A-Z]+)(\d+)"')


def _check_size(path: StrPath) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to over {MAX_WORKBOOK_BYTES >> 30} GB; save it as CSV")
        for name in archive.namelist():
            with archive.open(name) as part:
                corner = _CORNER.search(part.read(4096)) if "worksheets/" in name else None
            if corner:
                columns = sum((code - 64) * 26**i for i, code in enumerate(corner[1][::-1]))
                if columns * int(corner[2]) > MAX_CELLS:
                    raise ValueError(
                        f"a sheet reaches the cell {(corner[1] + corner[2]).decode()}, which makes "
                        f"over {MAX_CELLS:,} cells; delete stray ones or save it as CSV"
                    )


def _shown(value: Any) -> str:
    """A cell as the spreadsheet shows it, which stores 3 as 3.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _sheet(workbook: Any, wanted: str | None) -> Any:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if wanted is not None:
        if wanted not in workbook.sheet_names:
            raise ValueError(
                f"there is no sheet {wanted!r}; the sheets are {', '.join(workbook.sheet_names)}"
            )
        return workbook.get_sheet_by_name(wanted)
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    names = [
        sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == shown
    ]
    filled = [sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.height]
    tables = [sheet for sheet in filled if sheet.width > 1 or sheet.height > _NOTE_ROWS]
    if len(tables) == 1:
        return tables[0]
    if len(filled) > 1:
        choices = " or ".join(f"--sheet {sheet.name!r}" for sheet in filled)
        raise ValueError(f"several sheets have data; pass {choices}")
    if not filled:
        raise ValueError("the workbook is empty")
    return filled[0]


def read_workbook(path: StrPath, options: ReadOptions, expected: Expected) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of merged cells, which are not used
        try:
            _check_size(path)
            sheet = _sheet(CalamineWorkbook.from_filelike(file), options.sheet)
        except (CalamineError, zipfile.BadZipFile) as error:
            raise ValueError(f"it cannot be opened as a workbook ({error})") from None
    # Rows come from the sheet's first row, but columns from the first that is used.
    rows = enumerate(([_shown(value) for value in row] for row in sheet.iter_rows()), 1)
    filled = (row for row in rows if any(row[1]))
    table = Table("sheet", unit="row", locate=by_row)
    return Framing(options, expected).frame(table, filled, sheet.width)


def read_parquet(path: StrPath) -> Table:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ImportError("Parquet files need pyarrow: pip install 'fastcnn[parquet]'") from None

    def blocks() -> Iterator[Block]:
        first = 1
        with open(path, "rb") as file:
            try:
                for batch in parquet.ParquetFile(file).iter_batches(BLOCK_ROWS):
                    yield Block(range(first, first + len(batch)), batch.to_pydict())
                    first += len(batch)
            except (pyarrow.ArrowException, OSError) as error:
                raise ValueError(f"it cannot be read as Parquet ({error})") from None

    return Table("parquet", blocks(), unit="row", locate=by_row)

"""Reading text files as lines, streamed, with errors that name the file and the line."""

import codecs
import contextlib
import gzip
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

StrPath = str | PathLike[str]

STDIN = "-"
MAX_LINE = 1 << 24  # characters
MAX_BLANK_LINES = 100_000  # beyond ten for each line that has something on it
MAX_EXPANSION = 500  # of a gzip file, once it has given 16 MB; text gives about 4
_CHUNK = 1 << 18  # bytes
_INVISIBLE = "\0\u200b\u200e\u200f\u2060\ufeff"  # what comes along with a pasted word
# How files that are not text begin.
_BINARY = {
    rb"PK\x03\x04": "a zip archive, or an Office file under another name; unpack or rename it",
    rb"\xd0\xcf\x11\xe0": "an old Office file; a workbook's name must end in .xls",
    rb"PAR1[\x00-\x1f]": "a Parquet file; its name must end in .parquet",
    rb"\x1f\x8b": "gzipped; its name must end in .gz",
    rb"BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd": "compressed; unpack it",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it",
    rb"%PDF-": "a PDF document, not a table",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb"SQLite format 3\0": "an SQLite database; export the table as CSV",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow or Feather file; save the table as Parquet or CSV",
    rb"\x80[\x02-\x05]": "a Python pickle, which is never read; save the table as CSV",
    rb"\x93NUMPY|\x89HDF": "a NumPy or HDF5 file; save the table as CSV",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")


class EncodingError(ValueError):
    def __init__(self, place: str, encoding: str) -> None:
        advice = "pass --encoding (such as gb18030, latin-1 or utf-16)"
        super().__init__(f"{place} is not {encoding} text; {advice}")
        self.place = place


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def data_suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _bytes(path: StrPath) -> Iterator[bytes]:
    is_packed = str(path).lower().endswith(".gz")
    opened: Any = contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb")  # noqa: SIM115
    with opened as file:
        stream, size = gzip.GzipFile(fileobj=file) if is_packed else file, 0
        try:
            while data := stream.read1(_CHUNK):
                size += len(data)
                if is_packed and size > 16 << 20 and size > MAX_EXPANSION * file.tell():
                    raise ValueError(f"{path} unpacks to over {MAX_EXPANSION} times its size")
                yield data
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is not a complete gzip file: {error}") from None


def _refuse_binary(path: StrPath, start: bytes) -> None:
    for signature, what in _BINARY.items():
        if re.match(signature, start):
            raise ValueError(f"{display_name(path)} is {what}")


def _is_noise(start: bytes) -> bool:
    """Whether bytes hold more control characters than text does in any common encoding."""
    is_utf16 = start[:2] in (codecs.BOM_LE, codecs.BOM_BE) or re.search(b"\n\0|\0\n", start)
    return not is_utf16 and len(_CONTROL.findall(start)) * 25 > len(start)


def decoded(path: StrPath, encoding: str | None) -> Iterator[str]:
    """Text as it arrives, so that a slow pipe is answered line by line."""
    encoding = encoding or "utf-8"
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding: unknown text encoding {encoding!r}") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    line, start = 1, b""
    try:
        for data in _bytes(path):
            if is_first := not start:
                start = data[:2048]
                _refuse_binary(path, start)
            text = decoder.decode(data)
            # UTF-16 without a byte-order mark can be valid UTF-8.
            if is_first and text.count("\0") * 8 > len(text):
                raise EncodingError(display_name(path), encoding)
            line += text.count("\n")
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if _is_noise(start):
            raise ValueError(f"{display_name(path)} is a binary file, not text") from None
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise EncodingError(f"{display_name(path)}, line {line}", encoding) from None


def split_lines(texts: Iterable[str], name: str) -> Iterator[list[str]]:
    """The lines available so far, without their ends.

    Only LF or CRLF ends a line, or CR in a file that starts without any LF: U+2028, form feeds
    and stray CRs are part of a text. Any line may start with a byte-order mark, as in files
    joined end to end.
    """
    newline, rest, count, blank = "", "", 0, 0
    for text in texts:
        rest += text
        if not newline and ("\n" in rest or "\r" in rest[:-1]):
            newline = "\n" if "\n" in rest else "\r"
        if newline and newline in rest:
            is_clean = "\r" not in rest and "\ufeff" not in rest
            *lines, rest = rest.split(newline)
            if not is_clean:
                lines = [line.rstrip("\r").removeprefix("\ufeff") for line in lines]
            count += len(lines)
            blank += lines.count("") + sum(map(str.isspace, lines))
            if blank > MAX_BLANK_LINES + 10 * (count - blank):
                raise ValueError(f"{name} has over {MAX_BLANK_LINES:,} blank lines and little else")
            yield lines
        if len(rest) > MAX_LINE:
            raise ValueError(f"{name}, line {count + 1} is over {MAX_LINE:,} characters long")
    if rest := rest.removeprefix("\ufeff").removesuffix("\x1a"):  # DOS's end-of-file mark
        yield [rest.rstrip("\r")]


def line_batches(path: StrPath, encoding: str | None = None) -> Iterator[list[str]]:
    """`split_lines` of a file. "-" is standard input, and .gz is unpacked."""
    return split_lines(decoded(path, encoding), display_name(path))


def read_lines(path: StrPath, encoding: str | None = None) -> Iterator[str]:
    return chain.from_iterable(line_batches(path, encoding))


def read_utf8_lines(path: StrPath) -> Iterator[str]:
    """For the files that --encoding does not reach: word lists and vectors."""
    try:
        yield from read_lines(path)
    except EncodingError as error:
        raise ValueError(f"{error.place} is not UTF-8 text; save the file as UTF-8") from None


def entries(lines: Iterable[str]) -> list[str]:
    """A list kept one entry to a line: stop words, class names, a user dictionary."""
    return [entry for line in lines if (entry := line.strip().strip(_INVISIBLE).strip())]

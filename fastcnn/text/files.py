"""Reading text files as lines, streamed, with errors that name the file and the line."""

import codecs
import contextlib
import gzip
import sys
import zlib
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

StrPath = str | PathLike[str]

STDIN = "-"
MAX_LINE = 1 << 24  # characters
_CHUNK = 1 << 18  # bytes
_INVISIBLE = "\0\u200b\u200e\u200f\u2060\ufeff"  # what comes along with a pasted word


class EncodingError(ValueError):
    def __init__(self, place: str, encoding: str) -> None:
        advice = "pass --encoding (such as gb18030, latin-1 or utf-16)"
        super().__init__(f"{place} is not {encoding} text; {advice}")
        self.place = place


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def data_suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _open(path: StrPath) -> Any:
    if path == STDIN:
        return contextlib.nullcontext(sys.stdin.buffer)
    return gzip.open(path) if str(path).lower().endswith(".gz") else open(path, "rb")


def _decoded(path: StrPath, encoding: str | None) -> Iterator[str]:
    """Text as it arrives, so that a slow pipe is answered line by line."""
    encoding = encoding or "utf-8"
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding: unknown text encoding {encoding!r}") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    line, at_start = 1, True
    with _open(path) as stream:
        try:
            while data := stream.read1(_CHUNK):
                text = decoder.decode(data)
                if at_start and text:
                    at_start = False
                    # UTF-16 without a byte-order mark can be valid UTF-8.
                    if text.count("\0") * 8 > len(text):
                        raise EncodingError(display_name(path), encoding)
                line += text.count("\n")
                yield text
            yield decoder.decode(b"", final=True)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise EncodingError(f"{display_name(path)}, line {line}", encoding) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is not a complete gzip file: {error}") from None


def line_batches(path: StrPath, encoding: str | None = None) -> Iterator[list[str]]:
    """The lines available so far, without their ends. "-" is standard input; .gz is unpacked.

    Only LF or CRLF ends a line, or CR in a file that starts without any LF: U+2028, form feeds
    and stray CRs are part of a text. Any line may start with a byte-order mark, as in files
    joined end to end.
    """
    newline, rest, count = "", "", 0
    for text in _decoded(path, encoding):
        rest += text
        if not newline and ("\n" in rest or "\r" in rest[:-1]):
            newline = "\n" if "\n" in rest else "\r"
        if newline and newline in rest:
            *lines, rest = rest.split(newline)
            count += len(lines)
            yield [line.rstrip("\r").removeprefix("\ufeff") for line in lines]
        if len(rest) > MAX_LINE:
            raise ValueError(
                f"{display_name(path)}, line {count + 1} is over {MAX_LINE:,} characters long"
            )
    if rest := rest.removeprefix("\ufeff").removesuffix("\x1a"):  # DOS's end-of-file mark
        yield [rest.rstrip("\r")]


def read_lines(path: StrPath, encoding: str | None = None) -> Iterator[str]:
    for lines in line_batches(path, encoding):
        yield from lines


def read_utf8_lines(path: StrPath) -> Iterator[str]:
    """For the files that --encoding does not reach: word lists and vectors."""
    try:
        yield from read_lines(path)
    except EncodingError as error:
        raise ValueError(f"{error.place} is not UTF-8 text; save the file as UTF-8") from None


def entries(lines: Iterable[str]) -> list[str]:
    """A list kept one entry to a line: stop words, class names, a user dictionary."""
    return [entry for line in lines if (entry := line.strip().strip(_INVISIBLE).strip())]

"""Writing a file so that it is whole, old or new, at every instant, and taking turns to."""

import contextlib
import errno
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(temporary, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def remove_partial_files(folder: Path, names: str) -> None:
    """Remove what killed writers left of the files that match `names`, whose lock must be held."""
    for path in folder.iterdir():
        if (partial := _PARTIAL.fullmatch(path.name)) and re.fullmatch(names, partial[1]):
            path.unlink(missing_ok=True)


if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO, wait: bool) -> None:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        except OSError:
            raise BlockingIOError(errno.EAGAIN, "in use by another process", file.name) from None

else:
    import fcntl

    def _lock(file: BinaryIO, wait: bool) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            # Some network drives have no locks, which is no reason to lose a trained model.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, or without `wait` raise BlockingIOError if another holds it.

    The system frees the lock of a killed process. Unlike filelock's, the file is removed after use.
    """
    while True:
        with open(path, "ab") as file:
            _lock(file, wait)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                is_current = False
            if not is_current:  # its last holder removed it while this process waited
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
            return


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")

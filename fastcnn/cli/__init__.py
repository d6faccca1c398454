"""The `fastcnn` command."""

import argparse
import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import fastcnn
from fastcnn.cli.output import say

_COMMANDS = (
    *("train", "evaluate", "audit", "predict", "explain", "compress"),
    *("serve", "export", "info", "demo"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser(first_word: str) -> argparse.ArgumentParser:
    """If a command is named, only that one is imported, so that none waits for the others."""
    parser = _Parser(prog="fastcnn", description="Train and use convolutional text classifiers.")
    parser.add_argument("--version", action="version", version=f"fastcnn {fastcnn.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = import_module(f"fastcnn.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def _message(error: BaseException) -> str | None:
    """One line for what the user can mend; None for a fault of fastcnn's own."""
    from fastcnn.datafiles.questions import Unclear
    from fastcnn.runtime.metrics import printable

    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    is_full = (
        isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    )  # torch's
    if is_full or "can't allocate" in str(error):
        return "out of memory; use a smaller model, batch or vocabulary"
    if isinstance(error, Unclear):  # which shows the file's columns
        return "\n".join(map(printable, str(error).split("\n")))
    if isinstance(error, ValueError | OSError | ImportError):
        return " ".join(str(error).split())
    return None


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Piped output is data, so it is UTF-8 whatever the locale.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    words = sys.argv[1:] if argv is None else argv
    arguments = _parser(words[0] if words else "").parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: say(f"fastcnn: {message}")
            arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("fastcnn: interrupted")
        return 130
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EPIPE:
            # The reader has gone, as `head` does; spare it the flush at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if (message := _message(error)) is None:
            raise
        say(f"fastcnn: error: {message}")
        return 1
    if argv is None and "triton" not in sys.modules:  # Triton would report its objects as leaks
        gc.freeze()  # the process is about to end, and collecting torch takes half a second
    return 0

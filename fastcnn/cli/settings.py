"""An option for each setting of a training run."""

import argparse
import functools
from typing import Any

from fastcnn.cli import options
from fastcnn.training.recipe import SETTINGS, Kind


def _parse(kind: Kind, text: str) -> Any:
    try:
        return kind.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected {kind.wanted}, not {text!r}") from None


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "chosen from the data or the preset if not given")
    for name, setting in SETTINGS.items():
        kind = setting["kind"]
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=options.tokenizer_option
            if name == "tokenizer"
            else functools.partial(_parse, kind),
            metavar="X",
            help=f"{setting['help']} ({kind.wanted})",
        )

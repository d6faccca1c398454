"""Write a model as ONNX, with its vocabulary."""

import argparse

from fastcnn.cli import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the two files")


def run(arguments: argparse.Namespace) -> None:
    paths = shared.load_model(arguments).export(arguments.out)
    shared.say(f"Wrote {' and '.join(map(str, paths))}")

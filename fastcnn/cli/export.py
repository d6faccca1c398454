"""Write a model as ONNX, with its vocabulary."""

import argparse

from fastcnn.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the two files")


def run(arguments: argparse.Namespace) -> None:
    paths = options.load_model(arguments).export(arguments.out)
    output.say(f"Wrote {' and '.join(map(str, paths))}")

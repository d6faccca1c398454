"""Show versions, each backend, and why one is unavailable."""

import argparse
import platform
from importlib import metadata

import torch

import fastcnn
from fastcnn import backends
from fastcnn.text.lexicon import extension_failure

_PACKAGES = ("triton", "numpy", "jieba", "pypinyin", "python-calamine", "safetensors")
_EXTRAS = {
    "onnx": "onnxscript",
    "parquet": "pyarrow",
    "plot": "matplotlib",
    "rjieba": "rjieba",
    "tensorboard": "tensorboard",
}


def _version(package: str, missing: str = "not installed") -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return missing


def run(arguments: argparse.Namespace) -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    sections = {
        "Versions": {
            "fastcnn": fastcnn.__version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            **{package: _version(package) for package in _PACKAGES},
        },
        "Machine": {"system": platform.platform(), "gpus": ", ".join(gpus) or "none"},
        "Backends": {**backends.describe(), "text encoder": extension_failure() or "compiled"},
        "Optional": {
            package: _version(package, f"not installed: pip install 'fastcnn[{extra}]'")
            for extra, package in _EXTRAS.items()
        },
    }
    for title, entries in sections.items():
        print(title, *(f"  {name:<15} {value}" for name, value in entries.items()), sep="\n")

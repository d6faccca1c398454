"""Show versions, each backend, and why one is unavailable."""

import argparse
import platform
from importlib.util import find_spec

import fastcnn
from fastcnn.text.lexicon import extension_failure

_PACKAGES = ("torch", "triton", "numpy", "jieba", "pypinyin", "python-calamine", "safetensors")
_EXTRAS = {
    "encoder": "tokenizers",
    "onnx": "onnxscript",
    "parquet": "pyarrow",
    "plot": "matplotlib",
    "rjieba": "rjieba",
    "serve": "uvicorn",
    "tensorboard": "tensorboard",
}


def _version(package: str, missing: str = "not installed") -> str:
    from importlib import metadata  # slow to import, and no other command needs it

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return missing


def _gpus_and_backends() -> tuple[str, dict[str, str]]:
    if not find_spec("torch"):
        return "unknown without torch", {}
    import torch

    from fastcnn import backends

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return ", ".join(gpus) or "none", backends.describe()


def run(arguments: argparse.Namespace) -> None:
    gpus, backends = _gpus_and_backends()
    sections = {
        "Versions": {
            "fastcnn": fastcnn.__version__,
            "python": platform.python_version(),
            **{package: _version(package) for package in _PACKAGES},
        },
        "Machine": {"system": platform.platform(), "gpus": gpus},
        "Backends": {**backends, "text encoder": extension_failure() or "compiled"},
        "Optional": {
            package: _version(package, f"not installed: pip install 'fastcnn[{extra}]'")
            for extra, package in _EXTRAS.items()
        },
    }
    for title, entries in sections.items():
        print(title, *(f"  {name:<15} {value}" for name, value in entries.items()), sep="\n")

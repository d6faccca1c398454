"""A clear message for each package that a slim install leaves out."""

from importlib import import_module
from typing import Any


def require(module: str, purpose: str) -> Any:
    """Import `module`, or say that `purpose` needs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        package = module.replace("_", "-")
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed: pip install {package}", name=module
        ) from None

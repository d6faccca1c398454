"""A clear message for each package that a slim install leaves out."""

import warnings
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


def require_quietly(module: str, purpose: str) -> Any:
    """For a package whose import warns of its own outdated code, which no user can mend."""
    with warnings.catch_warnings(action="ignore"):
        return require(module, purpose)

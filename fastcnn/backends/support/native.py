"""Loading of the compiled operator libraries."""

from functools import cache
from importlib.util import find_spec

import torch


@cache
def load_failure(name: str, compiler: str) -> str | None:
    """Load the library `fastcnn.<name>`; if that fails, say why and how to mend it."""
    remedy = f"install {compiler}, then reinstall fastcnn (pip install -v shows the build's errors)"
    spec = find_spec(f"fastcnn.{name}")
    if spec is None:
        return f"its kernels were not built; {remedy}"
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        return f"its kernels do not load ({error.__cause__ or error}); {remedy}"
    return None

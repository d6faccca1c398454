"""Imports point one way, as docs/architecture.md describes."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# "__init__" is `import fastcnn`, whose names load on first use.
LAYERS = "packages __init__ text torch_private arguments reference backends ops functional"
LAYERS += " modules acceleration frozen optim datafiles networks runtime export"
LAYERS += " training classifier auditing server cli __main__"
RANK = {layer: rank for rank, layer in enumerate(LAYERS.split())}


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, layer, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "fastcnn":
                yield layer if layer in RANK else "__init__"


def test_no_layer_imports_one_above_it():
    upward = {
        (path.relative_to(ROOT).as_posix(), layer)
        for path in (ROOT / "fastcnn").rglob("*.py")
        for layer in imported_layers(path)
        if RANK[layer] > RANK[Path(path.relative_to(ROOT).parts[1]).stem]
    }
    assert {path for path, _ in upward} == {"fastcnn/__init__.py"}  # for type checkers only


def test_the_triton_kernels_know_nothing_of_fastcnn():
    paths = list((ROOT / "kernels").rglob("*.py"))
    assert paths
    assert not [path for path in paths if list(imported_layers(path))]

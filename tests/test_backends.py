"""The choice of backend, and life without the compiled kernels."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastcnn
from fastcnn import backends

TRAIN_TWICE = """
import torch, fastcnn
model = fastcnn.TextCNN(9, 4, 2)
for _ in range(2):
    model(torch.ones(2, 7).long()).sum().backward()
print(model.embedding.weight.grad.any().item())
with fastcnn.use_backend("cpu"):
    model(torch.ones(2, 7).long())
"""


def python(code, cwd=None, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("library", "reason"), [(None, "not built"), (b"junk", "do not load")])
def test_without_the_kernels_it_warns_once_with_the_remedy(tmp_path, library, reason):
    package = tmp_path / "fastcnn"
    shutil.copytree(Path(fastcnn.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    if library:
        (package / "_cpu.abi3.so").write_bytes(library)
    hide_editable_install = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]"
    )
    result = python(hide_editable_install + TRAIN_TWICE, cwd=tmp_path)
    assert result.stdout == "True\n"
    [warning] = [line for line in result.stderr.splitlines() if "RuntimeWarning:" in line]
    assert all(words in warning for words in ("slow", reason, "install a C++17 compiler"))
    assert "RuntimeError: the cpu backend cannot run" in result.stderr


def test_import_is_light():
    heavy = {"triton", "jieba", "pypinyin", "torch._dynamo", "fastcnn.training", "sympy"}
    assert python(f"import sys, fastcnn; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_use_backend_nests_and_stays_in_its_thread():
    def current():
        return backends.choose("cpu", torch.float32)

    with fastcnn.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(current).result() == "cpu"
        with fastcnn.use_backend("cpu"):
            assert current() == "cpu"
        assert current() == "reference"
    assert current() == "cpu"


def test_unknown_backend():
    with pytest.raises(ValueError, match="'gpu'"), fastcnn.use_backend("gpu"):
        pass


def test_the_environment_chooses_for_every_thread_and_use_backend_overrides_it():
    code = """if True:
        import torch, fastcnn.backends
        from concurrent.futures import ThreadPoolExecutor
        current = lambda: fastcnn.backends.choose("cpu", torch.float32)
        print(current(), ThreadPoolExecutor().submit(current).result())
        with fastcnn.use_backend("auto"):
            print(current())
    """
    assert python(code, FASTCNN_BACKEND="reference").stdout == "reference reference\ncpu\n"
    assert "unknown backend 'gpu' in FASTCNN_BACKEND" in python(code, FASTCNN_BACKEND="gpu").stderr

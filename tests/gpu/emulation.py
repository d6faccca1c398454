"""Runs the GPU backends with no GPU: csrc/cuda compiled for the host, and Triton interpreted."""

import hashlib
import os
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from fastcnn import backends
from fastcnn.backends import cuda
from fastcnn.backends.support import gpu, self_check

ROOT = Path(__file__).parents[2]
SOURCES, SHIM = ROOT / "csrc" / "cuda", Path(__file__).parent / "shim"
TORCH = Path(torch.__file__).parent
# A misaligned vector is harmless on the host and fatal on a GPU, so it is made to trap.
FLAGS = ["-std=c++17", "-O1", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
FLAGS += ["-fno-strict-aliasing", "-DTORCH_TARGET_VERSION=0x020a000000000000"]


@cache
def _host_operators():
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("running the CUDA kernels on the host needs a C++ compiler")
    # One translation unit, under a name of its own so that the real library can be loaded too.
    source = (SOURCES / "ops.cpp").read_text().replace("fastcnn_cuda", "fastcnn_cuda_on_host")
    source += "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("*.cu")))
    inputs = sorted(path for path in [*SOURCES.iterdir(), *SHIM.iterdir()] if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + str([FLAGS, TORCH]).encode())
    library = ROOT / "build" / "cuda_on_host" / f"{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            command = [compiler, *FLAGS, "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            command += [f"-I{folder}" for folder in (SHIM, SOURCES, TORCH / "include")]
            command += [f"-L{TORCH / 'lib'}", "-ltorch_cpu"]
            subprocess.run(command, input=source.encode(), check=True)
    torch.ops.load_library(library)
    return torch.ops.fastcnn_cuda_on_host


def _run_cuda_on_host(monkeypatch):
    monkeypatch.setattr(cuda, "_ops", _host_operators())
    monkeypatch.setattr(cuda, "_queue", lambda tensor: (0, 0))
    monkeypatch.setattr(cuda, "why_not", lambda device_type, dtype: gpu.why_not_dtype(dtype))


def _guard_interpreter(monkeypatch):
    """Fail any access outside a kernel's own tensors, which the interpreter would simply make."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, run, spans = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, []

    def run_noting_tensors(executor, *arguments, **options):
        flat = [x for group in arguments for x in (group if type(group) is tuple else [group])]
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in flat if torch.is_tensor(x)]
        return run(executor, *arguments, **options)

    def guard(name, pointers_at, mask_at):
        access = getattr(builder, name)

        def checked(*arguments):
            addresses = arguments[pointers_at].data[arguments[mask_at].data]
            if addresses.size:
                first, last = int(addresses.min()), int(addresses.max())
                assert any(start <= first and last < end for start, end in spans), "out of bounds"
            return access(*arguments)

        monkeypatch.setattr(builder, name, checked)

    def product_without_blas(a, b, total, *_):
        sums = np.einsum("ik,kj->ij", a.data, b.data) + total.data
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_noting_tensors)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)
    # As on a GPU, a row's sums must not depend on its place in the tile. With BLAS they can.
    monkeypatch.setattr(builder, "create_dot", product_without_blas)
    # It spends a quarter of its time on overflow checks whose results it then ignores.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def skip_self_checks(set_attribute):
    for name in ("forward", "backward", "lrn", "frozen", "adam"):
        set_attribute(self_check, name, lambda *_: None)


def prepare(backend, device, monkeypatch, tf32=False, checked=False):
    """Set a GPU backend up for a test. Emulated, it is too slow to check itself in each one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    monkeypatch.setattr(gpu, "known", {})
    if device == "cpu" and not checked:
        skip_self_checks(monkeypatch.setattr)
    if (backend, device) == ("cuda", "cpu"):
        _run_cuda_on_host(monkeypatch)
    elif (backend, device) == ("triton", "cpu"):
        _guard_interpreter(monkeypatch)
    if reason := backends.get(backend).why_not(device, torch.float32):
        pytest.skip(reason)

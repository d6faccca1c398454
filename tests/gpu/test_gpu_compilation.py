"""The kernels compile for the A100 and the H100 into code that fits them. No GPU is needed."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPABILITIES = pytest.mark.parametrize("capability", [80, 90])
SMALLEST_SHARED_MEMORY = 99 << 10  # of any card since Ampere
VECTORISED = {"lrn-last": ["_forward", "_backward"], "lrn-pool": ["_forward", "_backward"]}
VECTORISED |= {"tf32": ["_filter_grads"], "frozen": ["_pool"], "frozen-in-part": ["_pool"]}


@CAPABILITIES
def test_triton_kernels(capability):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    paths = [str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", str(capability)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]

    launched = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    shipped = set(re.findall(r"@triton\.jit\(.*\)\ndef (\w+)", launched))
    assert shipped <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert not kernel["recompiled"], kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SMALLEST_SHARED_MEMORY, kernel
        assert kernel["registers"] * kernel["threads"] <= 1 << 16, kernel
        if kernel["multiplies"] and kernel["case"] != "exact-float32":
            instruction = "wgmma.mma_async" if capability == 90 else "mma.sync"
            assert kernel["tensor_cores"] == [instruction], kernel
        else:
            assert kernel["tensor_cores"] == [], kernel
        if kernel["kernel"] == "_classify" or (kernel["case"], kernel["kernel"]) == (
            "tf32",
            "_prepare",
        ):
            assert kernel["asserts"], kernel
        if kernel["kernel"] in VECTORISED.get(kernel["case"], []):
            assert kernel["widest_access"] == 16, kernel


@CAPABILITIES
def test_cuda_kernels(capability, tmp_path):
    nvcc = runpy.run_path(str(ROOT / "csrc" / "cuda" / "nvcc.py"))
    if (compiler := nvcc["find"]()) is None:
        pytest.skip("needs nvcc")
    # As one file, so that CUDA's headers are parsed once.
    sources = sorted((ROOT / "csrc" / "cuda").glob("*.cu"))
    (tmp_path / "all.cu").write_text("".join(f'#include "{source}"\n' for source in sources))
    options = [f"-arch=sm_{capability}", "-cubin", "--keep", "-Xptxas=-v", "-Werror=all-warnings"]
    command = [compiler, *nvcc["FLAGS"], *options, "all.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # Shared memory is static, so the compiler has already held it to 48 KB.
    assert set(re.findall(r"(\d+) bytes spill", result.stderr)) == {"0"}
    products = re.findall(r"wmma\.mma\.sync\S*", (tmp_path / "all.ptx").read_text())
    assert {product.split(".", 7)[-1] for product in products} == {
        "f32.tf32.tf32.f32",
        "f32.bf16.bf16.f32",
        "f32.f32",  # of float16 operands
    }


@pytest.mark.parametrize(
    ("listed", "codes"),
    [("8.6;9.0a+PTX", {"sm_86", "sm_90", "compute_90"}), ("", {"sm_75", "sm_80", "compute_80"})],
)
def test_architectures_to_build_for(monkeypatch, listed, codes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setenv("PATH", "")  # no nvidia-smi
    flags = runpy.run_path(str(ROOT / "csrc" / "cuda" / "nvcc.py"))["architecture_flags"]()
    assert {flag.split("=")[-1] for flag in flags} == codes

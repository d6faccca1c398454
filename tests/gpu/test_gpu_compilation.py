"""The kernels compile for the T4, A100 and H100 into code that fits them. No GPU is needed."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVCC = runpy.run_path(str(ROOT / "csrc" / "cuda" / "nvcc.py"))
SMALLEST_SHARED_MEMORY = 99 << 10  # of any card since Ampere
VECTORISED = {"lrn-last": ["_forward", "_backward"], "lrn-pool": ["_forward", "_backward"]}
VECTORISED |= {
    "tf32": ["gather_filter_grads"],
    "projected": ["_pool"],
    "frozen": ["_pool_pieces"],
    "frozen-in-part": ["_pool_pieces"],
}


def compile_in_new_process(module, *arguments, triton_folder=None):
    """The lines of JSON that a module of tests.gpu prints."""
    pytest.importorskip("triton")
    paths = [triton_folder, ROOT / "kernels", os.environ.get("PYTHONPATH")]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    command = [sys.executable, "-m", f"tests.gpu.{module}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels(capability):
    kernels = compile_in_new_process("ahead_of_time", capability)
    launched = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    shipped = set(re.findall(r"@triton\.jit\(.*\)\ndef (\w+)", launched))
    assert shipped <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["spilled"] == 0 or kernel["case"] == "misaligned", kernel
        assert kernel["shared"] <= SMALLEST_SHARED_MEMORY, kernel
        assert kernel["registers"] * kernel["threads"] <= 1 << 16, kernel
        if kernel["multiplies"] and kernel["case"] != "exact-float32":
            instruction = "wgmma.mma_async" if capability == 90 else "mma.sync"
            assert kernel["tensor_cores"] == [instruction], kernel
        else:
            assert kernel["tensor_cores"] == [], kernel
        if kernel["kernel"] == "_classify" or (kernel["case"], kernel["kernel"]) == (
            "tf32",
            "_stage",
        ):
            assert kernel["asserts"], kernel
        if kernel["kernel"] in VECTORISED.get(kernel["case"], []):
            assert kernel["widest_access"] == 16, kernel


def older_triton(version):
    folder = ROOT / "build" / f"triton-{version}"
    if not folder.is_dir():
        assert not os.environ.get("CI"), f"{folder} is missing"
        pytest.skip("run scripts/fetch-older-tritons first")
    return folder


@pytest.mark.parametrize("version", ["3.6", "3.8", "installed"])
def test_no_product_has_the_hopper_race(version):
    folder = None if version == "installed" else older_triton(version)
    widths = (16, 32, 150, 768)
    *kernels, control = compile_in_new_process("hopper_race", *widths, triton_folder=folder)
    assert {(k["kernel"], k["width"]) for k in kernels} == {
        (name, width) for name in ("_multiply", "_project") for width in widths
    }
    for kernel in kernels:
        assert folder is None or kernel["triton"].startswith(version), kernel
        assert kernel["products"] and not kernel["in_registers"], kernel
    assert control["in_registers"], control


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_cuda_kernels(capability, tmp_path):
    if (compiler := NVCC["find"]()) is None:
        pytest.skip("needs nvcc")
    # As one file, so that CUDA's headers are parsed once.
    sources = sorted((ROOT / "csrc" / "cuda").glob("*.cu"))
    (tmp_path / "all.cu").write_text("".join(f'#include "{source}"\n' for source in sources))
    options = [f"-arch=sm_{capability}", "-cubin", "--keep", "-Xptxas=-v", "-Werror=all-warnings"]
    command = [compiler, *NVCC["FLAGS"], *options, "all.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # Shared memory is static, so the compiler has already held it to 48 KB.
    assert set(re.findall(r"(\d+) bytes spill", result.stderr)) == {"0"}
    products = re.findall(r"wmma\.mma\.sync\S*", (tmp_path / "all.ptx").read_text())
    expected = {"f32.f32"}  # of float16 operands
    if capability >= 80:
        expected |= {"f32.tf32.tf32.f32", "f32.bf16.bf16.f32"}
    assert {product.split(".", 7)[-1] for product in products} == expected


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("8.6;9.0a+PTX", {"sm_86", "sm_90", "compute_90"}),
        ("", {"sm_75", "sm_80", "compute_80"}),
        ("5.0 7.0 7.5", {"sm_75"}),
        ("8.0;12.0", {"sm_80", "compute_90"}),
    ],
)
def test_architectures_to_build_for(listed, codes):
    flags = NVCC["architecture_flags"](listed, {75, 80, 86, 90})
    assert {flag.split("=")[-1] for flag in flags} == codes


def test_nvcc_accepts_what_is_left_of_any_list(tmp_path):
    if (compiler := NVCC["find"]()) is None:
        pytest.skip("needs nvcc")
    supported = NVCC["supported_architectures"](compiler)
    flags = NVCC["architecture_flags"]("3.5 6.1 7.5 99.0", supported)
    (tmp_path / "empty.cu").touch()
    subprocess.run([compiler, *flags, "-fatbin", "empty.cu"], cwd=tmp_path, check=True)
    with pytest.raises(RuntimeError, match=r"none of the architectures '3\.5'"):
        NVCC["architecture_flags"]("3.5", supported)

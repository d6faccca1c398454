"""Builds the CUDA kernels for setup.py.

PyTorch's own CUDA build needs a CUDA PyTorch of nvcc's version, which pip's isolated build need not
have. The kernels include none of its headers, so nvcc is called directly.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension

FOLDER = Path(__file__).parent
FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# With no GPU in sight: Turing, which Triton leaves out, and code that later cards can compile.
DEFAULT_ARCHITECTURES = "7.5 8.0+PTX"
OLDEST_ARCHITECTURE = 70  # Volta; the kernels use __grid_constant__


def find() -> str | None:
    folders = [
        os.path.join(os.environ[name], "bin") for name in ["CUDA_HOME"] if name in os.environ
    ]
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def wanted_architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, or else this machine's GPUs in that form."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if not wanted and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        wanted = answer.stdout.replace("\n", "+PTX ") if answer.returncode == 0 else ""
    return wanted


def supported_architectures(compiler: str) -> set[int]:
    listing = subprocess.run(
        [compiler, "--list-gpu-arch"], capture_output=True, text=True, check=True
    )
    numbers = map(int, re.findall(r"compute_(\d+)", listing.stdout))
    return {number for number in numbers if number >= OLDEST_ARCHITECTURE}


def architecture_flags(wanted: str, supported: set[int]) -> list[str]:
    """One architecture that nvcc rejects would lose the whole build, so those are left out."""
    pattern = re.compile(r"(\d+)\.(\d)[af]?(\+PTX)?")
    targets = set()
    for major, minor, ptx in pattern.findall(wanted) or pattern.findall(DEFAULT_ARCHITECTURES):
        number = int(major + minor)
        if number in supported:
            targets |= {(number, code) for code in (["sm", "compute"] if ptx else ["sm"])}
        elif older := [other for other in supported if other < number]:
            targets.add((max(older), "compute"))  # the driver compiles this for the newer card
        else:
            print(f"fastcnn: cannot build for compute capability {major}.{minor}", file=sys.stderr)
    if not targets:
        raise RuntimeError(f"this nvcc supports none of the architectures {wanted!r}")
    return [
        f"-gencode=arch=compute_{number},code={code}_{number}" for number, code in sorted(targets)
    ]


def add_kernels(extension: Extension, build_folder: Path) -> None:
    """Compile the kernels that changed, and link them and the CUDA runtime into `extension`."""
    compiler = find()
    if compiler is None:
        raise FileNotFoundError("nvcc is neither on PATH nor under CUDA_HOME")
    architectures = architecture_flags(wanted_architectures(), supported_architectures(compiler))
    folder = build_folder / "-".join(["cuda", *(flag.split("=")[-1] for flag in architectures)])
    folder.mkdir(parents=True, exist_ok=True)
    headers = [*FOLDER.glob("*.h"), *FOLDER.glob("*.cuh")]

    def compile_one(source: Path) -> str:
        target = folder / f"{source.stem}.o"
        changed = max(path.stat().st_mtime for path in [source, *headers])
        if not target.exists() or target.stat().st_mtime < changed:
            subprocess.run(
                [compiler, *FLAGS, *architectures, "-c", source, "-o", target], check=True
            )
        return str(target)

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        extension.extra_objects = list(pool.map(compile_one, sorted(FOLDER.glob("*.cu"))))
    extension.depends = [*extension.depends, *extension.extra_objects]

    # nvcc may be a wrapper script, so ask it where its libraries are.
    dry_run = [compiler, "--dryrun", "-E", "-x", "cu", os.devnull]
    settings = subprocess.run(dry_run, capture_output=True, text=True, check=True).stderr
    folders = re.findall(r'(?<=["\s])-L([^"\s]+)', settings)
    extension.library_dirs = [*extension.library_dirs, *folders]
    # A private copy of the runtime, which need not be the version that PyTorch brings.
    extension.libraries = [*extension.libraries, "cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args = [*extension.extra_link_args, "-Wl,--exclude-libs,ALL"]
